"""Celery's Redis transport and result backend, each with one change."""

from typing import Any

from celery import states
from celery.backends import redis as backends
from kombu.transport import redis


class Channel(redis.Channel):
    @property
    def active_queues(self) -> list[str]:
        """kombu pops nothing: it could lose a message between popping and recording it."""
        return []


class Transport(redis.Transport):
    Channel = Channel


class SentinelChannel(Channel, redis.SentinelChannel):
    pass


class SentinelTransport(redis.SentinelTransport):
    Channel = SentinelChannel


class Backend(backends.RedisBackend):  # type: ignore[misc]
    def _store_result(self, task_id: str, result: Any, *args: Any, **kwargs: Any) -> Any:
        """A job has one outcome, so a canvas that goes on from it leaves its entry alone."""
        if self.get_state(task_id) in states.READY_STATES:
            return result
        return super()._store_result(task_id, result, *args, **kwargs)


class SentinelBackend(Backend, backends.SentinelBackend):  # type: ignore[misc]
    pass
