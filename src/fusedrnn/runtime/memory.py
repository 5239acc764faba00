"""Aligned memory, and scratch space that outlives a call so that the next one pays no page faults."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusedrnn.runtime.system import HUGE_PAGE, map_pages

Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 128  # two cache lines, which some CPUs fetch as a pair
# On small pages a buffer falls unevenly on the L2 cache's sets, and starts to miss at about half its size.
_HUGE_FROM = 512 << 10
_MOST_KEPT = 128 << 20
_SPARES_KEPT = 8

_spares: list[Bytes] = []  # pop and append are atomic, so there is no lock for a fork or a signal to strand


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
    try:
        spare = _spares.pop()
    except IndexError:
        return allocate(size)
    return spare if len(spare) >= size else allocate(size)


def return_scratch(scratch: Bytes) -> None:
    if len(scratch) <= _MOST_KEPT and len(_spares) < _SPARES_KEPT:
        _spares.append(scratch)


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
