"""Adapters that are merged at load, against peft running them unmerged."""

import json
import shutil
import sys

import peft
import pytest
import torch
import transformers
from transformers import AutoTokenizer

from celeriac._manifest import Manifest
from celeriac.errors import ConfigError
from celeriac_workers.replica.loader import fetch_setup
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_encoder, save_seq2seq

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

RUNTIMES = {
    "text-generation": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"),
    "text-classification": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "embedding": (transformers.AutoModel, "FEATURE_EXTRACTION"),
}
TOKENS = torch.tensor([[5, 9, 33, 17, 2]])


def save_base(folder, family="llama", **config):
    if family in ("t5", "bart"):
        return save_seq2seq(folder, family)
    if family == "bert":
        return save_encoder(folder, transformers.AutoModel, **config)
    config = {"tie_word_embeddings": True} | config
    return save_encoder(folder, transformers.AutoModelForCausalLM, family, **config)


def train(base, folder, runtime="text-generation", new_tokens=(), labels=None, **lora):
    """Saves an adapter with random weights, and gives peft's model."""
    model_class, task = RUNTIMES[runtime]
    torch.manual_seed(1)
    model = model_class.from_pretrained(base, **({"id2label": labels} if labels else {}))
    if new_tokens:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(list(new_tokens))
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(task_type=task, r=2, **{"target_modules": "all-linear"} | lora)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    adapted.save_pretrained(folder)
    return adapted


def load(folder, source, runtime="text-generation", **options):
    setup, _ = fetch_setup(Manifest(runtime=runtime, source=source, options=options), folder, "cpu")
    assert "adapter" not in setup.options
    return load_checkpoint(setup, RUNTIMES[runtime][0])


@torch.no_grad()
def assert_merged(model, adapted):
    inputs = {"input_ids": TOKENS}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    expected = adapted(**inputs)[0]
    with adapted.disable_adapter():
        assert not torch.allclose(adapted(**inputs)[0], expected, atol=1e-2)

    torch.testing.assert_close(model(**inputs)[0], expected, atol=1e-3, rtol=1e-3)
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    assert packages == {"torch", "transformers"}


def edit_config(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def adapted(tmp_path):
    return train(save_base(tmp_path / "base"), tmp_path / "lora", target_modules=["q_proj"])


@pytest.mark.parametrize(
    ("runtime", "family", "lora"),
    [
        ("text-generation", "llama", {}),
        ("text-generation", "llama", {"use_dora": True}),
        ("text-generation", "llama", {"target_modules": ["lm_head"]}),
        ("text-generation", "llama", {"target_modules": ["embed_tokens"]}),
        ("text-generation", "llama", {"modules_to_save": ["lm_head"]}),
        ("text-generation", "llama", {"trainable_token_indices": [5, 9]}),
        ("text-generation", "gpt2", {}),
        ("seq2seq", "t5", {}),
        ("seq2seq", "t5", {"target_modules": ["q", "lm_head"]}),
        ("seq2seq", "bart", {}),
        ("text-classification", "bert", {}),
        ("embedding", "bert", {}),
    ],
)
def test_a_merged_adapter_gives_what_peft_gives(tmp_path, runtime, family, lora):
    adapted = train(save_base(tmp_path / "base", family), tmp_path / "lora", runtime, **lora)

    assert_merged(load(tmp_path, "base", runtime, adapter="lora").model, adapted)


@pytest.mark.parametrize("base", ["{}/base", "../base"])
def test_a_source_that_is_an_adapter_brings_its_base(tmp_path, adapted, base):
    edit_config(tmp_path / "lora", base_model_name_or_path=base.format(tmp_path))

    assert_merged(load(tmp_path, "lora").model, adapted)


def test_an_adapters_base_may_be_on_the_hub(tmp_path, adapted):
    edit_config(tmp_path / "lora", base_model_name_or_path="google/flan-t5-small", revision="main")

    setup, _ = fetch_setup(Manifest(runtime="seq2seq", source="lora"), tmp_path, "cpu")

    assert (setup.source / "model.safetensors").is_file()
    assert setup.adapter == tmp_path / "lora"


def test_an_adapter_beside_full_weights_is_merged_into_those(tmp_path, adapted):
    edit_config(tmp_path / "lora", base_model_name_or_path="./gone")
    shutil.copytree(tmp_path / "base", tmp_path / "lora", dirs_exist_ok=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "lora")

    model = load(tmp_path, "lora").model

    assert_merged(model, adapted)
    torch.testing.assert_close(model(TOKENS)[0], stock(TOKENS)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens"]])
def test_an_adapters_tokenizer_wins_with_its_new_tokens(tmp_path, targets):
    base = save_base(tmp_path / "base")
    adapted = train(base, tmp_path / "lora", new_tokens=["<tool>"], target_modules=targets)

    checkpoint = load(tmp_path, "lora")

    assert checkpoint.tokenizer.encode("<tool>")[0] == checkpoint.vocabulary_size - 1
    assert_merged(checkpoint.model, adapted)


def test_a_classifier_has_its_adapters_labels(tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    base = save_base(tmp_path / "base", "bert")
    adapted = train(base, tmp_path / "lora", "text-classification", labels=labels)
    assert_merged(load(tmp_path, "lora", "text-classification").model, adapted)

    adapted.config.save_pretrained(tmp_path / "lora")

    assert load(tmp_path, "lora", "text-classification").model.config.id2label == labels


def test_the_fingerprint_follows_the_adapter_and_its_base(tmp_path, adapted):
    manifest, seen = Manifest(runtime="text-generation", source="lora"), set()

    for folder in (tmp_path, tmp_path / "lora", tmp_path / "base"):
        (folder / "retrained").touch()
        seen.add(fetch_setup(manifest, tmp_path, "cpu")[1])

    assert len(seen) == 3


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"hidden_size": 16}, "size mismatch"),
        ({"num_hidden_layers": 3}, "missing adapter keys"),
        ({"num_hidden_layers": 1}, "unexpected adapter keys"),
        ({"family": "gpt2"}, "not found in the base model"),
    ],
)
def test_an_adapter_for_another_base_is_refused(tmp_path, adapted, other, said):
    save_base(tmp_path / "other", **other)

    with pytest.raises(ConfigError, match=f"doesn't fit its base model.*{said}"):
        load(tmp_path, "other", adapter="lora")


