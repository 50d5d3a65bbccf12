"""Admission control against its targets: python -m benchmarks.admission [CASE ...]"""

import asyncio
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.load import Pool, closed_loop, get, open_loop, percentile, post, throughput
from benchmarks.report import IMAGES, run_cases, spread
from benchmarks.workloads import FREE_CHAT, FREE_FLAN
from tests.harness import eventually

SIMULATED = Path(__file__).parent / "models" / "simulated.py"
_MAX_TOKENS = 128
_BACKLOG = 128


def defaults(report, stack, scale):
    replicas = {"a": 4, "b": 4, "c": 2, "d": 2}
    for name, count in replicas.items():
        _add_simulated(stack, name, replicas=count, options={"first_call_s": 3})
    with _serving(report, stack, **replicas) as api:
        replies = closed_loop(api.port, lambda n: _predict("abcd"[n % 4]), 30, seconds=15 * scale)
        others = sum(reply.status != 200 for reply in replies)
        report.target(
            "simulated, four models and 30 clients: no refusal, no error",
            f"{others} of {len(replies)}",
            others == 0,
        )


def plan(report, stack, scale):
    _add_simulated(stack, examples=["text"])
    plot = IMAGES / "admission-plan.png"
    run = stack.run("plan", "simulated", "--rate", 40, "--p99", 0.5, "--json", "--plot", plot)
    assert run.returncode == 0, run.stderr
    advice = json.loads(run.stdout)
    replicas, size = advice["replicas"], advice["batch_size"]
    report.figure("simulated, plan for 40 req/s", f"{replicas} replicas, batches of up to {size}")

    _add_simulated(stack, examples=["text"], replicas=replicas, batch={"max_size": size})
    with _serving(report, stack, simulated=replicas) as api:
        replies = open_loop(api.port, lambda _: _predict(), [(40, 40 * scale)])
        p99_s = percentile([reply.latency_s for reply in replies], 0.99)
        all_answered = all(reply.status == 200 for reply in replies)
        report.target(
            "simulated, 40 req/s: p99 under 500 ms",
            f"{p99_s * 1000:.0f} ms",
            p99_s < 0.5 and all_answered,
        )
        _judge_plans(report, "simulated, 40 req/s", [(advice, replies)])


def overload(report, stack, scale):
    _add_simulated(stack, examples=["text"])
    figure, panels = _figure(2)
    with _serving(report, stack, simulated=1) as api:
        capacity = _capacity(api, lambda _: _predict(), 800 * scale)
        report.figure("simulated, capacity", f"{capacity:.1f} req/s")
        for times, axes in zip((2, 10), panels, strict=True):
            start_s, end_s = 5, 5 + 15 * scale
            phases = [(40, start_s), (times * capacity, end_s - start_s), (40, 6)]
            replies = open_loop(api.port, lambda _: _predict(deadline_s=1), phases)
            name = f"simulated, {times}x capacity, 1 s deadline"
            during = [reply for reply in replies if start_s <= reply.sent_s < end_s]
            _judge_deadlines(report, name, during, 1, capacity * (end_s - start_s), 0.9, 0.98)

            normal_s = 1.2 * percentile([r.latency_s for r in replies if r.sent_s < 4], 0.99)
            unwell = [r.sent_s for r in replies if r.status != 200 or r.latency_s > normal_s]
            recovery_s = max([end_s, *unwell]) - end_s
            report.target(
                f"{name}: normal latency within 2 s of its end",
                f"{recovery_s:.2f} s",
                recovery_s <= 2,
            )
            _draw_latencies(axes, name, replies, 1, (start_s, end_s))
    figure.savefig(IMAGES / "admission-overload.png")


def eta(report, stack, scale):
    _add_simulated(stack, examples=["text"])
    with _serving(report, stack, simulated=1) as api:
        capacity = _capacity(api, lambda _: _predict(), 400)
        request = post("/v1/models/simulated/jobs", {"input": "text"})
        # A burst makes a backlog of three seconds, and arrivals at capacity keep it.
        phases = [(4 * capacity, 1), (capacity, 15 * scale)]
        replies = open_loop(api.port, lambda _: request, phases)
        promised = [reply.json() for reply in replies if reply.sent_s > 1]
        jobs = [api.ended(job["id"]) for job in promised]
        figure, (axes,) = _figure(1)
        _judge_etas(report, "simulated", [job["eta_s"] for job in promised], jobs, axes)
    figure.savefig(IMAGES / "admission-eta.png")


def flan(report, stack, scale):
    _generator(report, stack, FREE_FLAN, jobs=round(1000 * scale), seconds=25 * scale, plans=5)


def chat(report, stack, scale):
    _generator(report, stack, FREE_CHAT, jobs=round(200 * scale), seconds=60 * scale, plans=2)


