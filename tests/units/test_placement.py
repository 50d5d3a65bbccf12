"""Which replicas a worker runs, on which devices, with how many threads."""

import pytest

from celeriac._manifest import Manifest
from celeriac._processes import backoff_s
from celeriac_workers.worker.machine import Gpu, gpus_within
from celeriac_workers.worker.placement import GpuLoad, pick_gpu, plan_slots, threads_each

INSTALLED = [Gpu(f"GPU-{n}f", free_bytes=n) for n in range(8)]


def model(runtime="seq2seq", **keys):
    return Manifest(runtime=runtime, source="m.py:M", **keys)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("6,7", [Gpu("6", 6), Gpu("7", 7)]),
        ("GPU-3, GPU-1f", [Gpu("GPU-3", 3), Gpu("GPU-1f", 1)]),
        ("", []),
        ("-1", []),
        ("2,-1,3", [Gpu("2", 2)]),
        (None, INSTALLED),
    ],
)
def test_only_the_gpus_inside_the_inherited_mask_are_used(mask, expected):
    assert gpus_within(mask, INSTALLED) == expected


@pytest.mark.parametrize(("gpus", "devices"), [(0, ["cpu"]), (2, ["cuda", "cuda"])])
def test_auto_is_one_replica_for_each_gpu_or_one_on_the_cpu(gpus, devices):
    assert [plan.device for plan in plan_slots({"m": model()}, gpus).values()] == devices


def test_small_models_share_processes_however_many_there_are():
    small = {f"s{n}": model("sklearn" if n % 2 else "mlflow") for n in range(200)}

    slots = plan_slots(small | {"wide": model("sklearn", replicas=2)}, gpus=4)

    assert [(len(plan.models), plan.device) for plan in slots.values()] == [
        (201, "cpu"),
        (1, "cpu"),
    ]


def test_a_model_spreads_over_the_gpus_and_beyond_that_goes_by_free_memory():
    assert pick_gpu([GpuLoad(siblings=1, free_bytes=9), GpuLoad(free_bytes=1)]) == 1
    assert pick_gpu([GpuLoad(free_bytes=1), GpuLoad(free_bytes=9), GpuLoad(free_bytes=5)]) == 1


def test_threads_are_shared_among_the_replicas_that_hold_a_model():
    models = {
        "a": model(replicas=3),
        "b": model(),
        "lazy": model(preload=False),
        "p": model("pipeline"),
    }

    assert threads_each(16, plan_slots(models, 0), models) == 4
    assert threads_each(2, plan_slots(models, 0), models) == 1


def test_restarts_back_off_after_the_first():
    assert [backoff_s(failures) for failures in (1, 2, 3, 4, 10_000)] == [0, 0.25, 0.5, 1, 10]
