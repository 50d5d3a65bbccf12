"""What a window's decoding starts from and how it goes on, by the checkpoint and a job's params."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Params
from celeriac_workers.runtimes.generation.decoding import Decoding
from celeriac_workers.runtimes.generation.params import MAX_SEQUENCES
from celeriac_workers.runtimes.generation.settings import effective_settings
from celeriac_workers.runtimes.text.checks import STRING, Check, checked_params, integer

UNDETECTED = -1
"""In a context, it stands for the language's token until the model has chosen one."""

_MAX_PROMPT_LENGTH = 10_000
_PARAMS = {
    "language": STRING,
    "task": Check('"transcribe" or "translate"', lambda it: it in ("transcribe", "translate")),
    "prompt": Check(
        f"a string of up to {_MAX_PROMPT_LENGTH} characters",
        lambda it: isinstance(it, str) and len(it) <= _MAX_PROMPT_LENGTH,
    ),
    "num_beams": integer(1, MAX_SEQUENCES),
}

_SEARCH = {
    "num_beams",
    "length_penalty",
    "early_stopping",
    "repetition_penalty",
    "no_repeat_ngram_size",
}
_HONOURED = _SEARCH | {
    "max_length",
    "max_new_tokens",
    "suppress_tokens",
    "begin_suppress_tokens",
    "decoder_start_token_id",
}
# Whisper's `generate` samples only if its caller passes a temperature.
_SAMPLING = {"do_sample", "temperature", "top_k", "top_p"}
_NEUTRAL = {"min_length": 0, "min_new_tokens": 0, "num_return_sequences": 1}
# Whisper's own settings that aren't implemented, and the values at which they do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "condition_on_prev_tokens": (None, False),
    "force_unique_generate_call": (None, False),
    "_detect_timestamp_from_logprob": (None, True),
}
_THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")


@dataclass(frozen=True)
class Start:
    """What each window of one recording starts from."""

    context: list[int]
    decoding: Decoding

    def in_language(self, token: int) -> "Start":
        return replace(self, context=[token if it == UNDETECTED else it for it in self.context])


class Settings:
    """Raises `ConfigError` for a generation_config.json that it can't follow."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._config = config = model.generation_config
        self._general = effective_settings(config)
        _check(config, self._general)
        self._tokenizer = tokenizer
        self._positions: int = model.config.max_target_positions
        self._most_prompt_tokens = self._positions // 2 - 1
        forced = getattr(config, "forced_decoder_ids", None)
        self._forced = forced or getattr(model.config, "forced_decoder_ids", None) or []
        self._tasks: dict[str, int] = getattr(config, "task_to_id", {})
        self.languages: dict[str, int] = {
            name.strip("<|>"): token for name, token in getattr(config, "lang_to_id", {}).items()
        }
        try:
            self.start({})
        except InvalidInput as error:
            raise ConfigError(f"Its generation_config.json can't be followed. {error}") from None

    def start(self, params: Params) -> Start:
        params = checked_params(params, _PARAMS)
        context = self._prompt(params.get("prompt", "")) + self._special_tokens(params)
        most = self._general.get("max_new_tokens", 1)
        if len(context) + most > self._positions:
            raise InvalidInput(
                f"{len(context)} tokens of prompt and the model's max_new_tokens of {most} are "
                f"more than its {self._positions} positions."
            )
        search = {name: it for name, it in (self._general | params).items() if name in _SEARCH}
        return Start(context, Decoding(most, **search))

    def decoding(self, start: Start, window: int) -> Decoding:
        """For a recording's window of that number, counted from 1."""
        if "max_new_tokens" in self._general:
            return start.decoding
        # transformers adds the context's length to `max_length` again at each window.
        added = window * min(len(start.context), self._most_prompt_tokens)
        longest = min(self._general["max_length"] + added, self._positions)
        return replace(start.decoding, max_new_tokens=max(1, longest - len(start.context)))

    def language_of(self, start: Start) -> str:
        return next((code for code, it in self.languages.items() if it in start.context), "en")

    def _prompt(self, text: str) -> list[int]:
        if not text.strip():
            return []
        try:
            tokens: list[int] = self._tokenizer.get_prompt_ids(text).tolist()
        except ValueError as error:
            raise InvalidInput(f"The param 'prompt' can't be used. {error}") from None
        if len(tokens) - 1 > self._most_prompt_tokens:
            raise InvalidInput(
                f"The param 'prompt' has {len(tokens) - 1} tokens, and may have "
                f"{self._most_prompt_tokens}."
            )
        return tokens

    def _special_tokens(self, params: Params) -> list[int]:
        config = self._config
        if not getattr(config, "is_multilingual", True):
            is_english = _code(params.get("language", "en")) == "en"
            if not is_english or params.get("task") == "translate":
                raise InvalidInput(
                    "This model only transcribes English, with no other 'language' or 'task'."
                )
            params = {}
        language = params.get("language", getattr(config, "language", None))
        task = params.get("task", getattr(config, "task", None))

        if language is not None:
            tokens = [self._language_token(language), self._task_token(task or "transcribe")]
        elif task is not None:
            tokens = [UNDETECTED, self._task_token(task)]
        else:
            forced = [UNDETECTED if token is None else token for _, token in self._forced]
            tokens = [it for it in forced if it != config.no_timestamps_token_id]
            tokens = tokens if forced else [UNDETECTED]
        known = [it for it in tokens if it != UNDETECTED or self.languages]
        return [config.decoder_start_token_id, *known]

    def _language_token(self, language: str) -> int:
        if (code := _code(str(language))) not in self.languages:
            raise InvalidInput(
                f"This model has no 'language' {language!r:.60}. "
                f"It has {', '.join(sorted(self.languages)) or 'none to choose from'}."
            )
        return self.languages[code]

    def _task_token(self, task: str) -> int:
        if task not in self._tasks:
            raise InvalidInput(f"This model has no 'task' {task!r}.")
        return self._tasks[task]


def _code(language: str) -> str:
    """From "fr", "French" or "<|fr|>"."""
    name = language.lower().strip("<|>")
    return str(TO_LANGUAGE_CODE.get(name, name))


def _check(config: Any, general: dict[str, Any]) -> None:
    missing = [
        name
        for name in ("no_timestamps_token_id", "decoder_start_token_id", "eos_token_id")
        if type(getattr(config, name, None)) is not int
    ]
    if not general.keys() & {"max_length", "max_new_tokens"}:
        missing.append("max_length")
    if missing:
        raise ConfigError(
            f"Its generation_config.json needs an integer for {', '.join(missing)}. Copy that file "
            "from the Whisper checkpoint that it was trained from."
        )
    refused = [
        *(it for it in general.keys() - _HONOURED - _SAMPLING if general[it] != _NEUTRAL.get(it)),
        *(it for it, off in _UNSUPPORTED.items() if getattr(config, it, None) not in off),
        *(it for it in _THRESHOLDS if getattr(config, it, None) is not None),
    ]
    forced = getattr(config, "forced_decoder_ids", None) or []
    if any(place != number for (place, _), number in zip(forced, count(1))):
        refused.append("forced_decoder_ids with a gap")
    if refused:
        raise ConfigError(
            f"Its generation_config.json sets {', '.join(sorted(refused))}, which speech-to-text "
            "doesn't implement. Remove that, or use the transformers runtime."
        )
