"""`celeriac serve`: every role on one machine."""
