"""An operator's changes to how many replicas of each model a worker runs. Pure.

Each function takes the counts of all of the worker's models, and gives those that change.
"""

Counts = dict[str, int]


class Refused(Exception):
    pass


def grown(counts: Counts, by: int) -> Counts:
    _check_step(by)
    if not any(counts.values()):
        raise Refused("This worker serves no model. Add a model's queue first.")
    return {model: count + by for model, count in counts.items() if count}


def shrunk(counts: Counts, by: int) -> Counts:
    _check_step(by)
    if changed := {model: max(1, count - by) for model, count in counts.items() if count > 1}:
        return changed
    raise Refused(
        "No model has more than one replica here. To stop a model's last one, cancel its consumer."
    )


def with_one_more(counts: Counts, model: str) -> Counts:
    _check_known(counts, model)
    return {model: counts[model] + 1}


def without(counts: Counts, model: str) -> Counts:
    _check_known(counts, model)
    return {model: 0}


def _check_step(by: int) -> None:
    if not isinstance(by, int) or by < 1:
        raise Refused(f"The number of replicas must be 1 or more, not {by!r}.")


def _check_known(counts: Counts, model: str) -> None:
    if model not in counts:
        raise Refused(f"This worker has no such model. It has: {', '.join(counts) or 'none'}.")
