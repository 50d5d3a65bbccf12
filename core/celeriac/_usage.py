"""What each ended job has used, and the sums of that by day, API key and model. Pure."""

from collections.abc import Iterable
from datetime import UTC, date, datetime

import msgspec

from celeriac._jobs import Record, timings

_MAX_TOKENS = 2**31


class JobUsage(msgspec.Struct, array_like=True):
    id: str
    model: str
    caller: str | None
    finished_at: float
    input_tokens: int
    output_tokens: int
    run_s: float


class DailyUsage(msgspec.Struct):
    """The jobs of one key and model that ended on one day, in UTC."""

    day: date
    caller: str | None
    model: str
    jobs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    run_s: float = 0


def usage_of(record: Record) -> JobUsage:
    run_s = record.run_share_s
    if not run_s and record.started_at:  # It was ended from outside its replica.
        run_s = (timings(record).run_s or 0) / (record.batch_size or 1)
    usage = record.usage
    counts = (usage.input_tokens, usage.output_tokens) if usage else (0, 0)
    # An upstream may report anything, and a sum that SQL can't store would stop the keeper.
    read, made = (min(max(count, 0), _MAX_TOKENS) for count in counts)
    return JobUsage(
        record.id, record.model, record.caller, record.finished_at or 0, read, made, run_s
    )


def sum_by_day(jobs: Iterable[JobUsage]) -> list[DailyUsage]:
    """In the order of day, key and model."""
    sums: dict[tuple[date, str, str], DailyUsage] = {}
    for job in jobs:
        day = datetime.fromtimestamp(job.finished_at, UTC).date()
        if (total := sums.get(key := (day, job.caller or "", job.model))) is None:
            total = sums[key] = DailyUsage(day, job.caller, job.model)
        total.jobs += 1
        total.input_tokens += job.input_tokens
        total.output_tokens += job.output_tokens
        total.run_s += job.run_s
    return [sums[key] for key in sorted(sums)]


class SharedTime:
    """Divides each moment of a replica's time equally among the jobs that it holds then."""

    def __init__(self) -> None:
        self._joined_at: dict[str, float] = {}
        self._clock = self._updated_at = 0.0

    def join(self, job_id: str, now: float) -> None:
        self._joined_at[job_id] = self._advance(now)

    def leave(self, job_id: str, now: float) -> float:
        """Gives the job's share, in seconds."""
        return self._advance(now) - self._joined_at.pop(job_id)

    def _advance(self, now: float) -> float:
        """The clock runs at the pace at which one job gets time."""
        if self._joined_at:
            self._clock += (now - self._updated_at) / len(self._joined_at)
        self._updated_at = now
        return self._clock
