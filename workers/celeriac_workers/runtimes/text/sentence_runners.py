"""The two ways to run a sentence-transformers model: its own code, or that around our encoder."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from sentence_transformers.base.modality import infer_modality
from sentence_transformers.sentence_transformer.modules import Pooling, Router, Transformer
from torch import Tensor

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.lists import Row
from celeriac_workers.runtimes.networks.bert import classifier_head
from celeriac_workers.runtimes.networks.blocks import Unsupported
from celeriac_workers.runtimes.networks.choice import Backends
from celeriac_workers.runtimes.networks.encoder import Encoder
from celeriac_workers.runtimes.text import encoding, reader
from celeriac_workers.runtimes.text.checkpoint import Checkpoint
from celeriac_workers.runtimes.text.checks import checked_options
from celeriac_workers.runtimes.text.padding import limits_on, pad
from celeriac_workers.runtimes.text.reader import Prompt, Reader
from celeriac_workers.runtimes.text.sentence_loading import transformers_of

Features = dict[str, Any]
"""What the library's modules hand to each other."""

_UNCUT = {"text": {"truncation": False, "verbose": False}}


@dataclass(frozen=True, slots=True)
class Item:
    """One input, in the library's terms."""

    texts: Sequence[str]
    """One, or a pair."""
    prompt: str
    task: str | None = None
    """Chooses a router's route."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Runner:
    read: Callable[[Item], Row]
    run: encoding.Run[Any]
    tokens_per_call: int


@dataclass(frozen=True, slots=True)
class _Counted:
    input: str | tuple[str, ...]
    prompt: str
    task: str | None
    length: int
    warnings: tuple[str, ...]


@torch.inference_mode()
def fastest_runner(
    model: Any,
    setup: Setup,
    infer: Callable[..., Tensor],
    output_of: Callable[[Features], Tensor],
    takes_pairs: bool = False,
) -> Runner:
    """`infer` is the model's `encode` or `predict`. `output_of` does what follows its modules."""
    library = _Library(model, infer, setup.options)
    items = _sample_items(model, takes_pairs)
    samples = [library.read(item, may_cut=True) for item in items]
    backends, tokens_per_call = Backends(model, setup), limits_on(model.device).tokens
    if _reads_plainly(model) and encoding.can_fuse(model[0].model):
        checkpoint = Checkpoint(model[0].model, model[0].tokenizer)
        own, cutting = Reader(checkpoint, setup.options), Reader(checkpoint, {})
        prompts = [cutting.read_texts(item.texts, item.prompt, ()) for item in items]
        expected = torch.cat([library.call([sample]) for sample in samples])
        with suppress(Unsupported):
            on_encoder = _around_encoder(model, output_of)
            run = encoding.fused(checkpoint.model, backends, on_encoder, prompts, expected)
            return Runner(
                lambda item: own.read_texts(item.texts, item.prompt, item.warnings),
                run,
                tokens_per_call,
            )
    own_code = encoding.stock(
        model, backends, library.call, samples, lambda it: (it.prompt, it.task)
    )
    return Runner(library.read, own_code, tokens_per_call)


