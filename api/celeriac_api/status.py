"""How each model is doing, and what holds the system back. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from celeriac._canary import canary_problem
from celeriac._cluster import Cluster
from celeriac._cost import Demand
from celeriac._eta import queued_eta_s
from celeriac._jobs import LEVELS
from celeriac._queue.metrics import Counters, GatewayLoad, Readings
from celeriac.errors import UnknownModel
from celeriac_api.answers import (
    Bottleneck,
    CallerBacklog,
    ModelActivity,
    ModelDetail,
    ModelStatus,
    OpenAIModel,
    ReplicaStatus,
    Status,
)

_SATURATED = 0.9
_LONG_WAIT_S = 1.0
_MAX_CALLERS = 5


def model_status(cluster: Cluster, name: str) -> ModelStatus:
    if name not in cluster.specs:
        raise UnknownModel(name)
    spec, backlog, supply = cluster.specs[name], cluster.backlog(name), cluster.supply(name)
    level, demand = LEVELS["normal"], Demand(step_limit=spec.step_limit)
    ahead = backlog.ahead_of(level)
    return ModelStatus(
        name=name,
        runtime=spec.runtime,
        ready=cluster.is_ready(name),
        paused=cluster.is_paused(name),
        canary=spec.canary,
        warnings=[problem] if (problem := canary_problem(spec, cluster.specs)) else [],
        queued=sum(backlog.queued),
        running=backlog.running,
        oldest_s=backlog.oldest_s,
        eta_s=round(queued_eta_s(supply, backlog, ahead, demand, level), 4) if supply else None,
        replicas=[
            ReplicaStatus(
                replica.worker, replica.pid, replica.device, info.state, info.version, info.error
            )
            for replica in cluster.replicas(name)
            for info in [replica.models[name]]
        ],
    )


def model_detail(cluster: Cluster, name: str) -> ModelDetail:
    asdict = msgspec.structs.asdict
    return ModelDetail(**asdict(model_status(cluster, name)), **asdict(OpenAIModel(id=name)))


def system_status(
    cluster: Cluster, readings: Readings, queued_by_caller: Mapping[str, int]
) -> Status:
    models = [
        _activity(model_status(cluster, name), latest, earlier, readings.now)
        for name, (latest, earlier) in readings.models.items()
        if name in cluster.specs
    ]
    callers = [CallerBacklog(*it) for it in Counter(queued_by_caller).most_common(_MAX_CALLERS)]
    return Status(models, readings.gateways, bottleneck(models, readings.gateways), callers)


def bottleneck(models: Sequence[ModelActivity], gateways: Sequence[GatewayLoad]) -> Bottleneck:
    queued = sorted((m for m in models if m.queued), key=lambda m: m.oldest_s or 0, reverse=True)
    waiting = [model for model in queued if not model.paused]
    for model in waiting:
        if not model.ready:
            states = ", ".join(sorted({replica.state for replica in model.replicas}))
            cause = f"its replicas are not ready ({states})" if states else "no worker serves it"
            return Bottleneck("no_worker", f"{model.name} has {model.queued} queued, and {cause}.")
    # A gateway at its limit leaves short queues too, so a long wait is the surer sign.
    busiest = max((gateway.cpu for gateway in gateways), default=0)
    if busiest >= _SATURATED and not (waiting and (waiting[0].oldest_s or 0) >= _LONG_WAIT_S):
        message = f"A gateway is saturated, at {busiest:.0%} of a core. Add gateways."
        return Bottleneck("gateway_saturated", message)
    for model in waiting:
        if (model.replica_use or 0) >= _SATURATED or (model.oldest_s or 0) >= _LONG_WAIT_S:
            message = f"{model.name} is saturated, with {model.queued} queued. Add replicas."
            return Bottleneck("model_saturated", message)
    for model in queued:
        if model.paused:
            return Bottleneck("paused", f"{model.name} is paused, with {model.queued} queued.")
    return Bottleneck("none", "Nothing is saturated.")


def _activity(model: ModelStatus, latest: Counters, earlier: Counters, now: float) -> ModelActivity:
    recent = latest.since(earlier)
    window_s = now - earlier["at"] if 0 < earlier["at"] < now else None
    ready = sum(replica.state == "ready" for replica in model.replicas)
    latency, batch = recent.histogram("latency"), recent.histogram("batch")
    p50_ms, p99_ms = latency.quantile(0.5), latency.quantile(0.99)
    use = min(1.0, recent["busy_us"] / 1e6 / window_s / ready) if window_s and ready else None
    errors = recent["ended:failed"] + recent["ended:expired"]
    ended = errors + recent["ended:succeeded"]
    return ModelActivity(
        **msgspec.structs.asdict(model),
        rate=window_s and round(recent["ended:succeeded"] / window_s, 2),
        error_rate=round(errors / ended, 4) if ended else None,
        p50_s=p50_ms and round(p50_ms / 1000, 4),
        p99_s=p99_ms and round(p99_ms / 1000, 4),
        batch_size=round(batch.total / batch.count, 1) if batch.count else None,
        replica_use=use and round(use, 3),
    )
