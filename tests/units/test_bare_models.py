"""Models that are served without a manifest, and the `--dtype` flag."""

import json
import subprocess
import sys

import pytest

from celeriac._repository import read_repository
from celeriac._settings import Settings
from celeriac.errors import ConfigError
from celeriac_workers.worker.catalog import read_catalog

LLAMA = {"architectures": ["LlamaForCausalLM"], "vocab_size": 8}
FETCH = """
import pathlib, sys
from celeriac._repository import read_repository
from celeriac_workers.replica.loader import fetch_setup

(entry,) = read_repository(sys.argv[1]).models.values()
setup, _ = fetch_setup(entry.manifest, pathlib.Path(), "cpu")
print(entry.manifest.runtime, setup.source, setup.adapter)
"""


def folder_with(folder, **files):
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def test_check_shows_the_runtime_and_the_dtype_of_a_hub_id(stack):
    run = stack.run("check", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "int16", "--json")

    manifest = json.loads(run.stdout)["models"]["SmolLM2-135M-Instruct"]
    assert (manifest["runtime"], manifest["dtype"]) == ("text-generation", "int16")


@pytest.mark.parametrize(
    ("files", "runtime"),
    [
        ({"config": LLAMA}, "text-generation"),
        ({"adapter_config": {"task_type": "SEQ_2_SEQ_LM"}}, "seq2seq"),
        ({"adapter_config": {"task_type": "SEQ_CLS"}, "config": LLAMA}, "text-classification"),
        ({"adapter_config": {"base_model_name_or_path": "../base"}}, "text-generation"),
        (
            {
                "adapter_config": {
                    "base_model_name_or_path": "../base",
                    "auto_mapping": {"base_model_class": "LlamaModel"},
                }
            },
            "embedding",
        ),
    ],
)
def test_a_checkpoint_or_an_adapter_in_a_folder_gets_its_runtime(tmp_path, files, runtime):
    folder_with(tmp_path / "base", config=LLAMA)

    entry = read_repository(str(folder_with(tmp_path / "tuned", **files))).models["tuned"]

    assert (entry.manifest.runtime, entry.manifest.source) == (runtime, ".")


@pytest.mark.parametrize(
    ("adapter", "said"),
    [
        ({"task_type": "QUESTION_ANS"}, r"No runtime serves .*QUESTION_ANS"),
        ({"base_model_name_or_path": None}, "names no folder or Hub id"),
        ([], "should hold a JSON object"),
    ],
)
def test_an_adapter_that_has_no_runtime_says_why(tmp_path, adapter, said):
    with pytest.raises(ConfigError, match=said):
        read_repository(str(folder_with(tmp_path / "tuned", adapter_config=adapter)))


def test_an_adapter_from_the_hub_and_its_base_are_found_in_the_cache_offline(stack):
    lora = {"task_type": "CAUSAL_LM", "base_model_name_or_path": "someone/base"}
    snapshots = []
    for name, files, weights in [
        ("base", {"config": LLAMA}, "model.safetensors"),
        ("lora", {"adapter_config": lora}, "adapter_model.safetensors"),
    ]:
        repository, commit = stack.folder / "hub" / f"models--someone--{name}", "a" * 40
        for part in ("refs", "snapshots"):
            (repository / part).mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        snapshots.append(folder_with(repository / "snapshots" / commit, **files))
        (snapshots[-1] / weights).touch()
    offline = {"HF_HUB_CACHE": str(stack.folder / "hub"), "HF_HUB_OFFLINE": "1"}

    printed = subprocess.check_output(
        [sys.executable, "-c", FETCH, "someone/lora"], env=stack.environment | offline, text=True
    )

    assert printed.split() == ["text-generation", *map(str, snapshots)]


def test_the_flag_overrules_one_models_manifest_in_a_worker(stack):
    folder = stack.add_model("chat", runtime="text-generation", source="a/b", dtype="float32")

    catalog = read_catalog(Settings(source=str(folder), dtype="int16"))

    assert json.loads(catalog.assigned["chat"].manifest_json)["dtype"] == "int16"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("serve models --dtype int16", "--dtype is for one model, and models is a repository"),
        ("serve models/iris --dtype float16", "iris has the onnx runtime"),
        ("plan iris --rate 1 --p99 1 --dtype int16", "iris has the onnx runtime"),
        ("check models/iris --dtype int8", "'float16' or 'int16'"),
    ],
)
def test_the_flag_is_refused_where_it_would_do_nothing(stack, arguments, said):
    stack.add_model("iris", runtime="onnx", source="model.onnx")

    run = stack.run(*arguments.split())

    assert run.returncode == 1
    assert said in run.stderr


def test_a_worker_notices_a_change_in_an_adapter_outside_the_models_folder(stack):
    adapter = folder_with(stack.folder / "lora", adapter_config={})
    stack.add_model("chat", runtime="seq2seq", source="a/b", options={"adapter": "../../lora"})
    settings = Settings(source=str(stack.repository))
    before = read_catalog(settings).assigned["chat"]

    (adapter / "adapter_model.safetensors").touch()

    assert read_catalog(settings).assigned["chat"] != before
