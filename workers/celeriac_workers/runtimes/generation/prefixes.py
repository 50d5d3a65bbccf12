"""Finds the slots of a prefix that an earlier job of the same caller has computed.

Callers share nothing, since the time that a prompt takes would tell one what another has sent.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

BLOCK_TOKENS = 16


@dataclass(eq=False, slots=True)
class Block:
    key: Hashable
    """The block before it, or else the caller, and its own tokens."""
    slots: list[int]
    users: int = 1


class Prefixes:
    def __init__(self) -> None:
        self._blocks: dict[Hashable, Block] = {}
        # Least recently used first. A block comes after every block that continues it.
        self._unused: dict[Block, None] = {}

    @property
    def unused_slots(self) -> int:
        return BLOCK_TOKENS * len(self._unused)

    def acquire(self, caller: str | None, tokens: Sequence[int]) -> list[Block]:
        """The blocks of the longest known prefix."""
        held: list[Block] = []
        while block := self._blocks.get(_next_key(caller, held, tokens)):
            block.users += 1
            self._unused.pop(block, None)
            held.append(block)
        return held

    def publish(
        self, caller: str | None, held: list[Block], tokens: Sequence[int], slots: Sequence[int]
    ) -> None:
        """Make blocks of the `slots` that follow those of `held`, and add them to it."""
        while (start := BLOCK_TOKENS * len(held)) + BLOCK_TOKENS <= min(len(tokens), len(slots)):
            key = _next_key(caller, held, tokens)
            if key in self._blocks:
                return
            held.append(Block(key, list(slots[start : start + BLOCK_TOKENS])))
            self._blocks[key] = held[-1]

    def release(self, held: Sequence[Block]) -> None:
        for block in reversed(held):
            block.users -= 1
            if not block.users:
                self._unused[block] = None

    def evict(self, count: int) -> list[int]:
        """Forget unused blocks until they give `count` slots, or none is left."""
        slots: list[int] = []
        while self._unused and len(slots) < count:
            block = next(iter(self._unused))
            del self._unused[block], self._blocks[block.key]
            slots += block.slots
        return slots


def _next_key(caller: str | None, held: Sequence[Block], tokens: Sequence[int]) -> Hashable:
    start = BLOCK_TOKENS * len(held)
    return held[-1] if held else caller, tuple(tokens[start : start + BLOCK_TOKENS])
