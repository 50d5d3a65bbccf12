"""A folder that its library would load with something made up, passed over or run is refused."""

import importlib
import json
import shutil
from functools import partial

import peft
import pytest
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Router
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint, load_tokenizer
from tests.runtimes import generation
from tests.runtimes.sentence_folders import WIDTH, save_embedder, transformer, update_json
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_encoder, save_generator

save_scorer = partial(save_encoder, model_class=AutoModelForSequenceClassification, num_labels=1)
SAVE = {
    "seq2seq": partial(save_generator, model_type="t5"),
    "text_generation": partial(save_generator, model_type="gpt2"),
    "text_classification": save_scorer,
    "rerank": save_scorer,
    "embedding": save_embedder,
}


def load(runtime, folder):
    return importlib.import_module(f"celeriac_workers.runtimes.{runtime}").load(Setup(folder))


def rewrite_weights(folder, rename):
    """`rename` gives None for a weight that is to go."""
    weights = load_file(file := folder / "model.safetensors")
    renamed = {rename(name): it.clone() for name, it in weights.items() if rename(name)}
    save_file(renamed, file, {"format": "pt"})


@pytest.mark.parametrize("runtime", SAVE)
def test_weights_saved_from_a_compiled_model_are_named(tmp_path, runtime):
    rewrite_weights(folder := SAVE[runtime](tmp_path), lambda name: f"_orig_mod.x.{name}")

    with pytest.raises(ConfigError, match=r"lacks weights that \w+ needs: \w+\."):
        load(runtime, folder)


@pytest.mark.parametrize("runtime", ["text_classification", "rerank"])
def test_a_bare_encoder_has_no_head(tmp_path, runtime):
    with pytest.raises(ConfigError, match=r"needs: classifier\.bias, classifier\.weight"):
        load(runtime, save_encoder(tmp_path, AutoModel))


@pytest.mark.parametrize("runtime", ["text_classification", "embedding"])
def test_weights_of_another_shape_are_named(tmp_path, runtime):
    update_json((folder := SAVE[runtime](tmp_path)) / "config.json", vocab_size=70)

    with pytest.raises(ConfigError, match="word_embeddings"):
        load(runtime, folder)


def test_an_adapter_without_a_head_leaves_none_random(tmp_path):
    base = save_encoder(tmp_path / "base", AutoModel)
    headless = AutoModelForSequenceClassification.from_pretrained(base)
    peft.get_peft_model(headless, peft.LoraConfig()).save_pretrained(tmp_path / "lora")

    with pytest.raises(ConfigError, match=r"classifier\.weight"):
        load_checkpoint(Setup(base, adapter=tmp_path / "lora"), AutoModelForSequenceClassification)


def test_pegasus_may_lack_its_positions(tmp_path):
    jobs = [("w5 w6 w7", generation.exactly(6))]
    whole = generation.run(load("seq2seq", save_generator(tmp_path, "pegasus")), jobs)

    rewrite_weights(tmp_path, lambda name: None if "embed_positions" in name else name)

    assert generation.run(load("seq2seq", tmp_path), jobs) == whole


def test_an_embedder_may_lack_its_pooler(tmp_path):
    whole = load("embedding", folder := save_embedder(tmp_path)).predict(["w5 w6"], {})

    rewrite_weights(folder, lambda name: None if "pooler" in name else name)

    assert load("embedding", folder).predict(["w5 w6"], {}) == whole


@pytest.mark.parametrize("runtime", SAVE)
def test_a_model_saved_without_its_tokenizer_is_refused(tmp_path, runtime):
    for file in (folder := SAVE[runtime](tmp_path)).glob("tokenizer*"):
        file.unlink()

    with pytest.raises(ConfigError, match="tokenizer"):
        load(runtime, folder)


@pytest.mark.parametrize(
    "model_type", ["albert", "bart", "deberta-v2", "gemma", "llama", "mbart", "pegasus", "whisper"]
)
def test_no_familys_made_up_tokenizer_passes(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)

    with pytest.raises(ConfigError, match="tokenizer"):
        load_tokenizer(tmp_path)


