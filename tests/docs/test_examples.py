"""Runs the manual's examples against one server, with only its address replaced.

A page's sh and python blocks run in order, and its Python shares one namespace. A block that can't
run here starts with `# Not tested: REASON.`
"""

import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import joblib
import pytest
import typer
from PIL import Image
from sklearn.datasets import load_iris
from sklearn.tree import DecisionTreeClassifier

from celeriac._repository import read_repository
from celeriac_cli.main import app
from tests.docs import stand_ins
from tests.docs.pages import PAGES, examples
from tests.harness import ROOT

# The README's quick start has a test of its own, with real models, and the benchmarks take hours.
RUN = [page for page in PAGES if page.stem not in ("README", "architecture", "benchmarks")]
# These pages show whole models, which are served as they stand there.
WITH_MODELS = [ROOT / "docs" / name for name in ("files.md", "migrating.md", "pipelines.md")]
# A role never ends, and a first key would shut the other examples out. Their flags are checked.
NOT_STARTED = re.compile(
    r"^.*\bceleriac (serve|gateway|worker|keeper|flower|keys create)\b.*$", re.MULTILINE
)
# After any variables and folder. Elsewhere in a line, `celeriac` may name a namespace or an image.
COMMAND = re.compile(r"(?:^|\$\(|&& |\| ) *(?:\w+=\S* )*(?:\S*/)?celeriac ([a-z].*)", re.MULTILINE)
STRICT_CURL = 'curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'


def of_language(language):
    found = [it for page in PAGES for it in examples(page) if it.language == language]
    return pytest.mark.parametrize("example", found, ids=lambda it: it.place)


@pytest.fixture(scope="module")
def stack(shared_stack):
    stack = shared_stack
    for model, names in stand_ins.NAMES.items():
        source = f"stand_ins.py:{model.__name__}"
        for name in names:
            stack.add_model(name, [stand_ins.__file__], runtime="python", source=source, group="a")
    for example in (it for page in WITH_MODELS for it in examples(page) if it.file):
        (stack.folder / example.file).parent.mkdir(exist_ok=True)
        (stack.folder / example.file).write_text(example.code)
    stack.add_model("iris", runtime="sklearn", source="model.joblib", group="a")
    tree = DecisionTreeClassifier().fit(*load_iris(return_X_y=True))
    for name in ("iris", "scorer"):
        joblib.dump(tree, stack.repository / name / "model.joblib")

    for name in ("talk.mp3", "article.txt", "articles.txt"):
        (stack.folder / name).write_text("The library will close.\nA van will lend books.\n")
    (stack.folder / "articles.csv").write_text("id,title,body\n1,Roof,The library will close.\n")
    Image.new("RGB", (300, 200)).save(stack.folder / "photo.png")

    stack.state = stack.folder / ".celeriac"
    del stack.environment["CELERIAC_STATE_DIR"]
    stack.api = stack.serve("models").api
    stack.api.await_ready(*(folder.name for folder in stack.repository.iterdir()))
    return stack


@pytest.mark.parametrize("page", RUN, ids=lambda page: page.name)
def test_a_pages_examples_succeed(page, stack, monkeypatch):
    monkeypatch.chdir(stack.folder)
    monkeypatch.setenv("CELERIAC_URL", stack.api.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "example"}
    failed_before = failed_jobs(stack)

    for example in (it for it in examples(page) if it.is_tested):
        code = re.sub(r"(127\.0\.0\.1|localhost):8000", f"127.0.0.1:{stack.api.port}", example.code)
        if example.language == "python":
            exec(compile(code, example.place, "exec"), namespace)
        elif example.language == "sh":
            script = STRICT_CURL + NOT_STARTED.sub("", code.replace("\\\n", ""))
            done = subprocess.run(
                ["bash", "-eu", "-o", "pipefail", "-c", script],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=60,
            )
            assert done.returncode == 0, f"{example.place}\n{done.stdout}\n{done.stderr}"

    # A stream is a 200, and a batch is completed, even if a job failed.
    assert failed_jobs(stack) == failed_before


def failed_jobs(stack):
    lines = stack.api.get("/metrics").text.splitlines()
    counts = [line for line in lines if line.startswith("celeriac_jobs_total{")]
    assert counts
    return sum(float(line.split()[-1]) for line in counts if '"failed"' in line)


@of_language("sh")
def test_every_command_and_flag_exists(example):
    lines = example.code.replace("\\\n", "")
    for arguments in COMMAND.findall(lines):
        split = shlex.shlex(arguments, posix=True, punctuation_chars=True)
        split.whitespace_split = True
        words = list(takewhile(lambda word: word.strip("()<>|&;"), split))
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_parser(typer.Context(command)).parse_args(words)


@of_language("yaml")
def test_every_manifest_is_valid(example, tmp_path):
    if not example.is_tested:
        pytest.skip("It is not a model.yaml.")
    (tmp_path / "model.yaml").write_text(example.code)

    repository = read_repository(str(tmp_path))

    assert repository.broken == {}
    assert list(repository.models) == [tmp_path.name]
