"""How a job's text is generated: its params, checked and laid over the checkpoint's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.checks import (
    BOOLEAN,
    Check,
    checked_params,
    integer,
    list_of,
    number,
)

MAX_NEW_TOKENS = 1024
MAX_SEQUENCES = 16
# transformers stops at 20 tokens, which cuts most answers in mid-sentence.
DEFAULT_NEW_TOKENS = 256
# Dividing by less could overflow, and would pick the likeliest token anyway.
GREEDY_TEMPERATURE = 1e-4

LENGTHS = {"max_new_tokens", "max_length", "min_new_tokens", "min_length"}
FLOATS = {"temperature", "repetition_penalty", "encoder_repetition_penalty"}
# Settings of a checkpoint that have no say in which token is picked.
BOOKKEEPING = {
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "decoder_start_token_id",
    "eos_token_id",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
}


@dataclass(frozen=True)
class Decoding:
    """The names and defaults are transformers', but for `seed` and `extras`."""

    max_new_tokens: int
    min_new_tokens: int = 0
    num_return_sequences: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Settings that only `generate` implements."""

    @property
    def rows(self) -> int:
        """The sequences that are decoded side by side."""
        return max(self.num_beams, self.num_return_sequences)


FIELDS = {it.name for it in fields(Decoding)} - {"extras"}


class Decodings:
    """The params that one checkpoint takes, and the form of its outputs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.tokenizer
        settings = checkpoint.model.generation_config.to_diff_dict()
        ends = settings.get("eos_token_id")
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self._defaults = {
            name: value
            for name, value in settings.items()
            if name not in BOOKKEEPING and value is not None
        }
        positions = checkpoint.positions
        self._longest = min(MAX_NEW_TOKENS, positions - 1) if positions else MAX_NEW_TOKENS
        self._longest_default = self._longest
        if not checkpoint.model.config.is_encoder_decoder:
            # The prompt shares the context, whose size is all that `max_length` tends to state.
            self._defaults.pop("max_length", None)
            self._longest_default = min(self._longest, (positions or 2 * self._longest) // 2)
        self._checks = _param_checks(self._longest, checkpoint.vocabulary_size)

    def resolve(self, params: Params, prompt_length: int = 1) -> Decoding:
        """`prompt_length` is what the decoder starts with: after an encoder, one start token."""
        params = checked_params(params, self._checks)
        settings: Params = self._defaults | params | self._lengths(params, prompt_length)
        if settings.get("temperature", 1) < GREEDY_TEMPERATURE:
            settings |= {"do_sample": False, "temperature": 1.0}
        # transformers insists on floats, and JSON doesn't tell 2 from 2.0.
        for name in settings.keys() & FLOATS:
            settings[name] = float(settings[name])
        decoding = Decoding(
            **{name: settings[name] for name in settings.keys() & FIELDS},
            extras={name: settings[name] for name in settings.keys() - FIELDS - LENGTHS},
        )
        samples_freely = decoding.do_sample and decoding.num_beams == 1
        if decoding.num_return_sequences > decoding.num_beams and not samples_freely:
            raise InvalidInput(
                "The param 'num_return_sequences' can't exceed 'num_beams', "
                "unless 'do_sample' is true and 'num_beams' is 1."
            )
        return decoding

    def output(self, sequences: Sequence[list[int]], decoding: Decoding) -> dict[str, Any]:
        """A job's output, from the new tokens of its sequences, best first."""
        sequences = [self._up_to_end(tokens) for tokens in sequences]
        texts = [self._tokenizer.decode(tokens, skip_special_tokens=True) for tokens in sequences]
        best = sequences[0]
        forced = decoding.forced_eos_token_id is not None and len(best) == decoding.max_new_tokens
        stopped = best[-1] in self.end_tokens and not forced
        output = {
            "text": texts[0],
            "tokens": len(best),
            "finish_reason": "stop" if stopped else "length",
        }
        return output | {"texts": texts} if len(texts) > 1 else output

    def _up_to_end(self, tokens: list[int]) -> list[int]:
        ends = (index for index, token in enumerate(tokens) if token in self.end_tokens)
        return tokens[: next(ends, len(tokens)) + 1]

    def _lengths(self, params: Params, prompt_length: int) -> dict[str, int]:
        for low, high in (("min_new_tokens", "max_new_tokens"), ("min_length", "max_length")):
            if high in params and params.get(low, 0) > params[high]:
                raise InvalidInput(f"The param {low!r} can't exceed {high!r}.")
        most = _new_tokens("max", params, prompt_length)
        if most is None:
            default = _new_tokens("max", self._defaults, prompt_length) or DEFAULT_NEW_TOKENS
            most = min(default, self._longest_default)
        if most < 1:
            raise InvalidInput(
                f"The param 'max_length' counts the prompt's {prompt_length} tokens, "
                "which leaves none to generate. Use 'max_new_tokens'."
            )
        least = _new_tokens("min", params, prompt_length)
        if least is None:
            least = _new_tokens("min", self._defaults, prompt_length) or 0
        return {"max_new_tokens": most, "min_new_tokens": max(0, min(least, most))}


def _new_tokens(bound: str, settings: Params, prompt_length: int) -> int | None:
    if f"{bound}_new_tokens" in settings:
        return int(settings[f"{bound}_new_tokens"])
    if f"{bound}_length" in settings:
        return int(settings[f"{bound}_length"]) - prompt_length
    return None


def _param_checks(longest: int, vocabulary_size: int) -> dict[str, Check]:
    token = integer(0, vocabulary_size - 1)
    return {
        "max_new_tokens": integer(1, longest),
        "min_new_tokens": integer(0, longest),
        "max_length": integer(2, longest + 1),
        "min_length": integer(0, longest + 1),
        "num_return_sequences": integer(1, MAX_SEQUENCES),
        "num_beams": integer(1, MAX_SEQUENCES),
        "length_penalty": number(-10, 10),
        "early_stopping": Check(
            'true, false or "never"', lambda value: isinstance(value, bool) or value == "never"
        ),
        "do_sample": BOOLEAN,
        "temperature": number(0, 100),
        "top_k": integer(0, vocabulary_size),
        "top_p": number(0, 1),
        "seed": integer(0, 2**63 - 1),
        "repetition_penalty": number(0.01, 100),
        "no_repeat_ngram_size": integer(0, 32),
        "forced_bos_token_id": token,
        "forced_eos_token_id": token,
        "min_p": number(0, 1),
        "typical_p": number(0.01, 1),
        "encoder_repetition_penalty": number(0.01, 100),
        "encoder_no_repeat_ngram_size": integer(0, 32),
        "renormalize_logits": BOOLEAN,
        "suppress_tokens": list_of(token, 256),
        "begin_suppress_tokens": list_of(token, 256),
        "bad_words_ids": list_of(list_of(token, 16), 256),
    }
