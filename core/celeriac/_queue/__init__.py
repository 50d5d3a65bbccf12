"""The job queue in Redis. It knows nothing of HTTP, and imports no Celery.

`producer.py` queues jobs and waits for them, and `consumer.py` claims and settles them. Each change
of state is one atomic script in `lua/`, and `lua/lib/keys.lua` explains every key.
"""
