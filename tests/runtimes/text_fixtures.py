"""Real checkpoints for the text runtimes' tests, and a fixture that each of their files imports."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pytest
import torch

from celeriac_workers.sources import fetch


@cache
def pretrained(name: str) -> Path:
    # Embedders need the most files, and other models lack the extra ones.
    return fetch(name, Path(__file__).parent, "embedding").path


@pytest.fixture(scope="module", autouse=True)
def one_thread() -> Iterator[None]:
    """On a busy machine, torch's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
