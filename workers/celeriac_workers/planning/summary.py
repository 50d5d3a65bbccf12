"""A plan as `celeriac plan` prints it: as JSON, or in sentences. Pure."""

from collections.abc import Iterator

import msgspec

from celeriac_workers.planning.advice import Advice, Host, Impossible, Profile, contention

# Beyond this many jobs a second for each replica, the model is not what takes the time.
_QUEUE_BOUND_RATE = 2000


class Measured(msgspec.Struct):
    """The members of `Cost` that the JSON shows."""

    fixed_s: float
    per_job_s: float
    max_batch: int
    spread: float
    gather_s: float
    continuous: bool
    join_s: float
    steps: float
    steps_sd: float
    fill: float = 0
    """Always 0. Programs may read it."""


class Summary(msgspec.Struct):
    """Either `reason` is set, or the members from `replicas` to `capacity` are."""

    model: str
    rate: float
    target_p99_s: float
    device: str
    threads: int
    cost: Measured
    replicas: int | None = None
    batch_size: int | None = None
    p50_s: float | None = None
    p99_s: float | None = None
    capacity: float | None = None
    reason: str | None = None
    warnings: list[str] = []


def summarize(
    model: str, profile: Profile, host: Host, advice: Advice | Impossible, rate: float, p99_s: float
) -> Summary:
    cost = msgspec.convert(profile.cost, Measured, from_attributes=True)
    summary = Summary(model, rate, p99_s, host.device, host.threads, cost)
    if isinstance(advice, Impossible):
        summary.reason = advice.reason
        return summary
    summary.replicas, summary.capacity = advice.replicas, advice.capacity
    summary.batch_size = round(advice.cost.max_batch * profile.rows_per_job)
    summary.p50_s, summary.p99_s = advice.latency.p50_s, advice.latency.p99_s
    if warning := contention(profile, host, advice.replicas):
        summary.warnings.append(warning)
    if advice.capacity / advice.replicas > _QUEUE_BOUND_RATE:
        summary.warnings.append(
            "This counts the model's time only. So fast a model is limited by the gateway and "
            "the queue instead, so confirm the figures with a load test."
        )
    return summary


def sentences(summary: Summary) -> Iterator[str]:
    cost = summary.cost
    threads = f"{summary.threads} thread{'s' * (summary.threads > 1)}"
    yield f"{summary.model}, measured on {summary.device} with {threads}:"
    step = f"{_ms(cost.fixed_s)} plus {_ms(cost.per_job_s)} a job, for up to {cost.max_batch} jobs"
    if cost.continuous:
        yield f"  A decode step takes {step}."
        yield f"  A job takes {_ms(cost.join_s)} to join, and {cost.steps:.0f} steps on average."
    else:
        yield f"  A call takes {step}."

    yield f"\nFor {summary.rate:g} requests a second with a p99 under {summary.target_p99_s:g} s:"
    if summary.p50_s is None or summary.p99_s is None:
        yield f"  {summary.reason}"
        return
    yield f"  replicas: {summary.replicas}"
    yield f"  batch: {{max_size: {summary.batch_size}}}"
    yield (
        f"\nSimulated: p50 {_ms(summary.p50_s)}, p99 {_ms(summary.p99_s)}, "
        f"and room for {summary.capacity:,.1f} requests a second."
    )
    yield from summary.warnings


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"
