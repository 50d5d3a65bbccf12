"""One recording's way through the model, window by window."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Answer, Piece, Progress, Request, Usage
from celeriac_workers.runtimes.speech.rules import TokenRules
from celeriac_workers.runtimes.speech.segments import FRAME_S, FRAMES_PER_POSITION, split
from celeriac_workers.runtimes.speech.settings import UNDETECTED, Settings
from celeriac_workers.runtimes.speech.spectrogram import Spectrogram
from celeriac_workers.runtimes.speech.window import Window, Written


@dataclass(frozen=True)
class Processor:
    """All that a transcription needs of a checkpoint but its weights."""

    # transformers' classes have no static types.
    extractor: Any
    tokenizer: Any
    settings: Settings
    rules: TokenRules
    max_duration_s: float


class Transcription:
    """Raises `InvalidInput` for a request that can't run.

    A job can be continued from its pieces' tokens. Those are the language, if it was detected, and
    then each window's tokens and an end token.
    """

    def __init__(self, request: Request, processor: Processor) -> None:
        if not isinstance(request.input, Path | bytes):
            raise InvalidInput(
                'The input must be a recording: an uploaded file as {"$file": ID}, or '
                '{"$bytes": BASE64}. From Python, pass a pathlib.Path or bytes.'
            )
        self._request, self._processor = request, processor
        self._start = processor.settings.start(request.params)
        self._spectrogram = Spectrogram(
            request.input, processor.extractor, processor.max_duration_s
        )
        self._frame = self._windows = self._written = 0
        self._segments: list[dict[str, Any]] = []
        self._batch_size = 1
        self._unsent_text = ""
        self._unsent_tokens: list[int] = []
        self._reported: Progress | None = None

    @property
    def is_done(self) -> bool:
        return 0 < self._spectrogram.frames <= self._frame

    def next_window(self) -> Request | None:
        """Reads a bounded part of the recording. None if it needs more, or is done."""
        if not self._spectrogram.frames:
            self._spectrogram.scan()
            if not self._spectrogram.frames:
                return None
            self._resume(list(self._request.tokens))
        if self.is_done or (features := self._spectrogram.window(self._frame)) is None:
            return None
        decoding = self._processor.settings.decoding(self._start, self._windows + 1)
        window = Window(
            features.unflatten(0, (-1, FRAMES_PER_POSITION)),
            replace(self._start, decoding=decoding),
        )
        is_urgent = self._request.is_urgent and not self._windows
        return Request(self._request.id, window, {}, is_urgent=is_urgent)

    def add(self, written: Written, batch_size: int) -> None:
        self._batch_size = max(self._batch_size, batch_size)
        if written.detected_language is not None:
            self._start = self._start.in_language(written.detected_language)
            self._unsent_tokens.append(written.detected_language)
        self._unsent_text += self._add_segments(written.tokens)
        self._unsent_tokens += [*written.tokens, self._processor.rules.end_token]

    def piece(self) -> Piece | None:
        piece = Piece(self._request.id, self._unsent_text, self._unsent_tokens)
        self._unsent_text, self._unsent_tokens = "", []
        return piece if piece.tokens else None

    def progress(self) -> Progress | None:
        """None if it has not changed."""
        frames, duration_s = self._spectrogram.frames, self._spectrogram.duration_s
        now = Progress(self._request.id, None, "reading the recording")
        if frames:
            done_s = duration_s if self.is_done else min(self._frame * FRAME_S, duration_s)
            now = Progress(now.id, done_s / duration_s, f"{done_s:.0f} of {duration_s:.0f} s")
        before, self._reported = self._reported, now
        return None if now == before else now

    def answer(self) -> Answer:
        duration_s = self._spectrogram.duration_s
        output = {
            "text": "".join(segment["text"] for segment in self._segments),
            "language": self._processor.settings.language_of(self._start),
            "duration_s": round(duration_s, 3),
            "segments": self._segments,
        }
        usage = Usage(round(duration_s / FRAME_S / FRAMES_PER_POSITION), self._written)
        return Answer(self._request.id, output, self._batch_size, usage=usage)

    def close(self) -> None:
        self._spectrogram.close()

    def _resume(self, tokens: list[int]) -> None:
        if tokens and UNDETECTED in self._start.context:
            self._start = self._start.in_language(tokens.pop(0))
        start = 0
        for end, token in enumerate(tokens):
            if token == self._processor.rules.end_token:
                self._add_segments(tokens[start:end])
                start = end + 1

    def _add_segments(self, tokens: list[int]) -> str:
        processor = self._processor
        frames = min(processor.extractor.nb_max_frames, self._spectrogram.frames - self._frame)
        segments, advance = split(tokens, frames, processor.rules.first_timestamp)
        added = [
            {
                "start_s": round((self._frame + segment.start) * FRAME_S, 2),
                "end_s": round((self._frame + segment.end) * FRAME_S, 2),
                "text": processor.tokenizer.decode(segment.tokens, skip_special_tokens=True),
            }
            for segment in segments
        ]
        self._segments += added
        self._frame += advance
        self._windows += 1
        self._written += len(tokens)
        return "".join(segment["text"] for segment in added)
