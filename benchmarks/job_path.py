"""What the queue costs, against the last release in one run.

Both versions are up side by side and take turns, the one that goes first changing each round.
The release comes from git's history. `tiny` and `durability` need `wrk`.
"""

import statistics
from contextlib import ExitStack, contextmanager

from benchmarks import feature_store, load, pipelines, redis_cost, workloads, wrk
from benchmarks.report import run_cases, spread
from tests.examples import add_example, start_feature_store
from tests.harness import Stack
from tests.redis_pair import RedisPair
from tests.release import as_released
from tests.slow_link import start_slow_link

_ROUNDS = 5
_FETCH_S = 0.25


@contextmanager
def both(stack, start):
    """Gives what `start(stack)` gives for the release, and for this tree."""
    with ExitStack() as contexts:
        released = contexts.enter_context(Stack(stack.folder / "release"))
        contexts.enter_context(as_released(released))
        yield start(released), start(stack)


def in_turns(sides, measure, rounds=_ROUNDS):
    """Gives each side's figures."""
    figures = [[] for _ in sides]
    for round in range(rounds):
        for n in sorted(range(len(sides)), reverse=round % 2):
            figures[n].append(measure(sides[n], round))
    return figures


def median_ratio(baseline, other):
    """Of `other` to `baseline`, round by round."""
    return statistics.median(b / a for a, b in zip(baseline, other, strict=True))


def compare(report, name, figures, target, digits=1):
    """A target above 1 is the least ratio to the release, and one below 1 the most."""
    ratio = median_ratio(*figures)
    old, new = (spread(side, digits) for side in figures)
    is_met = ratio >= target if target > 1 else ratio <= target
    report.target(name, f"{new} against {old}: {ratio:.2f}, target {target:.2f}", is_met)


def answered(replies):
    assert {reply.status for reply in replies} == {200}
    return replies


def rate_of_iris(api, connections, scale):
    request, seconds = workloads.IRIS.request(0), max(1, round(4 * scale))
    figures = wrk.run(api.port, "/v1/models/iris/predict", request, connections, seconds)
    assert not figures["failed"]
    return figures["rate"]


def redis(report, stack, scale):
    def start(stack):
        port = redis_cost.start(stack)
        return stack, port, redis_cost.idle_share(stack)

    with both(stack, start) as sides:
        for size, jobs in redis_cost.JOBS_BY_BATCH_SIZE.items():

            def measure(side, _round, size=size, jobs=jobs):
                (stack, port, idle), count = side, round(2 * jobs * scale)
                return redis_cost.one_round(stack, port, f"batch-{size}", count, idle)

            in_turns(sides, measure, rounds=1)
            rounds = in_turns(sides, measure)
            cpu = [[1e6 * each[1] for each in side] for side in rounds]
            log = [[each[2] for each in side] for side in rounds]
            compare(report, f"batches of {size}, Redis's CPU per job in µs", cpu, 0.5, 0)
            compare(report, f"batches of {size}, log per job in bytes", log, 0.5, 0)


def tiny(report, stack, scale):
    def start(stack):
        workloads.IRIS.add_to(stack)
        api = stack.serve(flower=True).api
        api.await_ready("iris")
        return api

    with both(stack, start) as sides:
        for connections in (10, 64):

            def measure(api, _round, connections=connections):
                return rate_of_iris(api, connections, scale)

            in_turns(sides, measure, rounds=1)
            compare(report, f"req/s at {connections} connections", in_turns(sides, measure), 1.5, 0)


def durability(report, stack, scale):
    """Only this tree: one Redis with a replica, and a gateway for each durability."""
    workloads.IRIS.add_to(stack)
    RedisPair.on_loopback(stack)
    sides = [stack.gateway(CELERIAC_DURABILITY=it).api for it in ("process", "replica")]
    stack.worker(CELERIAC_DURABILITY="replica")
    stack.keeper(CELERIAC_DURABILITY="replica")
    sides[0].await_ready("iris")
    for connections in (1, 64):

        def measure(api, _round, connections=connections):
            return rate_of_iris(api, connections, scale)

        in_turns(sides, measure, rounds=1)
        plain, replicated = in_turns(sides, measure)
        ratio = median_ratio(plain, replicated)
        figure = f"{spread(replicated, 0)} against {spread(plain, 0)}: {ratio:.2f}"
        report.figure(f"req/s at {connections} connections, waiting for the replica", figure)


def tails(report, stack, scale):
    loads = {
        "the conditional pipeline": pipelines.requests_of("triage", pipelines.FEATURES),
        "one ONNX model": pipelines.requests_of("screen", [{"x": [x]} for x in pipelines.FEATURES]),
    }
    with both(stack, lambda stack: pipelines.serve_triage(stack).api.port) as sides:
        for name, requests in loads.items():

            def measure(port, round, requests=requests):
                phases = [(pipelines.RATE, 8 * scale)]
                return pipelines.p99_ms(answered(load.open_loop(port, requests, phases, round)))

            compare(report, f"{name} at 500 req/s, p99 in ms", in_turns(sides, measure), 2 / 3)


def fetch(report, stack, scale):
    requests = pipelines.requests_of(
        "score", [{"customer": n} for n in range(1, 1000)], models=["churn"]
    )

    def start(stack):
        add_example(stack, "features")
        start_feature_store(stack, feature_store.__file__)
        api = stack.serve(flower=True).api
        api.await_ready("score", "churn")
        load.closed_loop(api.port, requests, 200, seconds=2)
        return api.port

    def measure(port, _round):
        replies = answered(load.closed_loop(port, requests, 200, 15 * scale))
        return 1000 * (statistics.mean(reply.latency_s for reply in replies) - _FETCH_S)

    with both(stack, start) as sides:
        figures = in_turns(sides, measure, rounds=3)
    compare(report, "200 clients, mean latency above the fetch's 250 ms", figures, 0.5)


def generator(report, stack, scale):
    """Only this tree: each side is a worker, with Redis near it or 5 ms away."""
    flan, sides = workloads.FLAN, []
    stack.start_redis()
    for name in ("near", "far"):
        stack.add_model(name, runtime=flan.runtime, source=flan.source)
    api = stack.gateway().api
    for name, round_trip_s in (("near", 0), ("far", 0.005)):
        stack.worker("--models", name, CELERIAC_REDIS_URL=start_slow_link(stack, round_trip_s))
        sides.append([load.post(f"/v1/models/{name}/predict", it) for it in flan.requests])
    api.await_ready("near", "far", timeout_s=600)

    for clients, count in ((1, 8), (30, 120)):

        def measure(requests, _round, clients=clients, count=count):
            count = round(count * scale)
            replies = load.closed_loop(api.port, requests.__getitem__, clients, count=count)
            tokens = sum(reply.json()["output"]["tokens"] for reply in answered(replies))
            return tokens / max(reply.sent_s + reply.latency_s for reply in replies)

        in_turns(sides, measure, rounds=1)
        near, far = in_turns(sides, measure)
        ratio = median_ratio(near, far)
        figure = f"{spread(far, 0)} against {spread(near, 0)}: {ratio:.3f}, target 0.95"
        report.target(
            f"flan-t5-small, {clients} at once, tokens/s 5 ms from Redis", figure, ratio >= 0.95
        )


if __name__ == "__main__":
    run_cases(
        __doc__,
        {case.__name__: case for case in (redis, tiny, tails, fetch, generator, durability)},
    )
