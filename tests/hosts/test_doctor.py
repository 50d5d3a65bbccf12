"""`celeriac doctor` and a worker, with real stores and simulated GPUs."""

import json
import sqlite3
from contextlib import closing

import pytest

from celeriac._manifest import Manifest
from celeriac._settings import Settings
from celeriac.errors import ConfigError
from celeriac_workers.doctor import stores
from celeriac_workers.replica.loader import load_model
from tests.harness import eventually, free_port
from tests.hosts.fakes import fake_nvidia_smi, fake_torch
from tests.redis_pair import RedisPair

FLAKY_GPU = """
import os
from pathlib import Path

from celeriac import Model

class Flaky(Model):
    def load(self):
        with Path(self.options["pids"]).open("a+") as pids:
            is_first = not pids.tell()
            print(os.getpid(), file=pids)
        if is_first:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def predict(self, inputs, params):
        if len(inputs) > 2:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        return inputs
"""


def with_gpus(stack, folder, *names, cuda="13.0", **driver):
    del stack.environment["CUDA_VISIBLE_DEVICES"]
    rows = [f"GPU-{name}, 20000, [N/A]" for name in names]
    stack.environment["PATH"] = fake_nvidia_smi(folder, rows, **driver)
    stack.environment["PYTHONPATH"] = fake_torch(folder, cuda)


def test_a_fit_machine_exits_with_0_and_is_left_as_it_was(stack, tmp_path):
    with_gpus(stack, tmp_path, "good")
    stack.start_redis()

    done = stack.run("doctor", CELERIAC_FILES_URL=str(tmp_path / "files"))

    assert done.returncode == 0, done.stdout + done.stderr
    for said in ("needs driver 580 or later", "Card GPU-good, 24 GiB", "CPU kernels", "Fit."):
        assert said in done.stdout
    assert not stack.state.exists()
    assert not stack.redis.keys()
    assert not [path for path in (tmp_path / "files").rglob("*") if path.is_file()]


def test_every_problem_is_listed_with_its_remedy(stack, tmp_path):
    with_gpus(stack, tmp_path, "old", "good", "full", "crash")
    (tmp_path / "taken").touch()

    done = stack.run(
        *("doctor", "--json", "--redis-url", f"redis://:hunter2@127.0.0.1:{free_port()}"),
        *("--database-url", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db"),
        CELERIAC_FILES_URL=str(tmp_path / "taken"),
    )

    found = json.loads(done.stdout)["findings"]
    problems = {it["subject"]: it["text"] for it in found if it["is_problem"]}
    remedies = {
        "cuda:0": "is sm_70, and this torch has code only for sm_75, sm_86. Install",
        "cuda:2": "out of memory. Stop what is using this GPU",
        "cuda:3": "crashed. Look for",
        "Redis": "refused. Check that it runs",
        "Database": "refused. Check that it runs",
        "File store": "Check CELERIAC_FILES_URL",
    }
    assert (done.returncode, problems.keys()) == (1, remedies.keys())
    assert [subject for subject in remedies if remedies[subject] not in problems[subject]] == []
    assert "hunter2" not in done.stdout


def test_a_torch_that_cannot_be_imported_is_a_problem(stack, tmp_path):
    broken = fake_torch(tmp_path, code="raise ImportError('libcudnn.so.9: cannot open')")

    done = stack.run("doctor", PYTHONPATH=broken)

    assert done.returncode == 1
    assert "libcudnn.so.9: cannot open. Install it again." in done.stdout


def test_redis_is_examined_with_its_replica(stack):
    pair = RedisPair.on_loopback(stack)

    def said(server):
        settings = Settings(redis_url=pair.url(server), durability="replica")
        return [(it.is_problem, it.text) for it in stores.examine_redis(settings)]

    primary, replica = pair.servers
    eventually(lambda: said(primary) == [(False, "Fit, and its replica keeps up.")])
    assert said(replica) == [
        (True, "That address is a replica. Use the primary's, or sentinel://.")
    ]
    replica.kill_tree()  # It ignores SIGTERM while it writes its first append-only file.
    pair.client(primary).config_set("maxmemory-policy", "allkeys-lru")
    (_, eviction), (_, alone) = said(primary)
    assert "Set maxmemory-policy" in eviction
    assert "no replica in reach" in alone


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("SELECT 1", "Fit."),
        ("DROP TABLE alembic_version", "Run `celeriac migrate`."),
        ("UPDATE alembic_version SET version_num = '1'", "Run `celeriac migrate`."),
        ("UPDATE alembic_version SET version_num = '999'", "Upgrade Celeriac."),
    ],
)
def test_the_databases_tables_are_held_against_the_code(stack, change, said):
    stack.migrate()
    with closing(sqlite3.connect(stack.state / "history.db", isolation_level=None)) as database:
        database.execute(change)

    assert stores.examine_database(Settings(state_dir=stack.state)).text.endswith(said)


def test_a_worker_logs_an_old_driver_once_and_keeps_only_torchs_models_off_the_gpu(stack, tmp_path):
    with_gpus(stack, tmp_path, "a", "b", driver=("550.54.15", "12.4"))
    stack.add_model("text", runtime="seq2seq", source="nobody/nothing", preload=False)
    (tmp_path / "flaky.py").write_text(FLAKY_GPU)
    options = {"pids": str(tmp_path / "pids")}
    manifest = {"runtime": "python", "source": "flaky.py:Flaky", "replicas": 1}
    stack.add_model("flaky", [tmp_path / "flaky.py"], options=options, **manifest)
    stack.start_redis()
    api = stack.gateway().api
    ids = [api.queue("flaky", n) for n in range(8)]

    worker = stack.worker()

    # The load that failed on the GPU got a new process, and the batch that didn't fit was split.
    assert [api.ended(job_id)["output"] for job_id in ids] == list(range(8))
    assert len(set((tmp_path / "pids").read_text().split())) == 2
    assert [replica["device"] for replica in api.replicas("flaky")] == ["cuda:0"]
    assert [it["device"] for it in eventually(lambda: api.replicas("text", "unloaded"))] == ["cpu"]
    eventually(lambda: "GPUs: GPU-a, GPU-b." in worker.log())
    assert worker.log().count("needs driver 580 or later, and this machine has 550.54.15") == 1


def test_a_model_that_needs_a_gpu_which_torch_cannot_use_is_refused(tmp_path):
    manifest = Manifest(runtime="text-classification", source=".", device="cuda")

    with pytest.raises(ConfigError, match=r"torch can't use its GPU\. .*\. (Install|Add|Check)"):
        load_model(manifest, tmp_path, "cuda")
