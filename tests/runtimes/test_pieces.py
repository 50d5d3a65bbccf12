"""A job's text as it grows, and a job that starts from tokens that it already has."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from celeriac_workers.runtimes.base import Request
from celeriac_workers.runtimes.generation.detokenizer import Detokenizer, TextStream, before_stop
from tests.runtimes.generation import Steps, exactly, load, outputs, rebuilt
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import VOCABULARY, save_generator, sentence

WORDS = ["▁the", "▁cat", "▁sat", "▁on", "▁mat", "s", "▁", "."]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TEXT = "the cats sat 😀😀 on\nthe 東京 mat . I do n't , it ' s a ' . é\n\nUser: the end"


def llama_style(vocabulary):
    """As Llama 2's: a token carries its space, the text's first is dropped, the rest is bytes."""
    pieces = models.Unigram([(it, -1.0) for it in vocabulary], unk_id=3, byte_fallback=True)
    tokenizer = Tokenizer(pieces)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", unk_token="<unk>")


@pytest.fixture(scope="module", params=["llama", "byte-level", "cleaned up"])
def tokenizer(request):
    if request.param == "llama":
        return llama_style([*VOCABULARY[:4], *WORDS, *BYTES])
    if request.param == "byte-level":
        return AutoTokenizer.from_pretrained(pretrained("distilbert/distilgpt2"))
    folder = pretrained("google-t5/t5-small")
    return AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=True)


def test_pieces_add_up_to_the_librarys_text_for_any_tokens_and_any_place_to_resume(tokenizer):
    detokenizer, natural = Detokenizer(tokenizer), tokenizer.encode(TEXT)
    context = detokenizer.as_context(tokenizer.encode("the cat 東", add_special_tokens=False))
    for seed in range(150):
        chance = random.Random(seed)
        starts = [chance.randrange(len(natural)) for _ in range(8)]
        tokens = [token for at in starts for token in natural[at : at + chance.randint(1, 8)]]
        stops = chance.choice([[], ["\nUser"], ["the end", "😀 on", "at ."]])
        stream, pieces = TextStream(detokenizer, context, stops), []
        for count in range(1, len(tokens) + 1):
            stream.extend(tokens[count - 1 : count])
            whole = detokenizer.after(context, tokens[:count])
            if stops and stream.has_stopped():
                assert before_stop(whole, stops) != whole
                break
            assert before_stop(whole, stops) == whole
            pieces.append(stream.take())
            resumed = TextStream(detokenizer, context, stops)
            resumed.extend(tokens[:count])
            assert resumed.take() == "".join(pieces), seed
        assert before_stop(whole, stops).startswith("".join(pieces)), seed


def test_an_answer_that_is_cut_in_mid_character_takes_in_nothing_of_its_prompt():
    tokenizer = llama_style([*VOCABULARY[:4], *WORDS, *BYTES])
    detokenizer = Detokenizer(tokenizer)
    context = detokenizer.as_context(tokenizer.encode("the cat 😀😀\n"))

    text = detokenizer.after(context, tokenizer.convert_tokens_to_ids(["<0xF0>", "<0x9F>"]))

    assert text == 2 * "\N{REPLACEMENT CHARACTER}"


def test_ordinary_text_is_not_held_back_and_no_character_is_split(tokenizer):
    detokenizer = Detokenizer(tokenizer)
    tokens = tokenizer.encode(f"{TEXT} the cats", add_special_tokens=False)
    stream, pieces = TextStream(detokenizer, [], []), []

    for token in tokens:
        stream.extend([token])
        pieces.append(stream.take())

    assert "".join(pieces) == detokenizer.decode(tokens)
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(pieces)
    assert sum(map(bool, pieces)) > 12


@pytest.mark.parametrize("family", ["llama", "bloom"], ids=["engine", "generate"])
def test_a_continuation_keeps_the_space_before_its_first_word(tmp_path, family):
    vocabulary = [*VOCABULARY[:4], *WORDS, *VOCABULARY[4 + len(WORDS) :]]
    llama_style(vocabulary).save_pretrained(save_generator(tmp_path, family))
    on, the, mat = (vocabulary.index(word) for word in ("▁on", "▁the", "▁mat"))
    params = {
        "max_new_tokens": 3,
        "logit_bias": {str(on): 100, str(the): 70, str(mat): 40},
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[on, on], [the, on], [the, the]],
        "logprobs": True,
    }
    runtime = load(tmp_path)

    if family == "llama":
        (output,) = outputs(runtime, [("the cat sat", params)])
    else:
        output = runtime.predict(["the cat sat"], params)[0].output

    assert output["text"] == " on the mat"
    assert [entry["token"] for entry in output["logprobs"]] == [" on", " the", " mat"]


@pytest.fixture(scope="module", params=["llama", "t5"])
def engine(request, tmp_path_factory):
    return load(save_generator(tmp_path_factory.mktemp(request.param), request.param))


def stream(engine, params, tokens=()):
    """The job's pieces and its answer."""
    pieces, results = [], engine.join([Request("job", sentence(7), params, tokens=tokens)])
    while len(engine):
        results += engine.step()
        pieces += engine.pieces()
    return pieces, results[0]


@pytest.mark.parametrize(
    "params",
    [
        exactly(14),
        {"max_new_tokens": 60, "min_new_tokens": 5, "logit_bias": {"2": 6}},
        exactly(14, do_sample=True, temperature=3, seed=5, repetition_penalty=1.2),
        exactly(14, do_sample=True, temperature=3, frequency_penalty=1),
        exactly(60, do_sample=True, temperature=9, seed=1, stop=["7 w", "w99"]),
        exactly(8, logprobs=1),
    ],
    ids=["greedy", "end token", "seeded", "unseeded", "stop", "logprobs"],
)
def test_a_job_goes_on_from_any_of_its_pieces_to_the_same_end(engine, params):
    pieces, answer = stream(engine, params)

    assert len(pieces) == answer.output["tokens"] > 2
    assert "".join(piece.text for piece in pieces) == answer.output["text"]
    for count in range(1, len(pieces) + 1):
        tokens = [token for piece in pieces[:count] for token in piece.tokens]
        rest, resumed = stream(engine, params, tokens)
        assert rest == pieces[count:]
        assert (resumed.output, resumed.usage) == (answer.output, answer.usage)


def test_the_tokens_that_a_job_brings_are_read_in_one_step(engine):
    steps = Steps()

    _, answer = stream(rebuilt(engine, around=steps), exactly(12), tokens=[9] * 10)

    assert len(steps) == 2
    assert answer.output["text"].split()[:10] == ["w9"] * 10


def test_beams_give_one_piece_and_do_not_give_it_again(engine):
    params = exactly(8, num_beams=3)

    (piece,), answer = stream(engine, params)

    assert piece.text == answer.output["text"]
    assert stream(engine, params, piece.tokens) == ([], answer)