class _Library:
    """It is asked for the tokens once to count them, and again for each batch."""

    def __init__(
        self, model: Any, infer: Callable[..., Tensor], options: Mapping[str, Any]
    ) -> None:
        self._model, self._infer = model, infer
        self._transformers = transformers_of(model)
        checked = {} if self._transformers else checked_options(options, reader.OPTIONS)
        for it in self._transformers:
            checkpoint = Checkpoint(it.model, it.tokenizer)
            checks = reader.OPTIONS | {"max_input_tokens": reader.limit_check(checkpoint)}
            checked = checked_options(options, checks)
            it.max_seq_length = checked.get("max_input_tokens") or reader.default_limit(checkpoint)
        self._may_cut = checked.get("truncate", True)
        limits = [it.max_seq_length for it in self._transformers]
        self._limit = max(limits, default=reader.MAX_INPUT_TOKENS)
        self._side, self._vocabulary_size = "right", math.inf
        if isinstance(first := model[0], Transformer) and first.processor is first.tokenizer:
            self._side = first.tokenizer.truncation_side
            self._vocabulary_size = Checkpoint(first.model, first.tokenizer).vocabulary_size

    def read(self, item: Item, may_cut: bool = False) -> _Counted:
        texts = tuple(reader.clip(text, self._limit, self._side) for text in item.texts)
        reader.check_unicode([*texts, item.prompt])
        # The library would open the file or fetch the URL.
        if any(
            infer_modality(it, self._model.modalities) != "text" for it in (*texts, item.prompt)
        ):
            raise InvalidInput("This model would take the text for a path or a URL of media.")
        input = texts if len(texts) > 1 else texts[0]
        tokens = self._tokens(input, item)
        reader.check_tokens(tokens, self._vocabulary_size)
        is_cut = texts != tuple(item.texts)
        is_cut |= len(self._tokens(input, item, processing_kwargs=_UNCUT)) > len(tokens)
        if is_cut and not (may_cut or self._may_cut):
            raise reader.too_long(self._limit)
        warnings = (*item.warnings, "input_truncated") if is_cut else item.warnings
        return _Counted(input, item.prompt, item.task, len(tokens), warnings)

    def call(self, rows: Sequence[_Counted]) -> Tensor:
        return self._infer(
            [row.input for row in rows],
            prompt=rows[0].prompt,
            batch_size=len(rows),
            convert_to_tensor=True,
            show_progress_bar=False,
            **({"task": rows[0].task} if rows[0].task else {}),
        )

    def _tokens(self, input: Any, item: Item, **others: Any) -> list[int]:
        for transformer in self._transformers:
            # It has no bound, and callers choose the prompts.
            transformer._prompt_length_mapping.clear()
        features = self._model.preprocess([input], prompt=item.prompt, task=item.task, **others)
        if "input_ids" not in features:
            raise ConfigError("This model reads no tokens. Serve it with the python runtime.")
        tokens, mask = features["input_ids"], features.get("attention_mask")
        return list((tokens.flatten() if mask is None else tokens[mask.bool()]).tolist())


def _sample_items(model: Any, takes_pairs: bool) -> list[Item]:
    transformers = transformers_of(model)
    long, short = (
        reader.sample_texts(transformers[0].tokenizer) if transformers else reader.EXAMPLES
    )
    texts = [[short, long], [short, short]] if takes_pairs else [[long], [short]]
    tasks = [None, "query"] if routes_of(model) else [None]
    items = [Item(it, "", task) for it in texts for task in tasks]
    return [*items, Item(texts[1], f"{short} ")]


def routes_of(model: Any) -> set[str]:
    return {name for it in model.modules() if isinstance(it, Router) for name in it.sub_modules}


def default_prompt(model: Any, options: Mapping[str, Any]) -> str:
    prefix = options.get("prefix")
    return str(model.prompts.get(model.default_prompt_name, "") if prefix is None else prefix)


def _reads_plainly(model: Any) -> bool:
    """Whether the library only tokenizes a text, and hands on only the last layer's output."""
    first = model[0]
    return (
        isinstance(first, Transformer)
        and first.transformer_task in ("feature-extraction", "sequence-classification")
        and first.modality_config.keys() == {"text"}
        and not (first.processing_kwargs or first.query_length or first.document_length)
        and not (first.query_expansion or first.config.output_hidden_states or routes_of(model))
        and all(it.include_prompt for it in model if isinstance(it, Pooling))
    )


def _around_encoder(
    model: Any, output_of: Callable[[Features], Tensor]
) -> Callable[[Encoder, Sequence[Prompt]], Tensor]:
    """It keeps the modules after the transformer, and lets the transformer's weights go."""
    first, *others = model
    name, is_classifier = first.module_output_name, first.transformer_task != "feature-extraction"
    head = classifier_head(first.model) if is_classifier else None

    def on_encoder(encoder: Encoder, prompts: Sequence[Prompt]) -> Tensor:
        hidden = encoding.encode(encoder, prompts)
        if head:
            features: Features = {name: head(hidden)}
        else:
            features = pad([prompt.tokens for prompt in prompts], 0, hidden.device)
            by_prompt = hidden.split([prompt.length for prompt in prompts])
            features[name] = torch.nn.utils.rnn.pad_sequence(list(by_prompt), batch_first=True)
        for module in others:
            features = module(features)
        return output_of(features)

    return on_encoder
