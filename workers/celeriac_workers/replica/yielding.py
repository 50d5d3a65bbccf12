"""Which running job gives its place to a high one that waits. Pure."""

from collections.abc import Container, Sequence

from celeriac._jobs import LEVELS, Record

# Each yield has the job's tokens read again. Without a limit, high jobs could also starve it.
MAX_YIELDS = 3


def job_to_yield(
    held: Sequence[Record], would_restart: Container[str], is_full: bool
) -> Record | None:
    """The low job that joined last, as it has the least work to redo. `held` is in that order.

    An engine that has no room without being full is still reading prompts or is short of cache.
    Only its last job is then in the way.
    """
    for record in reversed(held if is_full else held[-1:]):
        is_exempt = record.deadline_at or record.suspect or record.yields >= MAX_YIELDS
        if record.level >= LEVELS["low"] and not is_exempt and record.id not in would_restart:
            return record
    return None
