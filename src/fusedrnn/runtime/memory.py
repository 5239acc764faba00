"""Aligned memory, and scratch space that outlives a call so that the next one pays no page faults."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusedrnn.runtime.system import HUGE_PAGE, map_pages

Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 128  # two cache lines, which some CPUs fetch as a pair
# On small pages a buffer falls unevenly on the L2 cache's sets, and starts to miss at about half its size.
_HUGE_FROM = 512 << 10
_MOST_KEPT, _MOST_KEPT_OF_A_SIZE = 256 << 20, 8

# By size, in powers of two. A list's pop and append are atomic, so there is no lock for a fork to strand.
_spares: dict[int, list[Bytes]] = {1 << power: [] for power in range(12, _MOST_KEPT.bit_length())}


def allocate(size: int) -> Bytes:
    """Uninitialised bytes."""
    if size < _HUGE_FROM:
        alignment, memory = ALIGNMENT, np.empty(size + ALIGNMENT, np.uint8)
    else:
        try:
            alignment, memory = HUGE_PAGE, np.frombuffer(map_pages(size + 2 * HUGE_PAGE), np.uint8)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {size:,} bytes") from None
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


def take_scratch(size: int) -> Bytes:
    """At least `size` bytes. What it is rounded up by is never touched, and so costs only addresses."""
    if size > _MOST_KEPT:
        return allocate(size)
    size = max(1 << (size - 1).bit_length(), 1 << 12)
    try:
        return _spares[size].pop()
    except IndexError:
        return allocate(size)


def return_scratch(scratch: Bytes) -> None:
    spares = _spares.get(len(scratch))
    if spares is None or len(spares) >= _MOST_KEPT_OF_A_SIZE:
        return
    if (
        len(scratch) >= _HUGE_FROM
        and len(scratch) + sum(size * len(kept) for size, kept in _spares.items()) > _MOST_KEPT
    ):
        for kept in _spares.values():
            kept.clear()
    spares.append(scratch)


class Lease:
    """Scratch memory that is held for as long as this object lives."""

    __slots__ = ("memory",)

    def __init__(self, size: int) -> None:
        self.memory = take_scratch(size)

    def __del__(self, give_back: Callable[[Bytes], None] = return_scratch) -> None:
        with suppress(AttributeError, TypeError):  # it was never allocated, or the interpreter is shutting down
            give_back(self.memory)


class Arena:
    """Hands out offsets in a block that is allocated later."""

    def __init__(self) -> None:
        self.size = self.top = 0

    def reserve(self, size: int) -> int:
        offset = self.top
        self.top += -(-size // ALIGNMENT) * ALIGNMENT
        self.size = max(self.size, self.top)
        return offset

    def rewind(self, top: int) -> None:
        """Reuse everything that was reserved since `self.top` had this value."""
        self.top = top
