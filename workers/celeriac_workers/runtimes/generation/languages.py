"""The params `src_lang` and `tgt_lang`, which each family of translators takes in its own way."""

import re
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.generation.decoding import Decoding

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")


class Languages:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._default_source: str | None = getattr(tokenizer, "src_lang", None)
        # mBART, mBART-50 and M2M-100 list their languages, and NLLB has only their tokens.
        self._tokens: dict[str, int] = {}
        if hasattr(tokenizer, "src_lang"):
            self._tokens = getattr(tokenizer, "lang_code_to_id", None) or {
                code: token
                for code, token in tokenizer.get_added_vocab().items()
                if _NLLB_CODE.fullmatch(code)
            }
        # A Marian model with several targets is told which one at the start of its input.
        self._leads: dict[str, str] = {
            code.strip("<>"): f"{code} "
            for code in getattr(tokenizer, "supported_language_codes", ())
        }

    def set_source(self, code: str | None) -> None:
        """For the next input that is tokenized."""
        if code is not None:
            _check("src_lang", code, self._tokens)
        code = code or self._default_source
        if code is not None and code != self._tokenizer.src_lang:
            self._tokenizer.src_lang = code

    def with_target(self, code: str | None, decoding: Decoding) -> tuple[str, Decoding]:
        """Gives the text to put before the input, and the decoding."""
        if code is None:
            return "", decoding
        _check("tgt_lang", code, self._tokens or self._leads)
        if not self._tokens:
            return self._leads[code], decoding
        # The first mBART was trained to start from the language, and its successors to say it.
        if type(self._tokenizer).__name__ == "MBartTokenizer":
            return "", replace(decoding, decoder_start_token_id=self._tokens[code])
        return "", replace(decoding, forced_bos_token_id=self._tokens[code])


def _check(param: str, code: str, known: dict[str, Any]) -> None:
    if not known:
        raise InvalidInput(f"This model has no choice of languages for {param!r}.")
    if code not in known:
        nearest = get_close_matches(code[:20], known, n=5, cutoff=0)
        raise InvalidInput(
            f"The param {param!r} must be one of this model's {len(known)} languages, "
            f"such as {', '.join(nearest)}."
        )
