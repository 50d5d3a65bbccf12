"""A request that a model takes, for the banner's curl line."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from celeriac._repository import ModelEntry

_TEXT_TASKS = (
    *("seq2seq", "text-generation", "text-classification", "embedding", "token-classification"),
    *("ner", "zero-shot-classification", "feature-extraction", "text-to-audio"),
)
_SAMPLE_TEXT = (
    "The town library will close for three months from March while its roof is repaired. "
    "Books can be borrowed from a van in the market square on Tuesdays and Fridays."
)
_SAMPLE_SEARCH = {
    "query": "When does the library close?",
    "documents": ["The market is on Tuesdays.", "The library closes in March."],
}
_SAMPLE_LABELS = ["buildings", "food", "animals"]
# By a word in the task's name.
_SAMPLE_FILES = {"speech": "talk.mp3", "audio": "talk.mp3", "video": "clip.mp4"} | dict.fromkeys(
    ("image", "object", "depth", "mask-generation"), "photo.jpg"
)
_SAMPLE_CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
_MAX_SAMPLE_CELLS = 200
_SAMPLE_CELLS = {"BYTES": "text", "BOOL": False}


def curl_arguments(entry: ModelEntry, signature: dict[str, Any] | None = None) -> list[str]:
    """`signature` is that of a tabular model, once it has loaded."""
    manifest, input = entry.manifest, sample_input(entry, signature)
    task = _task(entry)
    needs_labels = task.startswith("zero-shot") and "candidate_labels" not in manifest.params
    params = {"candidate_labels": _SAMPLE_LABELS} if needs_labels else None
    file = next((name for word, name in _SAMPLE_FILES.items() if word in task), None)
    if input is None and file:
        return ["-F", f"input=@{file}", *(["-F", f"params={json.dumps(params)}"] if params else [])]
    body = {"input": "hello" if input is None else input} | ({"params": params} if params else {})
    return ["-d", json.dumps(body)]


def sample_input(entry: ModelEntry, signature: dict[str, Any] | None = None) -> object:
    """None if there is no telling what the model takes."""
    task = _task(entry)
    if entry.manifest.examples:
        return entry.manifest.examples[0]
    if signature and signature["inputs"]:
        return _zeros(signature)
    if task == "rerank":
        return _SAMPLE_SEARCH
    if entry.manifest.runtime == "text-generation" and _has_chat_template(entry):
        return _SAMPLE_CHAT
    return _SAMPLE_TEXT if task in _TEXT_TASKS else None


def _zeros(signature: dict[str, Any]) -> object:
    inputs = signature["inputs"]
    if sum(math.prod(map(abs, spec["shape"])) for spec in inputs) > _MAX_SAMPLE_CELLS:
        return None
    tensors = {}
    for spec in inputs:
        value: object = _SAMPLE_CELLS.get(spec["datatype"], 0)
        for size in reversed(spec["shape"]):
            value = [value] * abs(size)  # -1 stands for any size.
        tensors[spec["name"]] = value
    return tensors[inputs[0]["name"]] if signature["layout"] == "rows" else tensors


def _has_chat_template(entry: ModelEntry) -> bool:
    config = _downloaded(entry, "tokenizer_config.json")
    with suppress(ValueError):  # The model has then failed to load, and says why.
        if config and json.loads(config.read_bytes()).get("chat_template"):
            return True
    return _downloaded(entry, "chat_template.jinja") is not None


def _downloaded(entry: ModelEntry, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    source = entry.manifest.source
    if (file := (entry.folder or Path()) / source / name).is_file():
        return file
    if not (hub_id := entry.spec().hub_id):
        return None
    cached = try_to_load_from_cache(hub_id, name, revision=source.partition("@")[2] or None)
    return Path(cached) if isinstance(cached, str) else None


def _task(entry: ModelEntry) -> str:
    is_pipeline = entry.manifest.runtime == "transformers"
    return str(entry.manifest.options.get("task")) if is_pipeline else entry.spec().acts_as
