"""The embedding runtime against sentence-transformers, on folders that the library saved."""

import json
import logging

import peft
import pytest
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Router
from tokenizers import Tokenizer
from transformers import (
    AutoModel,
    AutoTokenizer,
    CLIPConfig,
    CLIPImageProcessorPil,
    CLIPModel,
    CLIPProcessor,
)

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes import embedding
from celeriac_workers.runtimes.base import Setup
from tests.runtimes.sentence_folders import WIDTH, assert_close, save_embedder, transformer
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import SHAPE, TOKENS, save_encoder, save_generator, sentence

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [*(sentence(length) for length in (9, 2, 70, 5)), " W5 w6 ", sentence(300)]
PROMPTS = {"prompts": {"ask": "w9 w8 ", "query": "w7 "}, "default_prompt_name": "ask"}
TEMPLATE = "{% for it in messages %}w4 {{ it.content }} w5 {% endfor %}"


@pytest.fixture(scope="module")
def minilm():
    return embedding.load(Setup(pretrained(MINILM)))


def vectors(embedder, texts, **params):
    return [it.output for it in embedder.predict(texts, params)]


def alone(encode, texts, **arguments):
    return torch.stack([encode(text, convert_to_tensor=True, **arguments) for text in texts])


def pooled(*after, model_type="bert", mode="mean", include_prompt=True, **settings):
    return lambda folder: [
        transformer(folder, model_type, **settings),
        Pooling(WIDTH, mode, include_prompt=include_prompt),
        *after,
    ]


def static(folder):
    transformer(folder)
    words = Tokenizer.from_file(str(folder / "base-bert" / "tokenizer.json"))
    return [modules.StaticEmbedding(words, embedding_dim=WIDTH)]


def layer_weights(folder):
    every_layer = transformer(folder, config_kwargs={"output_hidden_states": True})
    return [every_layer, modules.WeightedLayerPooling(WIDTH, 2, layer_start=1), Pooling(WIDTH)]


def chat_template(folder):
    AutoTokenizer.from_pretrained(
        base := save_generator(folder / "chat", "qwen3"), chat_template=TEMPLATE
    ).save_pretrained(base)
    return [modules.Transformer(str(base)), Pooling(WIDTH, "lasttoken")]


def two_towers(folder):
    return [Router.for_query_document(static(folder), pooled()(folder))]


def two_heads(folder):
    return pooled(Router.for_query_document([Dense(WIDTH, 8)], [Dense(WIDTH, 8)]))(folder)


MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
FUSED = {
    "every pooling": pooled(mode=MODES),
    "dense": pooled(Dense(WIDTH, 16), modules.LayerNorm(16), modules.Dropout(0.5), Normalize()),
    "lower case": pooled(do_lower_case=True, max_seq_length=20),
    "roberta": pooled(model_type="roberta", max_seq_length=100),
}
LIBRARYS_OWN = {
    "prompt not pooled": pooled(include_prompt=False),
    "processing arguments": pooled(processing_kwargs={"text": {"max_length": 7}}),
    "query length": pooled(query_length=4),
    "layer weights": layer_weights,
    "mpnet": pooled(model_type="mpnet", max_seq_length=100),
    "t5": pooled(Dense(WIDTH, 16), model_type="t5"),
    "decoder": pooled(model_type="qwen3", mode="lasttoken"),
    "left padding": pooled(model_type="gpt2", processor_kwargs={"padding_side": "left"}),
    "chat template": chat_template,
    "static": static,
    "two towers": two_towers,
    "two heads": two_heads,
}


@pytest.mark.parametrize("name", FUSED | LIBRARYS_OWN)
def test_a_batch_gets_what_the_library_gives_each_text_alone(tmp_path, caplog, name):
    folder = save_embedder(tmp_path, (FUSED | LIBRARYS_OWN)[name](tmp_path), **PROMPTS)
    library = SentenceTransformer(str(folder), device="cpu")

    with caplog.at_level(logging.INFO, "celeriac_workers"):
        embedder = embedding.load(Setup(folder))

    assert ("The model runs on" in caplog.text) == (name in FUSED)
    assert "fused layers are off" not in caplog.text
    assert_close(vectors(embedder, TEXTS), alone(library.encode, TEXTS))
    assert_close(vectors(embedder, TEXTS, prompt_name="query"), alone(library.encode_query, TEXTS))
    assert_close(vectors(embedder, TEXTS, prefix=""), alone(library.encode, TEXTS, prompt=""))


def test_real_weights_give_the_librarys_vectors(minilm):
    texts = ["The harbour reopened after a week of storms.", "", " Héllo\n", "storm " * 300]
    library = SentenceTransformer(str(pretrained(MINILM)), device="cpu")

    assert_close(vectors(minilm, texts), alone(library.encode, texts))


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_a_text_past_the_checkpoints_length_is_flagged_or_refused(tmp_path, model_type):
    folder = save_embedder(tmp_path, pooled(model_type=model_type, max_seq_length=20)(tmp_path))
    strict = embedding.load(Setup(folder, options={"truncate": False, "max_input_tokens": 10}))

    fits, cut = embedding.load(Setup(folder)).predict([sentence(19), sentence(20)], {})

    assert (fits.warnings, cut.warnings) == ([], ["input_truncated"])
    assert fits.usage == cut.usage == (20, 0)
    assert strict.predict([sentence(9)], {})[0].usage == (10, 0)
    with pytest.raises(InvalidInput, match="up to 10 tokens"):
        strict.predict([sentence(10)], {})


