"""The main process of a worker: it places, starts, watches and replaces replicas."""
