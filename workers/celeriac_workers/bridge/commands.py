"""Celery's remote commands, where a pool of replicas needs another answer than the stock one."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker import control
from kombu.entity import Exchange, Queue

from celeriac._messages import task_name
from celeriac._queue import lookup
from celeriac.errors import StoreUnavailable
from celeriac_workers.worker import scaling

REFUSALS = {
    "autoscale": (
        "A worker has a fixed number of replicas. Use Grow and Shrink, or `replicas` in model.yaml."
    ),
    "rate_limit": (
        "A model has no rate limit. Bound its backlog with `queue` in model.yaml, or a "
        "caller's with `celeriac keys create --max-queued`."
    ),
    "time_limit": "A model's time limit is `timeout_s` in its model.yaml.",
    "revoke_by_stamped_headers": "Jobs are revoked by their ids only.",
}
# Celery hides only the first password of a list of Sentinels, and not the Sentinels' own.
_SECRET_SETTINGS = (
    *("broker_url", "broker_transport_options"),
    *("result_backend", "result_backend_transport_options"),
)

Reply = dict[str, Any]


def active(state: Any, **_: Any) -> list[Reply]:
    return [
        {
            "id": job.id,
            "name": task_name(job.model),
            "type": task_name(job.model),
            "args": [],
            "kwargs": {},
            "hostname": state.hostname,
            "time_start": job.started_at,
            "acknowledged": True,
            "delivery_info": {"routing_key": task_name(job.model)},
            "worker_pid": pid,
        }
        for job, pid in state.consumer.pool.supervisor.active()
    ]


def registered(state: Any, **_: Any) -> list[str]:
    return [task_name(name) for name in state.consumer.pool.supervisor.catalog.entries]


def active_queues(state: Any, **_: Any) -> list[Reply]:
    counts = state.consumer.pool.supervisor.replica_counts()
    names = [task_name(model) for model, count in counts.items() if count]
    return [Queue(name, Exchange(name), routing_key=name).as_dict(recurse=True) for name in names]


def conf(state: Any, **options: Any) -> Reply:
    table = control.conf(state, **options)
    return {name: value for name, value in table.items() if name not in _SECRET_SETTINGS}


def stats(state: Any, **_: Any) -> Reply:
    reply: Reply = control.stats(state)
    for name in ("alternates", "transport_options"):
        reply["broker"].pop(name, None)
    return reply


def revoke(state: Any, task_id: str | list[str], **_: Any) -> Reply:
    redis = state.consumer.pool.redis
    try:
        redis.run(lookup.revoke(redis, [task_id] if isinstance(task_id, str) else task_id))
    except StoreUnavailable as error:
        return {"error": str(error)}
    return {"ok": "canceled"}


def pool_grow(state: Any, n: int = 1, **_: Any) -> Reply:
    return _rescale(state, partial(scaling.grown, by=n))


def pool_shrink(state: Any, n: int = 1, **_: Any) -> Reply:
    return _rescale(state, partial(scaling.shrunk, by=n))


def add_consumer(state: Any, queue: str, **_: Any) -> Reply:
    return _rescale(state, partial(scaling.with_one_more, model=_model_of(state, queue)))


def cancel_consumer(state: Any, queue: str, **_: Any) -> Reply:
    return _rescale(state, partial(scaling.without, model=_model_of(state, queue)))


def _model_of(state: Any, queue: str) -> str:
    """The model's bare name will do too."""
    entries = state.consumer.pool.supervisor.catalog.entries
    return next((name for name in entries if task_name(name) == queue), queue)


def _rescale(state: Any, change: Callable[[scaling.Counts], scaling.Counts]) -> Reply:
    supervisor = state.consumer.pool.supervisor
    try:
        changed = change(supervisor.replica_counts())
    except scaling.Refused as reason:
        return {"error": str(reason)}
    supervisor.resize(changed)
    counts = ", ".join(f"{count} of {model}" for model, count in changed.items())
    return {"ok": f"Replicas on {state.hostname}: {counts}."}


def _refuse(reason: str, _state: Any, **_: Any) -> Reply:
    return {"error": reason}


def install() -> None:
    """Each keeps the stock command's arguments and help."""
    ours = (active, registered, active_queues, conf, stats, revoke)
    resizing = (pool_grow, pool_shrink, add_consumer, cancel_consumer)
    commands: dict[str, Callable[..., Any]] = {each.__name__: each for each in ours + resizing}
    commands |= {name: partial(_refuse, reason) for name, reason in REFUSALS.items()}
    control.Panel.data.update(commands, terminate=revoke, dump_conf=conf)
