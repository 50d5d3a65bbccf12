"""Reading `model.yaml`, and what `celeriac check` says of its mistakes."""

import pytest

from celeriac._repository import read_repository
from tests.harness import ROOT

CLEAN = "runtime: seq2seq\nsource: a/b\nbatch:\n  max_size: 8\noptions: {prefix: 'résumé: '}\n"


def read(folder, content):
    (folder / "m").mkdir(exist_ok=True)
    (folder / "m" / "model.yaml").write_bytes(content)
    return read_repository(str(folder))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n# A note\n\n{CLEAN}queue:\n".replace("8", "'8'").encode(),
    ],
)
def test_a_manifest_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    clean = read(tmp_path, CLEAN.encode()).models["m"].manifest

    assert read(tmp_path, content).models["m"].manifest == clean
    assert (clean.batch.max_size, clean.options) == (8, {"prefix": "résumé: "})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "replica: 2", "replica: unknown key; did you mean 'replicas'?"),
        (CLEAN + "max_jobs: 2", "max_jobs: unknown key; did you mean 'queue.max_jobs'?"),
        (CLEAN.replace("max_size", "maxsize"), "batch.maxsize: unknown key; did you mean"),
        (CLEAN.replace("seq2seq", "Seq2Seq"), "did you mean 'seq2seq'?"),
        (CLEAN.replace("seq2seq", "python"), "source: should be written file.py:Name"),
        (CLEAN + "timeout_s: 0", "timeout_s: should be greater than 0"),
        (
            CLEAN + "canary: {model: n, share: 10}",
            "canary.share: should be less than or equal to 1",
        ),
        (CLEAN + "canary: {model: n, share: 10%}", "canary.share: should be a number from 0 to 1"),
        (CLEAN + "canary: {model: n, share: yes}", "canary.share: should be a number from 0 to 1"),
        (CLEAN + "canary: {model: n, shar: 1}", "did you mean 'canary.share'?"),
        (CLEAN + "canary: n", "canary: should have the keys model, share, not 'n'"),
        (CLEAN + "dtype: int61", "did you mean 'int16'?"),
        ("runtime: onnx\nsource: a\ndtype: int16", "dtype: only text and speech runtimes quantize"),
        (CLEAN + "source: c/d", "source is given twice"),
        (CLEAN.replace("  max", "\tmax"), "line 4"),
        ("runtime: onnx", "source: this key is required"),
        ("", "expected keys such as"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(tmp_path, text, said):
    problem = read(tmp_path, text.encode()).broken["m"]

    assert problem.startswith(str(tmp_path / "m" / "model.yaml"))
    assert said in problem


def test_check_reports_every_mistake_and_the_models_that_are_well(stack):
    stack.add_model("good", runtime="onnx", source="model.onnx")
    stack.add_model("bad", runtime="onx", source="model.onnx", devise="cpu")

    result = stack.run("check")

    assert (result.returncode, result.stdout) == (1, "ok  good (onnx, model.onnx)\n")
    assert [line.rpartition("did you mean ")[2] for line in result.stderr.splitlines()] == [
        "'onnx'?",
        "'device'?",
    ]


@pytest.mark.parametrize("folder", ["models", "examples/triage", "examples/features"])
def test_the_repositories_that_we_ship_are_valid(folder):
    repository = read_repository(str(ROOT / folder))

    assert repository.models
    assert not repository.broken


@pytest.mark.parametrize(
    ("canaries", "said"),
    [
        ({"a": "b", "b": None}, []),
        ({"a": "a"}, ["a names itself as its canary"]),
        (
            {"a": "b", "b": "c"},
            ["a's canary, b, has a canary too", "b's canary, c, is not a known"],
        ),
    ],
)
def test_a_doubtful_canary_gets_a_warning_and_its_model_is_served(tmp_path, canaries, said):
    for name, other in canaries.items():
        (tmp_path / name).mkdir()
        canary = f"canary: {{model: {other}, share: 0.1}}" if other else ""
        (tmp_path / name / "model.yaml").write_text(CLEAN + canary, "utf-8")

    repository = read_repository(str(tmp_path))

    assert repository.models.keys() == canaries.keys()
    assert all(start in it for start, it in zip(said, repository.warnings, strict=True))
