import json
import re
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.replica.metered import Metered, run_to_end
from celeriac_workers.runtimes.base import Failure, Request
from celeriac_workers.runtimes.generation.engine import GenerationEngine
from celeriac_workers.runtimes.networks import whisper
from celeriac_workers.runtimes.speech.spectrogram import Spectrogram
from tests.runtimes.generation import outputs, run
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_seq2seq
from tests.speech.recordings import EXAMPLE, RATE, decoded, encoded, tones
from tests.speech.whispers import Stock, load, save_whisper

LONG = encoded(tones(9.3))
ENGLISH_ONLY = {
    "is_multilingual": False,
    "lang_to_id": None,
    "task_to_id": None,
    "forced_decoder_ids": [[1, 266]],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def engine(folder):
    return load(folder)


@pytest.fixture(scope="module")
def stock(folder):
    return Stock(folder)


def mixed_jobs(*params):
    lengths = [0.3, 2, 7.3, 2.004, 4, 5.55]
    return [
        (encoded(tones(lengths[number % len(lengths)], number)), own)
        for number, own in enumerate(params)
    ]


def test_recordings_that_share_a_batch_get_what_transformers_gives_each_alone(engine, stock):
    jobs = mixed_jobs(
        *[{}] * 6,
        {"language": "French"},
        {"language": "ja", "task": "translate"},
        {"task": "translate"},
        {"prompt": "Celeriac"},
        {"prompt": "Kohl", "language": "de", "num_beams": 3},
        {"num_beams": 2},
    )

    answers = run(engine, jobs)

    assert [it.output for it in answers] == [stock.transcribe(*job) for job in jobs]
    assert min(it.batch_size for it in answers) > 4
    assert len({it.output["language"] for it in answers[:6]}) > 1


def test_whisper_tiny_gives_transformers_output_for_a_short_and_a_long_recording():
    folder, speech = pretrained("openai/whisper-tiny"), decoded(EXAMPLE)
    # Its loudest part comes last, and sets the floor of the first window too.
    long = np.concatenate([0.1 * speech, np.zeros(23 * RATE), speech])
    jobs = [(EXAMPLE, {}), (encoded(long, "flac"), {"language": "en", "prompt": "Trains."})]

    short, long = run(load(folder), jobs)

    assert [short.output, long.output] == [Stock(folder).transcribe(*job) for job in jobs]
    assert "morning train leaves from the old station" in short.output["text"]
    assert long.output["segments"][-1]["end_s"] > 30
    assert short.batch_size == 2


@pytest.mark.parametrize(
    "count", [1, 31_999, 32_000, 32_001, 32_159, 32_160, 32_200, 32_400, 64_000, 64_199, 150_001]
)
def test_windows_are_those_of_the_feature_extractors_whole_spectrogram(stock, count):
    samples = tones(count / RATE, seed=count)
    samples[-1] = 30  # A late peak raises the floor of every window.
    whole = stock.features(samples).input_features[0].T
    spectrogram = Spectrogram(encoded(samples), stock.extractor, max_duration_s=60)
    while not spectrogram.frames:
        spectrogram.scan()

    assert spectrogram.frames == len(whole)
    for start in (it for it in (0, 2, 150, 200, 790) if it < len(whole)):
        while (window := spectrogram.window(start)) is None:
            pass
        expected = whole[start : start + 200]
        torch.testing.assert_close(window[: len(expected)], expected, atol=1e-4, rtol=0)
        assert window.shape[0] == 200 and not window[len(expected) :].any()


@pytest.mark.parametrize(
    "settings",
    [
        ENGLISH_ONLY,
        {"language": "german", "task": "translate"},
        {"forced_decoder_ids": None, "max_initial_timestamp_index": None, "suppress_tokens": None},
        {"forced_decoder_ids": [[1, 259], [2, 262], [3, 266]], "max_length": 7},
        {"num_beams": 3, "length_penalty": 2.0, "max_new_tokens": 12},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "do_sample": True, "top_k": 9},
    ],
    ids=lambda it: ",".join(it),
)
def test_a_generation_config_is_followed_as_transformers_follows_it(tmp_path, settings):
    folder = save_whisper(tmp_path, **settings)
    jobs, stock = mixed_jobs({}, {"prompt": "a"}, {}), Stock(folder)

    assert outputs(load(folder), jobs) == [stock.transcribe(*job) for job in jobs]