def test_a_vocabulary_without_its_merges_is_refused(tmp_path):
    for name in ("config.json", "vocab.json"):
        shutil.copy(pretrained("distilbert/distilgpt2") / name, tmp_path)

    with pytest.raises(ConfigError, match="tokenizer"):
        load_tokenizer(tmp_path)


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)

    assert load_tokenizer(tmp_path).encode("a") == [100, 1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("generation_config.json", '{"top_k": 5,}'),
        ("generation_config.json", '\N{BYTE ORDER MARK}{"top_k": 5}'),
        ("adapter_model.bin", ""),
    ],
)
def test_a_side_file_that_transformers_would_pass_over_is_named(tmp_path, name, content):
    (save_generator(tmp_path, "gpt2") / name).write_text(content)

    with pytest.raises(ConfigError, match=name):
        load("text_generation", tmp_path)


def test_an_adapters_template_and_generation_settings_are_used(tmp_path):
    base, lora = save_generator(tmp_path / "base", "llama"), tmp_path / "lora"
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(lora)
    (lora / "chat_template.jinja").write_text("w4")
    transformers.GenerationConfig(eos_token_id=9).save_pretrained(lora)

    checkpoint = load_checkpoint(Setup(base, adapter=lora), transformers.AutoModelForCausalLM)

    assert checkpoint.tokenizer.chat_template == "w4"
    assert checkpoint.model.generation_config.eos_token_id == 9


def test_a_generator_refuses_or_flags_a_member_that_it_does_not_read(tmp_path):
    engine = load("text_generation", save_generator(tmp_path, "gpt2"))
    members = [{"text_pair": "w6"}, {}, {"messages": []}, {"token_ids": [5]}, {"tools": ["saw"]}]
    jobs = [({"text": "w5"} | it, generation.exactly(2)) for it in members]

    refused, plain, *flagged = generation.run(engine, jobs)

    assert isinstance(refused.error, InvalidInput) and "text_pair" in str(refused.error)
    for answer in flagged:
        assert (answer.output, list(answer.warnings)) == (plain.output, ["input_members_ignored"])


def retype_pooling(name):
    def change(folder):
        modules = json.loads((folder / "modules.json").read_text())
        modules[1]["type"] = name
        (folder / "modules.json").write_text(json.dumps(modules))

    return change


def setting(file, **members):
    return lambda folder: update_json(folder / file, **members)


DAMAGE = {
    "own.Pooling": retype_pooling("own.Pooling"),
    "base.model.pickle": retype_pooling("sentence_transformers.base.model.pickle"),
    "own.Dense": setting("3_Router/router_config.json", types={"query_0_Dense": "own.Dense"}),
    "own.Swish": setting("2_Dense/config.json", activation_function="own.Swish"),
    "weights_only": setting("sentence_bert_config.json", model_args={"weights_only": False}),
    "tokenizer_name_or_path": setting("sentence_bert_config.json", tokenizer_name_or_path="/"),
    "rerank runtime": setting("config_sentence_transformers.json", model_type="CrossEncoder"),
    "SparseEncoder": setting("config_sentence_transformers.json", model_type="SparseEncoder"),
    "median": setting("1_Pooling/config.json", pooling_mode="median"),
    "lacks the modules.json": lambda folder: (folder / "modules.json").unlink(),
    "modules.json can't be read": lambda folder: (folder / "modules.json").write_text("[{}]"),
    "model.safetensors": lambda folder: (folder / "2_Dense/model.safetensors").unlink(),
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    heads = Router.for_query_document([Dense(8, 8)], [Dense(8, 8)])
    return save_embedder(folder, [transformer(folder), Pooling(WIDTH), Dense(WIDTH, 8), heads])


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_sentence_folder_is_refused_with_its_cause_and_runs_no_code(tmp_path, embedder, cause):
    folder = shutil.copytree(embedder, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    DAMAGE[cause](folder)

    with pytest.raises(ConfigError, match=cause):
        load("embedding", folder)
    assert not (tmp_path / "ran").exists()
