"""What `make run` installs and prints, and the banner of `serve`."""

import json
import os
import re
import shutil
import subprocess

import pytest

from celeriac._manifest import Manifest
from celeriac._repository import ModelEntry
from celeriac_cli.serving.sample_request import sample_input
from tests.harness import ROOT, Api, eventually


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(("status", "shown"), [(0, ""), (3, "out\nerr\n")])
def test_a_steps_log_is_shown_only_if_it_fails(status, shown):
    script = f"echo out; echo err >&2; exit {status}"

    done = run(ROOT / "scripts" / "quietly", "Working", "sh", "-c", script)

    assert (done.returncode, done.stdout, done.stderr) == (status, "Working...\n", shown)


def test_the_service_that_apt_starts_is_stopped_and_disabled(tmp_path):
    """The package manager is simulated, and nothing else of the system's is on PATH."""
    for tool in ("sh", "dirname", "mktemp", "rm", "cat", "cp"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    note = 'echo "${0##*/} $*" >> calls'
    fakes = {"service": note, "update-rc.d": note, "id": "echo 0"}
    fakes["apt-get"] = f'{note}; [ "$1" = update ] || cp id redis-server'
    for name, script in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    command = [ROOT / "scripts" / "ensure-installed", "redis"]

    first, second = (run(*command, cwd=tmp_path, env={"PATH": tmp_path}) for _ in range(2))

    assert (first.returncode, first.stdout) == (0, "Installing redis-server with apt-get...\n")
    assert (second.returncode, second.stdout) == (0, "")
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls[2:] == ["service redis-server stop", "update-rc.d redis-server disable"]


def test_make_run_installs_the_text_runtimes_and_never_undoes_make_install(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)

    def extras(target):
        command = ["make", "--dry-run", target, "LIBRARY="]
        planned = run(*command, cwd=tmp_path, env=os.environ | {"MAKEFLAGS": ""}, check=True)
        return re.findall(r"--editable '\.\[(.*)\]'", planned.stdout)

    (tmp_path / ".venv").mkdir()
    assert extras("run") == ["text"]
    (tmp_path / ".venv" / "runnable").touch()
    assert (extras("run"), extras("install")) == ([], ["all,dev"])
    (tmp_path / ".venv" / "installed").touch()
    os.utime(tmp_path / ".venv" / "installed", (1, 1))
    assert extras("run") == ["all,dev"]


def test_every_role_answers_once_the_banner_shows_and_its_request_has_a_key(stack):
    stack.add_puppet("echo", examples=["hi"])
    key = stack.run("keys", "create", "me").stdout.strip()
    serve = stack.serve(flower=True)

    curl = eventually(lambda: re.search(r"curl .*", serve.log()))[0]

    assert Api(stack.flower_port).get("/ready").status_code == 200
    assert (stack.state / "keeper.heartbeat").read_text() == "ready\n"
    answer = run(curl, shell=True, env=os.environ | {"CELERIAC_API_KEY": key})
    assert json.loads(answer.stdout)["output"]["echo"] == "hi"


@pytest.mark.parametrize(
    ("name", "text", "is_chat"),
    [
        ("chat_template.jinja", "{{ messages }}", True),
        ("tokenizer_config.json", '{"chat_template": "{{ messages }}"}', True),
        ("tokenizer_config.json", '{"chat_template": null}', False),
        ("tokenizer_config.json", "{", False),
    ],
)
def test_the_banner_sends_messages_only_to_a_chat_model(tmp_path, name, text, is_chat):
    (tmp_path / name).write_text(text)
    entry = ModelEntry("m", tmp_path, Manifest(runtime="text-generation", source="."))

    assert isinstance(sample_input(entry), dict if is_chat else str)


@pytest.mark.parametrize("has_names", [False, True])
def test_the_banner_sends_a_tabular_model_a_row_that_it_takes(tmp_path, has_names):
    import joblib
    import pandas
    from sklearn.linear_model import LinearRegression

    from celeriac_workers.runtimes import sklearn
    from celeriac_workers.runtimes.base import Setup

    table = pandas.DataFrame({"a": [0, 1, 0], "b": [0, 0, 1]})
    model = LinearRegression().fit(table if has_names else table.to_numpy(), [5, 6, 7])
    joblib.dump(model, tmp_path / "model.joblib")
    runtime = sklearn.load(Setup(tmp_path / "model.joblib"))
    entry = ModelEntry("m", tmp_path, Manifest(runtime="sklearn", source="model.joblib"))

    (output,) = runtime.predict([sample_input(entry, runtime.signature)], {})

    assert list(output) == [pytest.approx(5)]
