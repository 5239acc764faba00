"""Aligned memory, and scratch space that outlives a call so that the next one pays no page faults."""

from collections.abc import Sequence
from contextlib import suppress
from operator import mul
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusedrnn.runtime.system import HUGE_PAGE, map_pages, offer_back

Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 128  # two cache lines, which some CPUs fetch as a pair
# On small pages a buffer falls unevenly on the L2 cache's sets, and starts to miss at about half its size.
_HUGE_FROM = 512 << 10
_MOST_KEPT, _MOST_KEPT_IN_ALL = 256 << 20, 384 << 20  # of one scratch buffer or lease; of all returned leases
_MOST_SPARES = 8
_LEASED_FROM = 512 << 10

# A list's pop and append are atomic, so there is no lock for a fork or a signal to strand.
_spare_scratch: list[Bytes] = []
_spare_leases: dict[int, list[Bytes]] = {1 << power: [] for power in range(12, _MOST_KEPT.bit_length())}
_huge_lease: list[Bytes] = []  # the last one released of those too large to keep, whose pages are on offer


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
    """At least `size` bytes, for one call. A buffer that is too small is replaced, so one caller keeps only one."""
    try:
        spare = _spare_scratch.pop()
    except IndexError:
        return allocate(size)
    return spare if len(spare) >= size else allocate(size)


def return_scratch(scratch: Bytes) -> None:
    if len(scratch) <= _MOST_KEPT and len(_spare_scratch) < _MOST_SPARES:
        _spare_scratch.append(scratch)


class Lease:
    """Memory that is held for as long as this object lives, and is then kept for the next of about its size."""

    __slots__ = ("memory",)

    def __init__(self, size: int) -> None:
        rounded = max(1 << (size - 1).bit_length(), 1 << 12)  # the excess is never touched, and costs only addresses
        with suppress(IndexError):
            if len(spare := _spare_leases.get(rounded, _huge_lease).pop()) >= size:
                self.memory = spare
                return
            del spare
        self.memory = allocate(rounded if rounded in _spare_leases else size)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """An array made of a lease keeps it alive."""
        return self.memory.__array_interface__

    def __del__(self) -> None:
        if not hasattr(self, "memory") or _spare_leases is None:  # never allocated, or the interpreter is ending
            return
        spares = _spare_leases.get(len(self.memory))
        if spares is None:
            address = self.memory.__array_interface__["data"][0]
            if len(self.memory) > _MOST_KEPT and offer_back(address, len(self.memory)):
                _huge_lease[:] = [self.memory]
        elif len(spares) < _MOST_SPARES:
            if len(self.memory) + sum(map(mul, _spare_leases, map(len, _spare_leases.values()))) > _MOST_KEPT_IN_ALL:
                for kept in _spare_leases.values():
                    kept.clear()
            spares.append(self.memory)


def empty_like_each(arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """The large ones share a lease. From malloc they would often be fresh pages, whose faults cost more than a copy."""
    arena = Arena()
    offsets = [arena.reserve(array.nbytes) if array.nbytes >= _LEASED_FROM else None for array in arrays]
    block = np.asarray(Lease(arena.size)) if arena.size else None
    return [
        np.empty(array.shape, array.dtype) if offset is None else np.ndarray(array.shape, array.dtype, block, offset)
        for array, offset in zip(arrays, offsets, strict=True)
    ]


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