def _generator(report, stack, workload, jobs, seconds, plans):
    name, requests = workload.source.partition("/")[2], cycle(workload.requests)

    def request(**fields):  # A new one each time, so that its prompt is not in the cache.
        return post(workload.predict_path, next(requests) | fields)

    workload.add_to(stack, dtype="int16", params={"max_new_tokens": _MAX_TOKENS})
    figure, (latencies, etas) = _figure(2)
    with _serving(report, stack, **{workload.name: 1}) as api:
        lone = closed_loop(api.port, lambda _: request(), clients=1, count=30)
        lone_s = statistics.fmean(reply.latency_s for reply in lone)
        report.figure(f"{name}, a lone job", f"{lone_s * 1000:.0f} ms")

        steady = _steady_backlog(api, workload, requests, jobs)
        ends = sorted(job["ended_s"] for job in steady)
        capacity = statistics.linear_regression(ends[:-32], range(len(ends) - 32)).slope
        report.figure(f"{name}, capacity", f"{capacity:.1f} req/s")
        lengths = [job["usage"]["output_tokens"] for job in steady]
        report.figure(f"{name}, tokens out", spread(lengths, 0))
        _judge_etas(report, name, [job["promised_s"] for job in steady], steady, etas)

        for times in (4, 8):
            deadline_s = round(times * lone_s, 3)
            title = f"{name}, 2x capacity, {deadline_s:.2f} s deadline ({times} lone jobs)"
            replies = open_loop(
                api.port, lambda _, s=deadline_s: request(deadline_s=s), [(2 * capacity, seconds)]
            )
            _judge_deadlines(report, title, replies, deadline_s, capacity * seconds, 0.8, 0.99)
        _draw_latencies(latencies, f"{name}, 2x capacity", replies, deadline_s, (0, seconds))

        rate = round(capacity / 2, 1)
        samples = stack.folder / "samples.jsonl"
        samples.write_text("".join(json.dumps(it["input"]) + "\n" for it in islice(requests, 200)))
        arguments = ("--rate", rate, "--p99", 600, "--inputs", samples, "--json")
        # In turns, since a p99 moves three times as far as the machine's speed does.
        rounds = []
        for seed in range(plans):
            replies = open_loop(api.port, lambda _: request(), [(rate, seconds)], seed)
            run = stack.run("plan", workload.name, *arguments)
            assert run.returncode == 0, run.stderr
            rounds.append((json.loads(run.stdout), replies))
        _judge_plans(report, f"{name}, {rate} req/s", rounds)
    if workload is FREE_FLAN:
        figure.savefig(IMAGES / "admission-flan.png")


def _steady_backlog(api, workload, requests, count):
    """Each job that ends is replaced. Gives `count` that were queued behind a whole backlog."""
    submit, clients, taken = f"/v1/models/{workload.name}/jobs", 32 + _BACKLOG, []

    async def run():
        pool, numbers = Pool(api.port), iter(range(clients + count))

        async def client():
            for number in numbers:
                queued = json.loads((await pool.send(post(submit, next(requests))))[1])
                job = json.loads((await pool.send(get(f"/v1/jobs/{queued['id']}?wait_s=300")))[1])
                assert job["status"] == "succeeded", job
                if number >= clients:
                    taken.append(job | {"promised_s": queued["eta_s"], "ended_s": time.monotonic()})

        await asyncio.gather(*(client() for _ in range(clients)))
        pool.close()

    asyncio.run(run())
    return taken


def disconnects(report, stack, scale):
    _add_simulated(stack, examples=["text"])
    with _serving(report, stack, simulated=1) as api:

        def rate_and_p99():
            clients = 48
            replies = closed_loop(api.port, lambda _: _predict(), clients, seconds=6 * scale)
            # The opening burst splits into two batches or three, by chance.
            steady = [reply.latency_s for reply in replies if reply.number >= clients]
            return throughput(replies), percentile(steady, 0.99)

        def callers(rate, **options):
            return open_loop(api.port, lambda _: _predict(), [(rate, 10 * scale)], **options)

        rate, p99_s = rate_and_p99()
        # Together they ask for twice the capacity, so their abandoned jobs would pile up.
        with ThreadPoolExecutor() as pool:
            leaving = pool.submit(callers, 160, seed=1, timeout_s=0.1)
            staying = callers(40)
        report.figure(
            f"simulated, p99 of those who stay while {len(leaving.result())} callers disconnect",
            f"{percentile([reply.latency_s for reply in staying], 0.99) * 1000:.0f} ms",
        )
        rate_after, p99_after_s = rate_and_p99()
        report.target(
            "simulated, after 80% of callers disconnected: rate and p99 within 10% of before",
            f"{rate_after:.1f} req/s and {p99_after_s * 1000:.0f} ms, "
            f"against {rate:.1f} req/s and {p99_s * 1000:.0f} ms",
            rate_after >= 0.9 * rate and p99_after_s <= 1.1 * p99_s,
        )


