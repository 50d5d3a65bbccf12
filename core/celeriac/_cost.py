"""What a model's work costs, and what one job's will. Pure."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import msgspec

from celeriac._lengths import Lengths, limited, pooled

BYTES_PER_TOKEN = 4
"""Gateways have no tokenizer, so tokens are reckoned from bytes, by them and by replicas."""
# A model may cut a long input short, so a price is stretched only this far past the sizes seen.
_MAX_STRETCH = 4


class Demand(NamedTuple):
    """What is known of a job's work before it runs."""

    size: int | None = None
    """The bytes of its input and params."""
    step_limit: int | None = None
    params_digest: int = 0


AVERAGE_JOB = Demand()


class Price(NamedTuple):
    """What a generator is expected to spend on one job."""

    join_s: float
    lengths: Lengths
    extra_step_s: float = 0
    """What its tokens add to each step, beyond those of an average job."""


class Prompt(msgspec.Struct, frozen=True, array_like=True):
    """The mean of recent jobs of about one size."""

    size: float
    join_s: float


class Cost(msgspec.Struct, frozen=True):
    """A step is one model call for a batch, or one decode step for a generator's running jobs."""

    fixed_s: float
    per_job_s: float
    max_batch: int
    spread: float = 0
    """The typical error of `step_s`, as a share of it."""
    gather_s: float = 0
    """How long a replica holds a job back for its batch to fill."""
    continuous: bool = False
    """Whether jobs join and leave between steps. The fields below matter only then."""
    join_s: float = 0
    """The mean time to read a job's prompt."""
    steps: float = 1
    """The mean number of steps that a job takes."""
    steps_sd: float = 0
    tokens: float = 0
    """The mean number that a running job attends to. `per_job_s` includes them."""
    per_token_s: float = 0
    """What each of those adds to a step."""
    prompts: tuple[Prompt, ...] = ()
    lengths: Lengths = ()
    lengths_by_params: dict[int, Lengths] = {}
    """For the commonest params, if jobs differ in them."""

    def step_s(self, jobs: float) -> float:
        return self.fixed_s + self.per_job_s * jobs

    def price(self, demand: Demand) -> Price:
        seen = self.lengths_by_params.get(demand.params_digest, self.lengths)
        lengths = limited(seen or (round(self.steps),), demand.step_limit)
        if not (demand.size and self.prompts):
            return Price(self.join_s, lengths)
        size: float = demand.size
        like = min(self.prompts, key=lambda prompt: max(prompt.size / size, size / prompt.size))
        size = min(size, _MAX_STRETCH * like.size)
        tokens = size / BYTES_PER_TOKEN + sum(lengths) / len(lengths) / 2
        extra_step_s = self.per_token_s * (tokens - self.tokens)
        return Price(like.join_s * size / like.size, lengths, extra_step_s)


_MEANS = ("fixed_s", "per_job_s", "spread", "join_s", "steps", "steps_sd", "tokens", "per_token_s")


def mean_cost(costs: Sequence[Cost]) -> Cost:
    """One cost for a model's replicas, which may run on unlike devices."""
    # Rates add up and times don't, so each replica counts by how much of the work it does.
    rates = [1 / max(cost.step_s(cost.max_batch), 1e-9) for cost in costs]
    return msgspec.structs.replace(
        costs[0],
        max_batch=min(cost.max_batch for cost in costs),
        prompts=tuple(prompt for cost in costs for prompt in cost.prompts),
        lengths=pooled([cost.lengths for cost in costs if cost.lengths]),
        lengths_by_params={
            digest: lengths for cost in costs for digest, lengths in cost.lengths_by_params.items()
        },
        **{name: fmean([getattr(cost, name) for cost in costs], rates) for name in _MEANS},
    )
