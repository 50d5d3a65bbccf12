"""From a window's tokens to timed segments, and to where the next window starts. Pure."""

from itertools import pairwise
from typing import NamedTuple

FRAME_S = 0.01
FRAMES_PER_POSITION = 2
"""The encoder has a position, and the vocabulary a timestamp, for every second frame."""


class Segment(NamedTuple):
    """Its times are frames from the start of its window."""

    start: int
    end: int
    tokens: list[int]


def split(tokens: list[int], frames: int, first_timestamp: int) -> tuple[list[Segment], int]:
    """Gives the finished segments, and how many of the window's `frames` they account for."""

    def frame_of(token: int) -> int:
        return (token - first_timestamp) * FRAMES_PER_POSITION

    is_time = [token >= first_timestamp for token in tokens]
    cuts = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    if not cuts:
        last = next((frame_of(it) for it in reversed(tokens) if it >= first_timestamp), 0)
        return [Segment(0, last or frames - frames % FRAMES_PER_POSITION, tokens)], frames

    # A lone timestamp at the end says that no speech follows. Otherwise the window has cut a
    # segment short, and the next window hears it again.
    is_complete = is_time[-2:] == [False, True]
    bounds = [0, *cuts, len(tokens)] if is_complete else [0, *cuts]
    segments = [
        Segment(frame_of(tokens[start]), frame_of(tokens[end - 1]), tokens[start:end])
        for start, end in pairwise(bounds)
    ]
    return segments, frames if is_complete else segments[-1].end
