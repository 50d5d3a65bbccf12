"""What traces cost: the CPU time of a gateway and a worker for each job of a trivial model."""

from contextlib import ExitStack

from benchmarks import load
from benchmarks.job_path import answered, in_turns
from benchmarks.processes import cpu_s, tree
from benchmarks.report import run_cases, spread
from tests.harness import ROOT, Stack
from tests.traces.collector import running_collector

_JOBS = 4000


def cpu(report, stack, scale):
    request, count = load.post("/v1/models/echo/predict", {"input": 1}), round(_JOBS * scale)

    def start(name, variables):
        side = contexts.enter_context(Stack(stack.folder / name))
        side.add_model(
            "echo", [ROOT / "tests/models/echo.py"], runtime="python", source="echo.py:Echo"
        )
        side.start_redis()
        worker, gateway = side.worker(**variables), side.gateway(**variables)
        gateway.api.await_ready("echo")
        return gateway, worker

    def measure(roles, _round):
        processes = [process for role in roles for process in tree(role)]
        before_s = cpu_s(processes)
        answered(load.closed_loop(roles[0].api.port, lambda _: request, clients=32, count=count))
        return 1e6 * (cpu_s(processes) - before_s) / count

    with running_collector() as collector, ExitStack() as contexts:
        on = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        some = {
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.01",
        }
        settings = {"off": {}, "a hundredth sampled": on | some, "all sampled": on}
        sides = [start(*setting) for setting in settings.items()]
        for name, figures in zip(settings, in_turns(sides, measure), strict=True):
            report.figure(f"CPU per job in µs, {name}", spread(figures, 0))


if __name__ == "__main__":
    run_cases(__doc__, {"cpu": cpu})