def test_a_jobs_prompt_goes_over_the_option_and_that_over_the_checkpoints(tmp_path):
    folder = save_embedder(tmp_path, **PROMPTS, truncate_dim=12)
    encode = SentenceTransformer(str(folder), device="cpu").encode
    embedder = embedding.load(Setup(folder, options={"prefix": "w20 "}))

    assert_close(vectors(embedder, TEXTS), alone(encode, TEXTS, prompt="w20 "))
    assert_close(vectors(embedder, TEXTS, prefix="w30 "), alone(encode, TEXTS, prompt="w30 "))
    assert_close(vectors(embedder, TEXTS, prompt_name="ask"), alone(encode, TEXTS))


@pytest.mark.parametrize("has_own_modules", [False, True])
def test_an_adapter_gives_the_librarys_vectors(tmp_path, has_own_modules):
    base = save_embedder(tmp_path)
    library = SentenceTransformer(str(base), device="cpu")
    library.add_adapter(peft.LoraConfig(target_modules=["query"], init_lora_weights=False))
    if has_own_modules:
        library[1] = Pooling(WIDTH, "cls")
        library.save(str(tmp_path / "adapter"), create_model_card=False)
    else:
        library.transformers_model.save_pretrained(tmp_path / "adapter")

    embedder = embedding.load(Setup(base, adapter=tmp_path / "adapter"))

    assert_close(vectors(embedder, TEXTS), alone(library.encode, TEXTS))


@pytest.mark.parametrize("model_type", ["bert", "t5", "bart", "gpt2"])
@torch.no_grad()
def test_a_plain_checkpoint_gets_the_mean_of_its_encoders_vectors(tmp_path, model_type):
    if model_type == "bert":
        save_encoder(tmp_path, AutoModel)
    else:
        save_generator(tmp_path, model_type)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings |= {"chat_template": TEMPLATE, "pad_token": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model, tokenizer = AutoModel.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    means = [encoder(tokenizer.encode(it, return_tensors="pt"))[0][0].mean(0) for it in TEXTS[:4]]

    assert_close(vectors(embedding.load(Setup(tmp_path)), TEXTS[:4]), torch.stack(means))


def test_a_model_of_images_too_reads_text_and_opens_no_file_that_a_text_names(tmp_path):
    config = CLIPConfig(text_config=TOKENS | SHAPE, vision_config=SHAPE | {"image_size": 32})
    tokenizer = AutoTokenizer.from_pretrained(save_encoder(tmp_path / "words", AutoModel, "mpnet"))
    CLIPModel(config).save_pretrained(base := tmp_path / "clip")
    CLIPProcessor(CLIPImageProcessorPil(size=32, crop_size=32), tokenizer).save_pretrained(base)
    folder = save_embedder(tmp_path, [modules.Transformer(str(base))])
    Image.new("RGB", (32, 32)).save(photo := tmp_path / "photo.png")
    library = SentenceTransformer(str(folder), device="cpu")

    embedder = embedding.load(Setup(folder))

    assert_close(vectors(embedder, TEXTS[:4]), alone(library.encode, TEXTS[:4]))
    for input, params in ((str(photo), {}), ("w4", {"prefix": str(photo)})):
        with pytest.raises(InvalidInput, match="path or a URL"):
            embedder.predict([input], params)


def test_a_list_is_one_input_that_gives_a_list_and_counts_its_tokens(minilm):
    one, three = minilm.predict(["storm", ["ferry", {"text": "storm"}, "storm " * 300]], {})

    assert_close(three.output[1], one.output)
    assert (one.usage, three.usage) == ((3, 0), (3 + 3 + 256, 0))
    assert (one.warnings, three.warnings) == ([], ["input_truncated"])


def test_dimensions_keep_the_first_numbers_at_unit_length(minilm):
    start = torch.tensor(vectors(minilm, ["Hello"])[0][:64])

    assert_close(vectors(minilm, ["Hello"], dimensions=64)[0], start / start.norm())


@pytest.mark.parametrize(
    ("input", "params", "cause"),
    [
        ([], {}, "1 to 2048"),
        (["a"] * 2049, {}, "1 to 2048"),
        (["a", ["b"]], {}, "index 1"),
        ({"text": "a", "text_pair": "b"}, {}, "text_pair"),
        ("a", {"dimensions": 385}, "from 1 to 384"),
        ("a", {"normalize": False}, "normalize"),
        ("a", {"prompt_name": "passage"}, "one of document, query"),
        ("a", {"prompt_name": "query", "prefix": "q: "}, "beside 'prompt_name'"),
        ("a", {"prefix": "\ud800"}, "Unicode"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(minilm, input, params, cause):
    with pytest.raises(InvalidInput, match=cause):
        minilm.predict([input], params)
