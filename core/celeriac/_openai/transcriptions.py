"""`/v1/audio/transcriptions`."""

import html
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from celeriac._cluster import ModelSpec
from celeriac._jobs import Ended
from celeriac._openai.calls import Call, Json, read_field
from celeriac._openai.errors import BadField, unsupported
from celeriac.errors import CeleriacError

_HARMLESS = {"stream": ("false", "False"), "timestamp_granularities": ("segment",)}
"""Fields that we can't honor, with the values at which they ask for nothing."""
_PASSED_ON = ("model", "language", "prompt", "response_format")


class Segment(msgspec.Struct):
    start_s: float
    end_s: float
    text: str


class _Transcript(msgspec.Struct):
    text: str
    language: str
    duration_s: float
    segments: list[Segment]


class TranscriptionCall(Call, kw_only=True):
    runtimes = ("speech-to-text",)
    input_field = "file"

    file: Any
    """The job's input."""
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"

    def jobs(self, spec: ModelSpec) -> list[tuple[msgspec.Raw, Json]]:
        params = {"language": self.language, "prompt": self.prompt}
        return [(self.file, {name: value for name, value in params.items() if value})]

    def error_of(self, code: str, message: str) -> CeleriacError:
        error = super().error_of(code, message)
        if isinstance(error, BadField) and error.param is None:
            error.param = "file"
        return error

    def answer(self, jobs: Sequence[Ended]) -> Json:
        transcript = self.output_of(jobs[0], _Transcript)
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration_s)}
        answer: Json = {"text": transcript.text.strip(), "usage": usage}
        if self.response_format == "verbose_json":
            answer["language"], answer["duration"] = transcript.language, transcript.duration_s
            answer["segments"] = [
                {"id": number, "start": it.start_s, "end": it.end_s, "text": it.text}
                for number, it in enumerate(transcript.segments)
            ]
        return answer

    def plain_answer(self, job: Ended) -> str:
        """For the formats that are not JSON."""
        transcript = self.output_of(job, _Transcript)
        if self.response_format == "text":
            return transcript.text.strip() + "\n"
        return subtitles(transcript.segments, is_vtt=self.response_format == "vtt")


def read_form(fields: Sequence[tuple[str, str]], file: msgspec.Raw) -> TranscriptionCall:
    """Any field that would be ignored is refused."""
    given: Json = {"file": file}
    for spelling, value in fields:
        # The client writes a list as `name[]` and an object as `name[key]`.
        name = spelling.partition("[")[0][:80]
        if name in _PASSED_ON:
            given[name] = value
        elif name == "temperature":
            if not re.fullmatch(r"0(\.0*)?", value):
                raise unsupported(name, value, "Decoding is greedy, so it may only be 0.")
        elif value not in _HARMLESS.get(name, ()):
            raise unsupported(name, value if name in _HARMLESS else "")
    return read_field(given, TranscriptionCall)


def subtitles(segments: Sequence[Segment], is_vtt: bool) -> str:
    cues = ["WEBVTT\n\n"] if is_vtt else []
    for segment in segments:
        # A blank line would end the cue, and an arrow would start another.
        if text := " ".join(segment.text.split()):
            times = " --> ".join(_clock(it, is_vtt) for it in (segment.start_s, segment.end_s))
            if is_vtt:
                cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
            else:
                cues.append(f"{len(cues) + 1}\n{times}\n{text.replace('-->', '→')}\n\n")
    return "".join(cues)


def _clock(seconds: float, is_vtt: bool) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    mark = "." if is_vtt else ","
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
