"""What a job's params allow as the next token."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from celeriac.errors import InvalidInput
from celeriac_workers.kernels.interface import indexes
from celeriac_workers.runtimes.generation.codec import Task
from celeriac_workers.runtimes.generation.decoding import Decoding, token_list
from celeriac_workers.runtimes.generation.search import Search

Processor = Callable[[Tensor, Tensor], Tensor]
"""One of transformers': from the rows' tokens and their scores to new scores."""

SETTINGS = {
    "sequence_bias",
    "encoder_repetition_penalty",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "remove_invalid_values",
    "exponential_decay_length_penalty",
    "suppress_tokens",
    "begin_suppress_tokens",
}
"""The rarer settings that `RareRules` applies."""


class RareRules:
    """transformers' processors for one job, in its order: before the common rules, and after."""

    def __init__(self, task: Task, end_tokens: list[int], device: torch.device) -> None:
        t, start = transformers, len(task.context)
        prompt: Any = torch.tensor([task.prompt.tokens], device=device)
        is_first_forced = start == 1 and task.decoding.forced_bos_token_id is not None
        before: dict[str, Callable[[Any], Any]] = {
            "sequence_bias": t.SequenceBiasLogitsProcessor,
            "encoder_repetition_penalty": (
                lambda it: t.EncoderRepetitionPenaltyLogitsProcessor(it, prompt)
            ),
            "encoder_no_repeat_ngram_size": (
                lambda it: t.EncoderNoRepeatNGramLogitsProcessor(it, prompt)
            ),
            "bad_words_ids": lambda it: t.NoBadWordsLogitsProcessor(it, end_tokens),
        }
        after: dict[str, Callable[[Any], Any]] = {
            "remove_invalid_values": lambda _: t.InfNanRemoveLogitsProcessor(),
            "exponential_decay_length_penalty": (
                lambda it: t.ExponentialDecayLengthPenalty(it, end_tokens, start)
            ),
            "suppress_tokens": lambda it: t.SuppressTokensLogitsProcessor(it, str(device)),
            "begin_suppress_tokens": lambda it: t.SuppressTokensAtBeginLogitsProcessor(
                it, start + is_first_forced, str(device)
            ),
        }
        extras = task.decoding.extras
        try:
            self.before: list[Processor] = [before[n](extras[n]) for n in before if n in extras]
            self.after: list[Processor] = [after[n](extras[n]) for n in after if n in extras]
        except ValueError as error:
            raise InvalidInput(f"transformers refused these params: {error}") from error


def apply_processors(processors: Sequence[Processor], search: Search, scores: Tensor) -> None:
    """In place, on the search's own rows."""
    if processors:
        tokens = torch.tensor([row.tokens for row in search.rows], device=scores.device)
        for process in processors:
            scores.copy_(process(tokens, scores))


def apply_common_rules(searches: Sequence[Search], scores: Tensor) -> None:
    """Penalize, ban and force tokens in place, with a few tensor operations for all the rows."""
    width, flat = scores.shape[1], scores.view(-1)
    penalties: dict[int, float] = {}
    additions: dict[int, float] = {}
    banned: list[int] = []
    forced_rows: list[int] = []
    forced: list[int] = []
    rows = ((search, row.tokens) for search in searches for row in search.rows)
    for index, (search, tokens) in enumerate(rows):
        decoding, offset = search.decoding, index * width
        if decoding.repetition_penalty != 1:
            penalties |= {offset + token: decoding.repetition_penalty for token in set(tokens)}
        if has_biases(decoding):
            own = biases(decoding, tokens[search.start :])
            additions |= {offset + token: bias for token, bias in own.items()}
        if size := decoding.no_repeat_ngram_size:
            banned += [offset + token for token in repeating_tokens(tokens, size)]
        if search.steps < decoding.min_new_tokens:
            banned += [offset + token for token in search.end_tokens]
        if only := forced_tokens(decoding, len(tokens), search.steps):
            forced_rows.append(index)
            forced += [offset + token for token in only]

    if penalties:
        places = indexes(list(penalties), scores.device)
        before, penalty = flat[places], scores.new_tensor(list(penalties.values()))
        flat[places] = torch.where(before < 0, before * penalty, before / penalty)
    if banned:
        flat.index_fill_(0, indexes(banned, scores.device), -math.inf)
    if forced:
        scores[forced_rows] = -math.inf
        flat[forced] = 0
    if additions:
        flat[indexes(list(additions), scores.device)] += scores.new_tensor(list(additions.values()))


def has_biases(decoding: Decoding) -> bool:
    return bool(decoding.logit_bias or decoding.frequency_penalty or decoding.presence_penalty)


def biases(decoding: Decoding, new_tokens: Sequence[int]) -> dict[int, float]:
    """What `logit_bias` and the two penalties add to scores. As at OpenAI, no prompt counts."""
    added = dict(decoding.logit_bias)
    for token, count in Counter(new_tokens).items():
        penalty = decoding.presence_penalty + count * decoding.frequency_penalty
        added[token] = added.get(token, 0) - penalty
    return added


def repeating_tokens(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete a run of `size` which `tokens` already holds."""
    if size == 1:
        return tokens
    last, tail = tokens[-1], tokens[1 - size :]
    return [
        tokens[end]
        for end in range(size - 1, len(tokens))
        if tokens[end - 1] == last and tokens[end + 1 - size : end] == tail
    ]


def forced_tokens(decoding: Decoding, length: int, steps: int) -> list[int]:
    """The only ones allowed after `length` tokens, of which `steps` are new. Empty if any is."""
    if steps + 1 == decoding.max_new_tokens and decoding.forced_eos_token_id is not None:
        return token_list(decoding.forced_eos_token_id)
    return token_list(decoding.forced_bos_token_id) if length == 1 else []
