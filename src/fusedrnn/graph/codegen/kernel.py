"""What the code of every kind of kernel needs: its buffers, its constant data, and loops over lists of offsets."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusedrnn.graph.ir import Graph, Ids
from fusedrnn.jit.builder import Code
from fusedrnn.jit.values import INT, INT32, Value
from fusedrnn.kernels.primitives.panels import CACHE_LINE, Format


class ConstantData:
    """A model's weights and tables, in the order in which they are read."""

    def __init__(self) -> None:
        self.bytes = bytearray()
        self._starts: dict[bytes, int] = {}

    def add(self, array: NDArray[Any]) -> int:
        offset = len(self.bytes)
        self.bytes += array.tobytes() + bytes(-array.nbytes % CACHE_LINE)
        return offset

    def share(self, start: int) -> int:
        """Returns where one kernel's data, which was added last, now starts. It is dropped if an equal copy exists."""
        if (first := self._starts.setdefault(hashlib.sha256(self.bytes[start:]).digest(), start)) < start:
            del self.bytes[start:]
        return first


class KernelCode:
    """The body of one kernel's function.

    Its parameters say whether to go through its weights backwards, and where its constant data, its result and its
    operands are. No address is compiled in, so kernels that differ only in their weights share one function.
    """

    def __init__(self, code: Code, graph: Graph, format: Format, data: ConstantData, sources: Iterable[int]) -> None:
        self.code, self.graph, self.format, self._data, self._start = code, graph, format, data, len(data.bytes)
        self.backwards, self._constants, self.result, *buffers = code.arguments
        self.buffers: Mapping[int, Value] = dict(zip(sources, buffers, strict=True))
        self.scalar, self._known = format.scalar, dict[bytes, int]()

    def constant(self, array: NDArray[Any]) -> Value:
        """The address of a copy of the array."""
        if (contents := array.tobytes()) not in self._known:
            self._known[contents] = self._data.add(array) - self._start
        return self._constants + self._known[contents]

    def loop(self, count: int) -> Iterable[Value]:
        return self.code.do_range(0, count, 1) if count > 1 else [self.code.constant(0)][:count]

    def at(self, base: Value, offsets: Ids, index: Value) -> Value:
        """The address of the element at `offsets[index]`. It is computed if the offsets are evenly spaced."""
        first, distances = base + self.scalar.size * int(offsets[0]), self.scalar.size * (offsets - offsets[0])
        if (step := even_step(distances)) is not None:
            return first + index * step if step else first
        return first + self.code.load(INT32, self.constant(distances.astype(np.int32)) + index * 4).resize(INT)


def even_step(offsets: Ids) -> int | None:
    """The distance between neighbours along the last axis, if that is always the same."""
    gaps = np.diff(offsets).ravel()
    return 0 if not gaps.size else int(gaps[0]) if (gaps == gaps[0]).all() else None


def period_of(most: int, *lists: Ids) -> int:
    """The longest run, of at most that many, whose spacing repeats through each list of offsets."""

    def repeats(offsets: Ids, length: int) -> bool:
        runs = offsets.reshape(-1, length)
        return bool((runs - runs[:, :1] == runs[0] - runs[0, 0]).all())

    lengths = (length for length in range(max(most, 1), 0, -1) if len(lists[0]) % length == 0)
    return next(length for length in lengths if all(repeats(offsets, length) for offsets in lists))
