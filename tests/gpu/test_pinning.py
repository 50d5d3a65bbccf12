"""The masks that a worker gives its replicas, as CUDA itself reads them."""

import os
import subprocess
import sys

import pytest
import torch

from celeriac_workers.worker.machine import visible_gpus

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

LIST_GPUS = """
import torch
for index in range(torch.cuda.device_count()):
    torch.ones(1, device=index)
    print(torch.cuda.get_device_properties(index).uuid)
"""


def uuids_behind(mask):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": mask}
    command = [sys.executable, "-c", LIST_GPUS]
    return subprocess.check_output(command, env=environment, text=True, timeout=120).split()


@pytest.fixture(scope="module")
def ours():
    count = torch.cuda.device_count()
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]


def test_each_mask_shows_one_gpu_and_together_they_show_all(ours):
    seen = [uuids_behind(gpu.mask) for gpu in visible_gpus()]

    assert sorted(seen) == [[uuid] for uuid in sorted(ours)]


def test_a_replica_stays_inside_an_inherited_mask(ours, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{ours[-1]}")

    (gpu,) = visible_gpus()

    assert uuids_behind(gpu.mask) == [ours[-1]]
    assert gpu.free_bytes > 0


def test_a_replica_on_the_cpu_sees_no_gpu():
    assert uuids_behind("") == []