def _add_simulated(stack, name="simulated", **manifest):
    stack.add_model(
        name, [SIMULATED], runtime="python", source="simulated.py:Simulated", **manifest
    )


def _predict(model="simulated", **fields):
    return post(f"/v1/models/{model}/predict?wait_s=300", {"input": "text", **fields})


@contextmanager
def _serving(report, stack, **replicas):
    api = stack.serve(flower=True).api
    for name, count in replicas.items():
        api.await_ready(name, replicas=count, timeout_s=300)
    yield api
    try:
        eventually(lambda: not stack.leftovers(), timeout_s=5)
    except AssertionError:
        report.target("every counter returns to zero", stack.leftovers()[:5], False)


def _capacity(api, request_for, jobs):
    """The rate while the queue is full: its filling and its draining are left out."""
    replies = closed_loop(api.port, request_for, clients=96, count=32 + round(jobs) + 64)
    assert all(reply.status == 200 for reply in replies)
    ends = sorted(reply.sent_s + reply.latency_s for reply in replies)[32:-64]
    # A fitted line, since a batch's answers come together.
    return statistics.linear_regression(ends, range(len(ends))).slope


def _judge_deadlines(report, name, replies, deadline_s, possible, of_capacity, of_accepted):
    accepted = [reply for reply in replies if reply.status != 429]
    on_time = sum(reply.status == 200 and reply.latency_s <= deadline_s for reply in accepted)
    report.target(
        f"{name}: on-time answers at least {of_capacity:.0%} of capacity",
        f"{on_time / possible:.1%}",
        on_time >= of_capacity * possible,
    )
    report.target(
        f"{name}: at least {of_accepted:.0%} of accepted jobs on time",
        f"{on_time / len(accepted):.1%} of {len(accepted)}, from {len(replies)} offered",
        on_time >= of_accepted * len(accepted),
    )
    # A slow refusal means that the gateway lacked CPU, which delays the accepted jobs as well.
    if refusals := [reply.latency_s for reply in replies if reply.status == 429]:
        report.figure(f"{name}: p99 of a refusal", f"{percentile(refusals, 0.99) * 1000:.0f} ms")


def _judge_plans(report, name, rounds):
    planned = [1000 * advice["p99_s"] for advice, _ in rounds]
    measured = [1000 * percentile([it.latency_s for it in replies], 0.99) for _, replies in rounds]
    error = statistics.median(planned) / statistics.median(measured) - 1
    report.target(
        f"{name}: the plan's p99 within 15% of the measured",
        f"{spread(planned, 0)} against {spread(measured, 0)} ms: {error:+.0%}",
        abs(error) <= 0.15,
    )


def _judge_etas(report, name, etas, jobs, axes):
    taken = [sum(job["timings"].values()) for job in jobs]
    errors = [eta_s / s - 1 for eta_s, s in zip(etas, taken, strict=True)]
    error = statistics.median(map(abs, errors))
    report.target(
        f"{name}, steady backlog: the ETA's median error under 8%",
        f"{error:.1%}, with a bias of {statistics.median(errors):+.1%}",
        error < 0.08,
    )
    axes.axline((0, 0), slope=1, color="gray", linestyle=":")
    axes.scatter(etas, taken, s=4)
    axes.set(title=f"{name}, steady backlog", xlabel="eta_s at submit", ylabel="time taken (s)")


def _figure(panels):
    figure = Figure(figsize=(5.5 * panels, 4.2), dpi=100, layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _draw_latencies(axes, title, replies, deadline_s, overload_span):
    kinds = {"answered": [], "refused": [], "expired or failed": []}
    for reply in replies:
        kind = {200: "answered", 429: "refused"}.get(reply.status, "expired or failed")
        kinds[kind].append((reply.sent_s, reply.latency_s))
    axes.axvspan(*overload_span, color="0.93", label="overload")
    axes.axhline(deadline_s, color="gray", linestyle=":", label="deadline")
    for (kind, points), color in zip(kinds.items(), ("C0", "C1", "C3"), strict=True):
        sent, latencies = [x for x, _ in points], [y for _, y in points]
        axes.scatter(sent, latencies, s=3, color=color, label=f"{kind} ({len(points):,})")
    axes.set(title=title, xlabel="sent at (s)", ylabel="latency (s)", ylim=(0, None))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3, fontsize=8, markerscale=2)


CASES = {case.__name__: case for case in (defaults, plan, overload, eta, disconnects, flan, chat)}


if __name__ == "__main__":
    run_cases(__doc__, CASES)
