"""What a generator reads: raw prompts, conversations, and a translator's languages."""

import json

import pytest
import torch
import transformers

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.generation.decoding import Decoding
from celeriac_workers.runtimes.generation.languages import Languages
from tests.runtimes import tiny_checkpoints
from tests.runtimes.generation import Stock, assert_matches_stock, exactly, load, run
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import POSITIONS, save_generator, sentence

TEMPLATE = (
    "<s> {% for message in messages %}"
    "{% if message.role not in ('user', 'assistant') %}"
    "{{ raise_exception('No such role') }}{% endif %}"
    "{{ 'w4 ' if message.role == 'user' else 'w5 ' }}{{ message.content + ' </s> ' }}"
    "{{ message.get('arguments', {}) | dictsort | join }}"
    "{% endfor %}{% if add_generation_prompt %}w5{% endif %}"
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load(save_generator(tmp_path_factory.mktemp("gpt2"), "gpt2"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_generator(tmp_path_factory.mktemp("chat"), "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def chat(folder):
    return load(folder)


def saying(content, **others):
    return {"messages": [{"role": "user", "content": content}], **others}


def test_a_long_prompt_keeps_its_end_and_leaves_room_for_the_answer(plain):
    end = sentence(POSITIONS - 10 - 1)

    fits, too_long = run(plain, [(it, exactly(10)) for it in (end, "w4 " * 100_000 + end)])

    assert [list(it.warnings) for it in (fits, too_long)] == [[], ["input_truncated"]]
    assert too_long.output == fits.output
    assert (fits.output["tokens"], fits.output["finish_reason"]) == (10, "length")


def test_a_max_length_that_the_prompt_uses_up_is_refused(plain):
    (refused,) = run(plain, [(sentence(9), {"max_length": 10})])

    assert isinstance(refused.error, InvalidInput)
    assert "max_length" in str(refused.error)


def test_an_answer_may_fill_the_context_without_costing_the_prompt(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny_checkpoints.SHAPE, "max_position_embeddings", 1200)
    engine = load(save_generator(tmp_path, "qwen3"))

    (answer,) = run(engine, [(sentence(99), exactly(1199))])

    assert (answer.usage, answer.warnings) == ((100, 1100), ())
    assert answer.output["finish_reason"] == "length"


def test_a_conversation_goes_through_the_template_with_one_start_token(folder, chat):
    turns = [("user", sentence(4)), ("assistant", sentence(3)), ("user", sentence(5))]
    conversation = {"messages": [{"role": role, "content": text} for role, text in turns]}
    jobs = [(conversation, exactly(8)), (saying(sentence(4)), exactly(8, num_beams=2))]

    answers = assert_matches_stock(chat, Stock(folder), jobs)

    assert [(it.usage, it.warnings) for it in answers] == [((20, 8), ()), ((8, 8), ())]


def test_content_may_come_in_text_parts(chat):
    parts = [{"type": "text", "text": "w8 w9"}, {"type": "text", "text": "w10"}]

    whole, in_parts = run(chat, [(saying(it), exactly(6)) for it in ("w8 w9\nw10", parts)])

    assert (in_parts.output, in_parts.usage) == (whole.output, whole.usage)


def test_a_string_sent_to_a_chat_model_is_a_raw_prompt_and_gets_a_warning(folder, chat):
    (answer,) = assert_matches_stock(chat, Stock(folder), [(sentence(5), exactly(4))])

    assert list(answer.warnings) == ["chat_template_not_applied"]


def test_a_conversation_is_never_cut_and_its_answer_gets_the_room_that_is_left(chat):
    (answer,) = run(chat, [(saying(sentence(POSITIONS - 9)), exactly(50))])

    assert (answer.usage, answer.warnings) == ((POSITIONS - 5, 5), ())


@pytest.mark.parametrize(
    ("input", "cause"),
    [
        ({"messages": []}, '"messages" must be a list'),
        ({"messages": "w4"}, '"messages" must be a list'),
        ({"messages": ["w4"]}, "messages[0] has no role"),
        ({"messages": [{"role": "user"}]}, "content of messages[0] must be a string"),
        (saying([{"type": "image_url", "image_url": {"url": "a.png"}}]), "content of messages[0]"),
        ({"messages": [{"role": "critic", "content": "w4"}]}, "refused the messages: No such role"),
        ({"messages": [{"role": "user", "content": None, "tool_calls": [{}]}]}, "refused"),
        ({"messages": [{"role": "user", "content": "", "arguments": "{}"}]}, "refused"),
        (saying("w4", temperature=0), "unknown member beside \"messages\": 'temperature'"),
        (saying("w4 \ud800"), "lone surrogate"),
        (saying(sentence(POSITIONS - 4)), "takes up to 127 tokens"),
        (saying("w4 " * 3_000_000), "takes up to 127 tokens"),
        ({"messages": saying("")["messages"] * 100_000}, "takes up to 127 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_conversation_is_refused_with_its_cause(chat, input, cause):
    (refused,) = run(chat, [(input, {})])

    assert isinstance(refused.error, InvalidInput)
    assert cause in str(refused.error)


def test_a_model_without_a_template_or_with_a_prefix_refuses_a_conversation(plain, folder):
    prefixed = load(folder, options={"prefix": "w9 "})

    assert "no chat template" in str(run(plain, [(saying("w4"), {})])[0].error)
    assert "has a prefix" in str(run(prefixed, [(saying("w4"), {})])[0].error)


def test_a_chat_models_examples_are_conversations(chat):
    answers = run(chat, [(example, exactly(2)) for example in chat.examples])

    assert [answer.warnings for answer in answers] == [(), ()]


def save_translator(folder, tokenizer, model_type):
    shape = tiny_checkpoints.BART_LIKE | {"vocab_size": len(tokenizer), "decoder_start_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **shape)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def translator_tokenizer(name):
    pieces = [*tiny_checkpoints.VOCABULARY[:4], "▁", *"w0123456789"]
    if name == "NllbTokenizer":
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        return transformers.NllbTokenizer(vocab=vocabulary, merges=[])
    return getattr(transformers, name)(vocab=[(piece, -1.0) for piece in pieces])


@pytest.mark.parametrize(
    ("name", "model_type", "source", "target", "setting"),
    [
        ("NllbTokenizer", "m2m_100", "deu_Latn", "fra_Latn", "forced_bos_token_id"),
        ("MBart50Tokenizer", "mbart", "de_DE", "fr_XX", "forced_bos_token_id"),
        ("MBartTokenizer", "mbart", "de_DE", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_languages_do_what_the_translators_manual_does_by_hand(
    tmp_path, name, model_type, source, target, setting
):
    folder = save_translator(tmp_path, translator_tokenizer(name), model_type)
    translator, stock, text = load(folder), Stock(folder), sentence(3)
    by_default = stock.generate(text, exactly(8))
    stock.tokenizer.src_lang = source
    by_hand = exactly(8, **{setting: stock.tokenizer.convert_tokens_to_ids(target)})

    told, untold = (
        translator.predict([text], exactly(8, logprobs=True, **it))[0].output
        for it in ({"src_lang": source, "tgt_lang": target}, {})
    )

    assert [entry["id"] for entry in told["logprobs"]] == stock.call(text, by_hand)[0, 1:].tolist()
    assert [untold["text"]] == by_default[0]
    assert told["logprobs"] != untold["logprobs"]
    with pytest.raises(InvalidInput, match=f"'tgt_lang' must be one of .* such as .*{target}"):
        translator.predict([text], {"tgt_lang": target[:-1]})


def test_m2m_100_and_marian_take_their_own_codes(tmp_path):
    pieces = pretrained("google-t5/t5-small") / "spiece.model"
    words = [*tiny_checkpoints.VOCABULARY[:4], ">>fr<<", ">>es<<"]
    (vocabulary := tmp_path / "vocab.json").write_text(
        json.dumps({w: n for n, w in enumerate(words)})
    )
    m2m = transformers.M2M100Tokenizer(str(vocabulary), str(pieces))
    marian = transformers.MarianTokenizer(str(pieces), str(pieces), str(vocabulary))

    Languages(m2m).set_source("de")
    _, decoding = Languages(m2m).with_target("fr", Decoding(1))
    lead, _ = Languages(marian).with_target("es", Decoding(1))

    assert m2m.encode("")[0] == m2m.get_lang_id("de")
    assert decoding.forced_bos_token_id == m2m.get_lang_id("fr")
    assert marian.encode(lead + "Hello")[0] == words.index(">>es<<")
