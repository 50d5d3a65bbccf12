"""One served Whisper, through the job routes, OpenAI's client and `celeriac bulk`."""

import json

import openai
import pytest

from celeriac import Client
from celeriac._openai.transcriptions import Segment, subtitles
from tests.harness import eventually
from tests.openai_api.clients import connect
from tests.speech.recordings import encoded, tones, write
from tests.speech.whispers import save_whisper

RECORDING = ("call.flac", encoded(tones(5), "flac"))


@pytest.fixture(scope="module")
def api(shared_stack):
    source = save_whisper(shared_stack.folder / "checkpoint")
    shared_stack.add_model("whisper", runtime="speech-to-text", source=str(source))
    api = shared_stack.serve(OMP_NUM_THREADS="1").api
    api.await_ready("whisper")
    return api


@pytest.fixture(scope="module")
def transcribe(api):
    # Not strict: a segment lacks the members that only OpenAI's own decoding has.
    with connect("sync", api, _strict_response_validation=False) as client:
        yield lambda **fields: client.audio.transcriptions.create(
            **{"model": "whisper", "file": RECORDING} | fields
        )


def output_of(api, content, **params):
    with Client(api.url) as client:
        return client.predict("whisper", content, params)


def test_openais_client_gets_the_jobs_transcript_in_each_format(api, transcribe):
    output = output_of(api, RECORDING[1], language="de", prompt="Kohl")
    fields = {"language": "de", "prompt": "Kohl", "temperature": 0.0}
    segments = [Segment(**it) for it in output["segments"]]

    plain = transcribe(**fields, stream=False)
    verbose = transcribe(
        **fields, response_format="verbose_json", timestamp_granularities=["segment"]
    )

    assert plain.text == verbose.text == output["text"].strip() != transcribe().text
    assert (verbose.language, verbose.duration, plain.usage.seconds) == ("de", 5, 5)
    assert [Segment(it.start, it.end, it.text) for it in verbose.segments] == segments
    assert transcribe(**fields, response_format="text") == plain.text + "\n"
    assert transcribe(**fields, response_format="srt") == subtitles(segments, is_vtt=False)
    assert transcribe(**fields, response_format="vtt") == subtitles(segments, is_vtt=True)


def test_subtitles_keep_a_segments_text_inside_its_cue():
    segments = [
        Segment(0, 1.5, " a\n\n<b> --> c"),
        Segment(2, 3, " "),
        Segment(59.999, 3661.02, "d"),
    ]

    assert subtitles(segments, is_vtt=False) == (
        "1\n00:00:00,000 --> 00:00:01,500\na <b> → c\n\n2\n00:00:59,999 --> 01:01:01,020\nd\n\n"
    )
    assert subtitles(segments, is_vtt=True) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; --&gt; c\n\n"
        "00:00:59.999 --> 01:01:01.020\nd\n\n"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.2},
        {"stream": True},
        {"timestamp_granularities": ["word", "segment"]},
        {"response_format": "diarized_json"},
        {"chunking_strategy": {"type": "server_vad"}},
        {"include": ["logprobs"]},
        {"keywords": ["Celeriac"]},
        {"language": "klingon"},
        {"prompt": "long " * 50},
        {"file": ("notes.mp3", b"Dear all,")},
    ],
    ids=lambda it: next(iter(it)),
)
def test_a_field_that_cannot_be_honoured_is_a_400_that_names_it(transcribe, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        transcribe(**fields)

    assert [raised.value.param] == list(fields)


def test_a_failed_transcription_keeps_its_file_and_a_refused_one_does_not(api, transcribe):
    with pytest.raises(openai.BadRequestError):
        transcribe(file=("failed.flac", RECORDING[1]), language="klingon")
    with pytest.raises(openai.BadRequestError):
        transcribe(file=("refused.flac", RECORDING[1]), stream=True)

    kept = {file["filename"] for file in api.get("/v1/files").json()["data"]}
    assert kept & {"failed.flac", "refused.flac"} == {"failed.flac"}


def test_a_long_job_shows_progress_shares_the_model_and_can_be_canceled(api, tmp_path):
    write(str(file := tmp_path / "long.wav"), [tones(60)] * 10)
    with Client(api.url) as client:
        job_id = client.submit("whisper", file).id
    eventually(lambda: (api.job(job_id)["progress"] or {}).get("fraction"))

    short = api.post("/v1/models/whisper/predict", files={"input": RECORDING}).json()
    progress = api.job(job_id)["progress"]
    api.post(f"/v1/jobs/{job_id}/cancel")

    assert short["batch_size"] == 2 and short["output"] == output_of(api, RECORDING[1])
    assert 0 < progress["fraction"] < 1 and progress["message"].endswith(" of 600 s")
    assert api.ended(job_id)["status"] == "canceled"
    eventually(lambda: api.model("whisper")["running"] == 0)


def test_bulk_sends_the_files_that_a_column_names(api, shared_stack):
    folder = shared_stack.folder
    (folder / "my call.flac").write_bytes(RECORDING[1])
    (folder / "notes.mp3").write_text("Dear all,")
    paths = ["my call.flac", "gone.mp3", "notes.mp3", "models", "a\0b", f"{folder}/my call.flac "]
    (folder / "calls.csv").write_text("path,id\n" + "".join(f"{it},1\n" for it in paths))

    done = shared_stack.run(
        "bulk", "whisper", "calls.csv", "--column", "path", "-o", "out.jsonl", "--url", api.url
    )

    first, *failed, last = map(json.loads, (folder / "out.jsonl").read_bytes().splitlines())
    assert done.returncode == 3, done.stderr
    assert first["output"] == last["output"] == output_of(api, RECORDING[1])
    causes = ["No such file", "not a recording", "not a file", "not a valid path"]
    for line, cause in zip(failed, causes, strict=True):
        assert line["error"]["code"] == "invalid_input" and cause in line["error"]["message"]