def test_an_english_only_model_takes_english_and_refuses_the_rest(tmp_path):
    params = [
        {},
        {"language": "en", "task": "transcribe"},
        {"language": "fr"},
        {"task": "translate"},
    ]

    plain, english, *refused = run(
        load(save_whisper(tmp_path, **ENGLISH_ONLY)), [(LONG, it) for it in params]
    )

    assert english.output == plain.output
    assert all("only transcribes English" in str(it.error) for it in refused)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("generation_config", {"condition_on_prev_tokens": True}, "sets condition_on_prev_tokens"),
        ("generation_config", {"no_speech_threshold": 0}, "sets no_speech_threshold"),
        ("generation_config", {"bad_words_ids": [[5]]}, "sets bad_words_ids"),
        ("generation_config", {"no_timestamps_token_id": None}, "no_timestamps_token_id"),
        ("generation_config", {"language": "klingon"}, "no 'language' 'klingon'"),
        ("processor_config", {"dither": 0.1}, "dither is 0.1"),
        ("processor_config", {"chunk_length": 3}, "nb_max_frames is 300"),
        ("processor_config", None, "no feature extractor"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed_is_refused_by_name(tmp_path, file, changes, cause):
    path = save_whisper(tmp_path) / f"{file}.json"
    saved = json.loads(path.read_text())
    path.unlink()
    if changes:
        section = saved.get("feature_extractor", saved)
        section.pop("nb_max_frames", None)
        section.update(changes)
        path.write_text(json.dumps(saved))

    with pytest.raises(ConfigError, match=cause):
        load(tmp_path)


def test_another_architecture_is_pointed_to_the_transformers_runtime(tmp_path):
    with pytest.raises(ConfigError, match=r"not bart.*runtime: transformers"):
        load(save_seq2seq(tmp_path, "bart"))


def test_a_network_that_differs_from_the_stock_model_is_not_served(folder, monkeypatch):
    convolve = whisper._Convolution.__call__
    monkeypatch.setattr(whisper._Convolution, "__call__", lambda *it: convolve(*it).flip(1))

    with pytest.raises(ConfigError, match="differs from transformers'"):
        load(folder)


def test_int16_keeps_most_transcripts(folder, engine, caplog):
    jobs = [(encoded(tones(1, seed)), {}) for seed in range(8)]
    with caplog.at_level("INFO"):
        quantized = outputs(load(folder, dtype="int16"), jobs)

    assert "in int16" in caplog.text
    assert sum(a == b for a, b in zip(quantized, outputs(engine, jobs), strict=True)) >= 6


def test_bad_jobs_fail_alone_and_name_the_cause(folder, engine):
    damaged = encoded(np.append(tones(9), np.inf))
    bad = {
        "must be a recording": (str(EXAMPLE), {}),
        "not a recording": (b"words", {}),
        "infinite": (damaged, {}),
        r"limit of 10 s \(options.max_duration_s\)": (encoded(tones(11)), {}),
        "no 'language' 'xx'. It has de, en, fr, ja": (LONG, {"language": "xx"}),
        "Unknown param 'temperature'": (LONG, {"temperature": 1}),
        "'prompt' has 41 tokens, and may have 15": (LONG, {"prompt": "a" * 40}),
        "disallowed special token": (LONG, {"prompt": "<|translate|>"}),
    }
    limited = load(folder, options={"max_duration_s": 10})

    good, *failures = run(limited, [(LONG, {}), *bad.values()], joins_per_step=9)

    assert [good.output] == outputs(engine, [(LONG, {})])
    for cause, failure in zip(bad, failures, strict=True):
        assert isinstance(failure.error, InvalidInput) and re.search(cause, str(failure.error))


def test_progress_rises_and_the_pieces_make_the_text(engine):
    engine.join([Request("job", LONG, {})])
    reports, pieces, results = [], [], []
    while engine:
        results += engine.step()
        reports += engine.progress()
        pieces += engine.pieces()

    reading, *fractions = [it.fraction for it in reports]
    assert reading is None and fractions[0] == 0 and fractions[-1] == 1
    assert fractions == sorted(set(fractions)) and len(fractions) - 1 == len(pieces) > 4
    assert "".join(it.text for it in pieces) == results[0].output["text"]


def test_a_job_continues_from_any_of_its_pieces_without_repeating_their_windows(engine):
    def finish(request):
        engine.join([request])
        pieces, results = [], []
        while engine:
            results += engine.step()
            pieces += engine.pieces()
        return pieces, results

    request = Request("job", LONG, {"prompt": "a"})
    pieces, answers = finish(request)

    for count in range(1, len(pieces) + 1):
        tokens = [token for piece in pieces[:count] for token in piece.tokens]
        assert finish(replace(request, tokens=tokens)) == (pieces[count:], answers)


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_a_dropped_job_frees_its_file_and_its_slots(engine, tmp_path, steps):
    (file := tmp_path / "long.wav").write_bytes(LONG)

    def is_open():
        return str(file) in [it.path for it in psutil.Process().open_files()]

    engine.join([Request("dropped", file, {})])
    for _ in range(steps):
        engine.step()
    assert is_open() == bool(steps)

    engine.drop("dropped")

    assert not is_open() and not engine and engine._windows._cache.taken == 0
    assert engine.step() == []


def test_windows_wait_or_start_again_when_the_cache_is_small(folder, engine):
    jobs, cramped = mixed_jobs(*[{}, {"num_beams": 2}, {"prompt": "a"}] * 2), load(folder)
    roomy = cramped._windows
    cache_bytes = 240 * roomy._cache.bytes_per_slot
    cramped._windows = GenerationEngine(
        roomy._network, roomy._forward, roomy._new_job, 8, cache_bytes
    )

    answers = run(cramped, jobs, joins_per_step=6)

    assert [it.output for it in answers] == outputs(engine, jobs)
    assert max(it.batch_size for it in answers) == 2


def test_the_cost_of_a_job_follows_the_length_of_the_recordings(engine):
    def steps_of(recording):
        metered = Metered(engine, max_batch=8)
        for number in range(2):
            assert not isinstance(
                run_to_end(metered, [Request(str(number), recording, {})])[0], Failure
            )
        return metered.cost().steps

    assert steps_of(encoded(tones(20))) > 2 * steps_of(engine.examples[0])
