"""The runtime that a checkpoint gets when it is served without a manifest."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download, model_info

from celeriac._hub import pick_runtime
from celeriac._repository import read_repository
from celeriac.errors import ConfigError

SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
ONE_SCORE = {"id2label": {"0": "LABEL_0"}}
MODULES = {"modules": [{"path": ""}]}


def picked(source):
    (entry,) = read_repository(str(source)).models.values()
    return entry.manifest.options.get("task") or entry.manifest.runtime


def checkpoint(folder, architecture, config=None, files=None):
    settings = {"architectures": [architecture], "vocab_size": 8} | (config or {})
    for name, content in ({"config": settings} | (files or {})).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("hub_id", "expected"),
    [
        ("openai/whisper-tiny", "speech-to-text"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
        ("dslim/bert-base-NER", "token-classification"),
        ("facebook/bart-large-mnli", "zero-shot-classification"),
        ("google/vit-base-patch16-224", "image-classification"),
        ("intfloat/e5-small-v2", "embedding"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation"),
        ("facebook/dinov2-small", "image-feature-extraction"),
        ("facebook/wav2vec2-base-960h", "automatic-speech-recognition"),
    ],
)
def test_a_hub_id_and_a_copy_of_its_folder_get_the_same_runtime(tmp_path, hub_id, expected):
    names = {file.rfilename for file in model_info(hub_id).siblings}
    for name in names & {"config.json", "modules.json", "preprocessor_config.json"}:
        (tmp_path / name).symlink_to(hf_hub_download(hub_id, name))

    assert picked(hub_id) == picked(tmp_path) == expected


def saved_by(kind):
    return MODULES | {"config_sentence_transformers": {"model_type": kind}}


@pytest.mark.parametrize(
    ("architecture", "config", "files", "expected"),
    [
        ("Qwen3ForCausalLM", {}, MODULES, "embedding"),
        ("Qwen3ForCausalLM", {}, saved_by("CrossEncoder"), "rerank"),
        ("T5EncoderModel", {"is_encoder_decoder": True}, {}, "embedding"),
        ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, {}, "seq2seq"),
        ("T5ForTokenClassification", {"is_encoder_decoder": True}, {}, "token-classification"),
        ("BertForMaskedLM", {}, {}, "embedding"),
        ("BertForSequenceClassification", {}, {}, "text-classification"),
        ("BertForSequenceClassification", ONE_SCORE, {}, "rerank"),
        (
            "BertForSequenceClassification",
            ONE_SCORE | {"problem_type": "regression"},
            {},
            "text-classification",
        ),
        ("CLIPModel", {"model_type": "clip"}, {}, "zero-shot-image-classification"),
        ("OwlViTForObjectDetection", {"model_type": "owlvit"}, {}, "zero-shot-object-detection"),
        ("LlavaForConditionalGeneration", {"vision_config": {}}, {}, "image-text-to-text"),
        ("Phi3ForCausalLM", {"model_type": "phi3", "auto_map": {"a": "b"}}, {}, "text-generation"),
    ],
)
def test_a_folder_gets_the_runtime_that_fits(tmp_path, architecture, config, files, expected):
    assert picked(checkpoint(tmp_path, architecture, config, files)) == expected


@pytest.mark.parametrize(
    ("architecture", "config", "files", "cause"),
    [
        ("BertForMaskedLM", {}, saved_by("SparseEncoder"), "SparseEncoder"),
        ("Wav2Vec2Model", {}, {"preprocessor_config": {}}, "Wav2Vec2Model"),
        ("BartForQuestionAnswering", {"is_encoder_decoder": True}, {}, "BartForQuestion"),
        (
            "NovelForCausalLM",
            {"model_type": "novel", "auto_map": {"a": "b"}},
            {},
            "it needs the",
        ),
    ],
)
def test_a_folder_that_no_runtime_fits_is_refused(tmp_path, architecture, config, files, cause):
    with pytest.raises(ConfigError, match=rf"(?s)No runtime serves .*\({cause}.*class MyModel"):
        pick_runtime(checkpoint(tmp_path, architecture, config, files))


def test_serve_refuses_before_it_downloads_weights(tmp_path):
    run = subprocess.run(
        [sys.executable, "-m", "celeriac_cli", "serve", SQUAD],
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert run.returncode == 1
    assert "\n        self.model = transformers.DistilBertForQuestionAnswering" in run.stderr
    assert [file.name for file in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]


def run_skeleton(source, folder, input):
    from celeriac_workers.replica.loader import load_model
    from celeriac_workers.runtimes.base import Request

    with pytest.raises(ConfigError) as refusal:
        pick_runtime(source)
    manifest, code = str(refusal.value).partition("# model.yaml\n")[2].split("# model.py\n")
    folder.mkdir()
    (folder / "model.yaml").write_text(manifest)
    (folder / "model.py").write_text(code)
    (entry,) = read_repository(str(folder)).models.values()
    engine = load_model(entry.manifest, folder, "cpu").engine
    engine.join([Request("job", input, {})])
    return engine.step()[0].output


def test_the_skeleton_for_a_text_model_runs_that_model(tmp_path):
    from transformers import AutoModelForQuestionAnswering

    from tests.runtimes.tiny_checkpoints import save_encoder

    source = save_encoder(tmp_path / "it's", AutoModelForQuestionAnswering)

    output = run_skeleton(source, tmp_path / "mine", "w5 w6")

    assert {name: len(it) for name, it in output.items()} == {"start_logits": 3, "end_logits": 3}


def test_the_skeleton_for_any_other_model_runs_as_it_is(tmp_path):
    assert run_skeleton("timm/resnet18.a1_in1k", tmp_path / "mine", [1]) == [1]
