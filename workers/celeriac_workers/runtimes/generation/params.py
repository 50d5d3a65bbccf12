"""The params of a generator's job, and the values that each may have."""

import json
from typing import Any

from celeriac_workers.runtimes.text.checks import BOOLEAN, STRING, Check, integer, list_of, number

MAX_SEQUENCES = 16
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_ALTERNATIVES = 20
MAX_BIASES = 1024
MAX_SCHEMA_BYTES = 64 << 10
REST_OF_CONTEXT = -1
"""As `max_new_tokens`."""


def param_checks(longest: int, vocabulary_size: int) -> dict[str, Check]:
    token = integer(0, vocabulary_size - 1)
    length = integer(1, longest)
    return {
        "max_new_tokens": Check(
            f"{length.expected}, or {REST_OF_CONTEXT} for the rest of the context",
            lambda value: length.accepts(value) or value == REST_OF_CONTEXT,
        ),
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
        "stop": Check(
            f"a string of 1 to {MAX_STOP_LENGTH} characters, or a list of up to {MAX_STOPS}",
            _is_stop,
        ),
        "frequency_penalty": number(-2, 2),
        "presence_penalty": number(-2, 2),
        "logit_bias": _biases(vocabulary_size),
        "logprobs": Check(
            f"true, false or an integer from 0 to {MAX_ALTERNATIVES}",
            lambda value: isinstance(value, int) and 0 <= value <= MAX_ALTERNATIVES,
        ),
        "src_lang": STRING,
        "tgt_lang": STRING,
        "truncate": BOOLEAN,
        "json_schema": Check(
            f"a JSON Schema, as an object of up to {MAX_SCHEMA_BYTES >> 10} KiB",
            lambda value: isinstance(value, dict) and len(json.dumps(value)) <= MAX_SCHEMA_BYTES,
        ),
        "tool_choice": Check('"auto", "none", "required" or {"name": NAME}', _is_tool_choice),
        "parallel_tool_calls": BOOLEAN,
    }


def _is_tool_choice(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"name"} and isinstance(value["name"], str)
    return value in ("auto", "none", "required")


def _is_stop(value: Any) -> bool:
    stops = value if isinstance(value, list) else [value]
    return len(stops) <= MAX_STOPS and all(
        isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops
    )


def _biases(vocabulary_size: int) -> Check:
    bias = number(-100, 100)

    def is_token(key: Any) -> bool:
        digits = str(key)
        return digits.isdecimal() and len(digits) < 10 and int(digits) < vocabulary_size

    return Check(
        f"an object that gives up to {MAX_BIASES} token ids below {vocabulary_size} "
        f"each {bias.expected}",
        lambda value: (
            isinstance(value, dict)
            and len(value) <= MAX_BIASES
            and all(map(is_token, value))
            and all(map(bias.accepts, value.values()))
        ),
    )
