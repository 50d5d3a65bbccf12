"""Celery workers, their replicas, and the keeper."""
