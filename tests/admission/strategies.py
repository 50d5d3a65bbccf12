from hypothesis import strategies as st

from celeriac._cost import Cost, Demand, Prompt
from celeriac._eta import Backlog, Batch, Supply

_shared = {
    "fixed_s": st.floats(0.001, 2),
    "per_job_s": st.floats(0, 0.1),
    "max_batch": st.integers(1, 64),
    "spread": st.floats(0, 0.5),
}
batch_costs = st.builds(Cost, **_shared)
generator_costs = st.builds(
    Cost,
    **_shared,
    continuous=st.just(True),
    join_s=st.floats(0, 0.1),
    steps=st.floats(1, 200),
    steps_sd=st.floats(0, 50),
    prompts=st.lists(st.builds(Prompt, st.floats(1, 1e4), st.floats(0, 1)), max_size=3).map(tuple),
    lengths=st.lists(st.integers(1, 500), max_size=5).map(sorted).map(tuple),
)
supplies = st.builds(Supply, batch_costs | generator_costs, st.integers(1, 8))
demands = st.builds(Demand, st.none() | st.integers(1, 10**5), st.none() | st.integers(1, 500))
levels = st.sampled_from([1, 2, 3])


@st.composite
def situations(draw):
    """A supply, and a backlog that its replicas could have."""
    supply = draw(supplies)
    batch = st.builds(Batch, st.integers(1, supply.cost.max_batch), st.floats(0, 3))
    batches = draw(st.lists(batch, max_size=supply.replicas))
    queued = draw(st.tuples(*[st.just(0) | st.integers(0, 500)] * 3))
    return supply, Backlog(queued, tuple(batches))


def with_more(backlog, level, jobs):
    queued = list(backlog.queued)
    queued[level - 1] += jobs
    return Backlog(tuple(queued), backlog.batches)