def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, adapted):
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "prompt")
    edit_config(tmp_path / "lora", alora_invocation_tokens=[5])

    with pytest.raises(ConfigError, match="can't be merged: PROMPT_TUNING"):
        load(tmp_path, "prompt")
    with pytest.raises(ConfigError, match=r"can't be merged.*aLoRA"):
        load(tmp_path, "lora")


@pytest.mark.parametrize(
    ("source", "adapter", "said"),
    [
        ("base", "lroa", r"options.adapter: The source \S+lroa does not exist\.$"),
        ("base", "base", "no folder with an adapter_config.json"),
        ("base", ["lora"], "must be a folder or a Hub id"),
        ("base", "google/flan-t5-small", "is not an adapter"),
        ("base", "empty", "needs adapter_config.json, and adapter_model.safetensors"),
        ("base", "cut", "can't be read"),
        ("lora", "cut", "A model takes one"),
        ("empty", None, "base model is missing.*gone does not exist"),
    ],
)
def test_a_mistake_in_naming_an_adapter_is_explained(tmp_path, adapted, source, adapter, said):
    for name in ("empty", "cut"):
        shutil.copytree(tmp_path / "lora", tmp_path / name)
    (tmp_path / "empty" / "adapter_model.safetensors").unlink()
    (tmp_path / "cut" / "adapter_model.safetensors").write_bytes(b"half")
    edit_config(tmp_path / "empty", base_model_name_or_path="./gone")

    with pytest.raises(ConfigError, match=said):
        load(tmp_path, source, adapter=adapter)


def test_without_peft_an_adapter_gets_the_install_line(tmp_path, adapted, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)

    assert load(tmp_path, "base")
    with pytest.raises(ConfigError, match=r"needs peft.*pip install '\.\[transformers\]'"):
        load(tmp_path, "lora")


def test_int16_loads_as_float32_on_a_cpu(tmp_path):
    manifest = Manifest(runtime="embedding", source=".", dtype="int16")
    setup, _ = fetch_setup(manifest, save_base(tmp_path, "bert"), "cpu")

    assert setup.dtype == "int16"
    assert load_checkpoint(setup, transformers.AutoModel).model.dtype == torch.float32
