"""Runs a pipeline's three stages apart, so that the middle one can serve several jobs at once."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.pipelines.base import ChunkPipeline, pad_collate_fn
from transformers.pipelines.pt_utils import PipelineIterator

from celeriac_workers.runtimes.base import Params, is_out_of_memory

log = logging.getLogger(__name__)

# A fill-mask model gives a score for each of these and each word that it knows.
MAX_PASS_TOKENS = 4096
MAX_PADDING_SHARE = 0.25


@dataclass(eq=False)
class Item:
    """One text, image or recording. It stands for its output in what the pipeline returns."""

    input: Any
    preprocess_params: Params
    forward_params: Params
    postprocess_params: Params
    chunks: list[Any] = field(default_factory=list)
    """The model's inputs: one for each label of a zero-shot task, or each window of a text."""
    outputs: dict[int, Any] = field(default_factory=dict)
    result: Any = None


Chunk = tuple[Item, int]


class Deferring:
    """Mixed into a pipeline, whose call then reads its arguments as ever, and runs nothing."""

    def run_single(self, input: Any, *params: Params) -> Item:
        return Item(input, *params)  # type: ignore[arg-type]

    def get_iterator(self, inputs: Any, _workers: int, _batch: int, *params: Params) -> list[Item]:
        return [self.run_single(input, *params) for input in inputs]


def preprocess(pipe: Any, item: Item) -> list[Any]:
    prepared = pipe.preprocess(item.input, **item.preprocess_params)
    return list(prepared) if isinstance(pipe, ChunkPipeline) else [prepared]


def token_count(chunk: Any) -> int:
    return int(chunk["input_ids"].shape[-1]) if "input_ids" in chunk else 0


def run(pipe: Any, items: list[Item], batching: str, max_rows: int) -> None:
    """Give each item its result, as soon as its last chunk is done: raw outputs are large."""
    chunks = [(item, index) for item in items for index in range(len(item.chunks))]
    for members in form_passes(chunks, batching, 1 if batching == "none" else max_rows):
        inputs = [item.chunks[index] for item, index in members]
        outputs = _forward(pipe, inputs, members[0][0].forward_params)
        for (item, index), output in zip(members, outputs, strict=True):
            item.outputs[index] = output
            if len(item.outputs) == len(item.chunks):
                item.result = _postprocess(pipe, item)


def form_passes(chunks: Iterable[Chunk], batching: str, max_rows: int) -> Iterator[list[Chunk]]:
    """Only texts are padded. Padding an image or a recording would change its answer."""
    alike: dict[Hashable, list[tuple[int, Chunk]]] = defaultdict(list)
    for item, index in chunks:
        chunk = item.chunks[index]
        kind = frozenset(
            (name, value.shape if batching == "same shape" and torch.is_tensor(value) else None)
            for name, value in chunk.items()
        )
        alike[kind].append((token_count(chunk), (item, index)))
    for group in alike.values():
        members: list[Chunk] = []
        tokens = 0
        for length, member in sorted(group, key=lambda it: it[0]):
            padded = length * (len(members) + 1)
            is_wasteful = padded - tokens - length > MAX_PADDING_SHARE * padded + 32
            if members and (len(members) == max_rows or padded > MAX_PASS_TOKENS or is_wasteful):
                yield members
                members, tokens = [], 0
            members.append(member)
            tokens += length
        yield members


def _forward(pipe: Any, chunks: list[Any], params: Params) -> list[Any]:
    if len(chunks) > 1:
        try:
            collate = pad_collate_fn(pipe.tokenizer, pipe.feature_extractor or pipe.image_processor)
            return list(PipelineIterator([collate(chunks)], pipe.forward, params, len(chunks)))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # As BART's classifier does where one text of a batch has an extra end token.
            log.debug("Running a batch's inputs one by one, after: %r", error)
    return [pipe.forward(chunk, **params) for chunk in chunks]


def _postprocess(pipe: Any, item: Item) -> Any:
    outputs = [item.outputs.pop(index) for index in range(len(item.chunks))]
    is_chunked = isinstance(pipe, ChunkPipeline)
    for output in outputs if is_chunked else ():
        del output["is_last"]
    return pipe.postprocess(outputs if is_chunked else outputs[0], **item.postprocess_params)


@torch.inference_mode()
def ignores_padding(model: Any, tokenizer: Any) -> bool:
    """Some encoders, such as FNet and ConvBERT, mix the padding into their tokens."""
    if tokenizer.pad_token is None:
        return False
    short = "A short text."
    alone = tokenizer([short], return_tensors="pt").to(model.device)
    padded = tokenizer([short, short * 4], padding=True, return_tensors="pt").to(model.device)
    try:
        wanted, found = (model(**it).logits[0].float() for it in (alone, padded))
        if found.dim() > 1:
            found = found[padded["attention_mask"][0].bool()]
    except (ValueError, KeyError):  # The model takes no batch, or no attention mask.
        return False
    tolerance = 1e-4 if model.dtype == torch.float32 else 3e-2
    return bool((found - wanted).abs().max() <= tolerance * wanted.abs().max())
