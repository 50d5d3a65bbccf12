"""Every use of Celery's and kombu's internals. `tests/test_celery.py` is their contract test."""
