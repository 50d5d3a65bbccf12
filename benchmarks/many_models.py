"""Many small models in little memory, and replicas that share the work."""

import os
import shutil
import signal
import statistics
from collections import Counter
from pathlib import Path

from sklearn.datasets import load_wine
from sklearn.linear_model import ElasticNet

from benchmarks import load
from benchmarks.processes import pss_mib, readings, tree
from benchmarks.report import run_cases, spread
from tests.harness import QUIET


def memory(report, stack, _scale):
    os.environ.update(QUIET)
    import mlflow.sklearn
    from mlflow.models import infer_signature

    table, classes = load_wine(return_X_y=True, as_frame=True)
    saved = stack.folder / "saved"
    mlflow.sklearn.save_model(
        ElasticNet().fit(table, classes),
        saved,
        signature=infer_signature(table, classes.to_numpy(float)),
        pip_requirements=[],
    )
    rows = table.head(1).to_dict("records")

    def add(count):
        names = [f"wine-{n}" for n in range(count)]
        for name in names:
            folder = stack.add_model(name, runtime="mlflow", source="model")
            shutil.copytree(saved, folder / "model", dirs_exist_ok=True)
        return names

    sizes = {}
    for count in (20, 200):
        names = add(count)
        serve = stack.serve()
        serve.api.await_ready(*names)
        statuses = [serve.api.predict(name, rows).status_code for _ in range(20) for name in names]
        errors = sum(status != 200 for status in statuses)
        report.target(f"errors, {count} MLflow models called 20 times each", errors, not errors)
        sizes[count] = pss_mib(serve)
        maps = readings(tree(serve), lambda process: process.memory_maps())
        has_torch = any("libtorch" in mapping.path for each in maps for mapping in each)
        report.target("a process has loaded torch", has_torch, not has_torch)
        serve.stop(signal.SIGINT)
    report.target("PSS with 20 models, no Flower", f"{sizes[20]:.0f} MiB", sizes[20] <= 500)
    each = (sizes[200] - sizes[20]) / 180
    report.target("PSS for each further model, up to 200", f"{each:.2f} MiB", each < 2)


def replicas(report, stack, scale):
    spinner = Path(__file__).parent / "models" / "spinner.py"
    for count in (1, 2):
        stack.add_model(
            f"spin-{count}",
            [spinner],
            runtime="python",
            source="spinner.py:Spinner",
            replicas=count,
        )
    api = stack.serve(flower=True).api
    api.await_ready("spin-1")
    api.await_ready("spin-2", replicas=2)

    def run(count):
        request = load.post(f"/v1/models/spin-{count}/predict", {"input": 1})
        return load.closed_loop(api.port, lambda _: request, clients=10, seconds=4 * scale)

    runs = [(run(1), run(2)) for _ in range(5)]
    for n in (1, 2):
        report.figure(f"req/s, {n} replica(s)", spread([load.throughput(r[n - 1]) for r in runs]))
    ratios = [load.throughput(two) / load.throughput(one) for one, two in runs]
    report.target("two replicas against one", spread(ratios, 2), statistics.median(ratios) >= 1.7)
    work = Counter(reply.json()["output"] for _, two in runs for reply in two)
    share = max(work.values()) / work.total()
    report.target("the busier replica's share", f"{share:.0%}", share <= 0.6)


if __name__ == "__main__":
    run_cases(__doc__, {"memory": memory, "replicas": replicas})
