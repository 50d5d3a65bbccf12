"""Real checkpoints for the text runtimes' tests, and a fixture that each of their files imports."""

from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache


def pretrained(name: str) -> Path:
    if isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        return Path(weights).parent
    files = ["*.json", "*.txt", "*.jinja", "*.model", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*"]))


@pytest.fixture(scope="module", autouse=True)
def one_thread() -> Iterator[None]:
    """On a busy machine, torch's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
