"""How a job's text is generated: its params, checked and laid over the checkpoint's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params
from celeriac_workers.runtimes.generation.params import REST_OF_CONTEXT, param_checks
from celeriac_workers.runtimes.generation.settings import effective_settings, without_neutral
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.checks import checked_params
from celeriac_workers.runtimes.text.reader import MAX_INPUT_TOKENS

# transformers stops at 20 tokens, which cuts most answers in mid-sentence.
DEFAULT_NEW_TOKENS = 256
# Dividing by less could overflow, and would pick the likeliest token anyway.
GREEDY_TEMPERATURE = 1e-4

LENGTHS = {"max_new_tokens", "max_length", "min_new_tokens", "min_length"}
# The codec reads these itself.
OTHERS = {"src_lang", "tgt_lang", "truncate", "json_schema", "tool_choice", "parallel_tool_calls"}
FLOATS = {"temperature", "repetition_penalty", "encoder_repetition_penalty"}


@dataclass(frozen=True)
class Decoding:
    """Up to `seed`, the names and defaults are transformers'."""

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
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    decoder_start_token_id: int | None = None

    seed: int | None = None
    stop: Sequence[str] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many alternatives to report with each token's log-probability. None for no report."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Rarer settings of transformers, which its own code applies."""

    @property
    def rows(self) -> int:
        """The sequences that are decoded side by side."""
        return max(self.num_beams, self.num_return_sequences)


FIELDS = {it.name for it in fields(Decoding)} - {"extras"}


class Decodings:
    """The params that one checkpoint takes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.model.generation_config
        # A model that was trained with a new vocabulary may still name the old one's end token.
        ends = token_list(config.eos_token_id)
        self.end_tokens = [token for token in ends if token < checkpoint.output_vocabulary_size]
        self._defaults = effective_settings(config)
        positions = checkpoint.positions
        longest = positions - 1 if positions else MAX_INPUT_TOKENS
        self._longest = self._longest_default = longest
        if checkpoint.model.config.is_encoder_decoder:
            self._defaults.setdefault("decoder_start_token_id", config.bos_token_id)
        else:
            # The prompt shares the context, whose size is all that `max_length` tends to state.
            self._defaults.pop("max_length", None)
            self._longest_default = (longest + 1) // 2
        self._checks = param_checks(longest, checkpoint.output_vocabulary_size)
        self.own_extras = self._defaults.keys() - FIELDS - LENGTHS
        """The names of the checkpoint's rarer settings."""

    def resolve(self, params: Params, prompt_length: int = 1) -> Decoding:
        """`prompt_length` is what the decoder starts with: after an encoder, one start token."""
        params = checked_params(params, self._checks)
        if params.get("max_new_tokens") == REST_OF_CONTEXT:
            params["max_new_tokens"] = self._longest
        settings: Params = self._defaults | params | self._lengths(params, prompt_length)
        if settings.get("temperature", 1) < GREEDY_TEMPERATURE:
            settings |= {"do_sample": False, "temperature": 1.0}
        _normalize(settings)
        extras = {name: settings[name] for name in settings.keys() - FIELDS - LENGTHS - OTHERS}
        decoding = Decoding(
            **{name: settings[name] for name in settings.keys() & FIELDS},
            extras=without_neutral(extras),
        )
        _refuse_conflicts(decoding)
        return decoding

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


def token_list(tokens: int | Sequence[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def _new_tokens(bound: str, settings: Params, prompt_length: int) -> int | None:
    if f"{bound}_new_tokens" in settings:
        return int(settings[f"{bound}_new_tokens"])
    if f"{bound}_length" in settings:
        return int(settings[f"{bound}_length"]) - prompt_length
    return None


def _normalize(settings: Params) -> None:
    """From the forms that JSON allows to one form each."""
    # transformers insists on floats, and JSON doesn't tell 2 from 2.0.
    for name in settings.keys() & FLOATS:
        settings[name] = float(settings[name])
    if isinstance(settings.get("stop"), str):
        settings["stop"] = [settings["stop"]]
    if isinstance(settings.get("logprobs"), bool):
        settings["logprobs"] = 0 if settings["logprobs"] else None
    if "logit_bias" in settings:
        settings["logit_bias"] = {int(id): bias for id, bias in settings["logit_bias"].items()}


def _refuse_conflicts(decoding: Decoding) -> None:
    samples_freely = decoding.do_sample and decoding.num_beams == 1
    if decoding.num_return_sequences > decoding.num_beams and not samples_freely:
        raise InvalidInput(
            "The param 'num_return_sequences' can't exceed 'num_beams', "
            "unless 'do_sample' is true and 'num_beams' is 1."
        )
    if decoding.stop and decoding.num_beams > 1:
        raise InvalidInput("The param 'stop' doesn't work with beams. Set 'num_beams' to 1.")
    suppressed = set(decoding.extras.get("suppress_tokens", ()))
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (forced := token_list(getattr(decoding, name))) and suppressed.issuperset(forced):
            raise InvalidInput(f"The param 'suppress_tokens' bans the token of {name!r}.")
