"""Keeps the models that share a replica within its memory budget."""

import ctypes
import gc
import logging
import sys
from collections.abc import Iterable

import psutil

from celeriac_workers.replica.hosted import Hosted, HostedModel

log = logging.getLogger(__name__)


def is_past_cap(model: Hosted) -> bool:
    """Says so in the log, as the replica is then replaced."""
    cap = model.manifest.max_memory
    if not cap or _resident() <= cap:
        return False
    log.warning(
        "Replacing this replica: %s passed its max_memory of %s.", model.name, cap.human_readable()
    )
    return True


class Memory:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._sizes: dict[str, int] = {}
        self._latest_size = 0

    def has_room_for(self, model: HostedModel) -> bool:
        # The first model's size includes its library's, so it says little about the next one.
        guess = self._latest_size if len(self._sizes) > 1 else 0
        return _resident() + self._sizes.get(model.name, guess) <= self._budget

    def load(self, model: HostedModel, device: str, by_last_use: Iterable[HostedModel]) -> None:
        """Load a model, unloading the least recently used idle ones as the budget requires."""
        idle = [other for other in by_last_use if other.state == "ready" and not other.held]
        while idle and not self.has_room_for(model):
            _unload(idle.pop(0))
        before = _resident()
        model.load(device)
        # A runtime that has laid the weights out anew leaves the originals behind.
        _return_freed_memory()
        if model.state == "ready":
            self._sizes[model.name] = self._latest_size = max(0, _resident() - before)
        while idle and _resident() > self._budget:
            _unload(idle.pop(0))


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _unload(model: HostedModel) -> None:
    log.info("Unloading %s to stay within the memory budget.", model.name)
    model.unload()
    _return_freed_memory()


def _return_freed_memory() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    # glibc keeps freed pages unless it is asked to return them.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
