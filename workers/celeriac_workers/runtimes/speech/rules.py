"""Which tokens Whisper may write next. These are transformers' rules, applied in place."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from celeriac_workers.kernels.interface import indexes


class TokenRules:
    """A vocabulary has text, the end token, other special tokens and timestamps, in that order."""

    def __init__(
        self, config: Any, languages: Iterable[int], vocabulary_size: int, device: torch.device
    ) -> None:
        """`config` is the generation config."""

        def tokens(ids: Iterable[int] | None) -> Tensor:
            return indexes([it for it in ids or () if 0 <= it < vocabulary_size], device)

        self.start_token: int = config.decoder_start_token_id
        self.end_token: int = config.eos_token_id
        self.first_timestamp: int = config.no_timestamps_token_id + 1
        self._languages = tokens(languages)
        self._never = tokens([*(config.suppress_tokens or ()), config.no_timestamps_token_id])
        self._never_first = tokens(config.begin_suppress_tokens)
        self._latest_start: int | None = getattr(config, "max_initial_timestamp_index", None)

    def allow_languages(self, scores: Tensor) -> None:
        kept = scores[self._languages]
        scores.fill_(-math.inf)[self._languages] = kept

    def allow_after(self, written: Sequence[int], scores: Tensor) -> None:
        """A segment is a timestamp, some text and a later timestamp. `scores` is one row."""
        first = self.first_timestamp
        others, timestamps = scores[:first], scores[first:]
        scores.index_fill_(0, self._never, -math.inf)
        if not written:
            scores.index_fill_(0, self._never_first, -math.inf)
            others.fill_(-math.inf)
            if self._latest_start is not None:
                timestamps[self._latest_start + 1 :] = -math.inf
            return

        latest = next((it for it in reversed(written) if it >= first), first - 1) - first
        if written[-1] < first:
            timestamps[: latest + 1] = -math.inf
        elif len(written) == 1 or written[-2] >= first:
            timestamps.fill_(-math.inf)
            return
        else:
            # A segment has just ended. The next may start at the same time.
            others[: self.end_token] = -math.inf
            timestamps[:latest] = -math.inf
        # A timestamp comes next if they are together likelier than any one other token.
        others += torch.where(timestamps.logsumexp(0) > others.amax(), -math.inf, 0)
