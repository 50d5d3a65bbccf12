"""`celeriac plan`: measure a model, simulate its queue, and advise on replicas."""
