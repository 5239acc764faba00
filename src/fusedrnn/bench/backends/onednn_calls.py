"""oneDNN's primitives as calls on memory that was bound once, with the reorders that they need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from fusedrnn.backends.onednn.primitives import DST, SRC, Layout, Primitive, Scales, any_layout, dense, reorder
from fusedrnn.bench.checking import Array
from fusedrnn.runtime.memory import allocate


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    layout: Layout
    memory: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: str, order: Sequence[int] | None = None) -> "Tensor":
        """`order` lists the axes as they lie in memory, outermost first."""
        layout = dense(shape, order, dtype)
        (memory := allocate(layout.size)).fill(0)
        return cls(shape, dtype, layout, memory)

    @classmethod
    def of(cls, values: Array, dtype: str, order: Sequence[int] | None = None) -> "Tensor":
        (tensor := cls.zeros(values.shape, dtype, order)).write(values)
        return tensor

    @property
    def free(self) -> Layout:
        """The layout that leaves the choice to a primitive."""
        return any_layout(self.shape, self.dtype)

    def write(self, values: Array) -> None:
        source = dense(self.shape, dtype=values.dtype.name)
        reorder(source, self.layout).run({SRC: np.ascontiguousarray(values), DST: self.memory})

    def read(self) -> Array:
        values = np.empty(self.shape, "int32" if self.dtype == "int32" else "float32")
        reorder(self.layout, dense(self.shape, dtype=values.dtype.name)).run({SRC: self.memory, DST: values})
        return values

    def packed(self, layout: Layout, scales: Scales | None = None) -> "Tensor":
        """Returns a copy in a primitive's own layout, for a constant, whose reorder is not timed."""
        memory = allocate(layout.size)
        reorder(self.layout, layout, scales).run({SRC: self.memory, DST: memory})
        return self._replace(layout=layout, memory=memory)


class Call:
    """Primitives that run in order. They stay bound until `resources` is closed."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources, self._steps = resources, list[Callable[[], None]]()

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def add(
        self,
        primitive: Primitive,
        inputs: Mapping[int, Tensor],
        results: Mapping[int, Tensor],
        sums: Collection[int] = (),
        scales: Scales | None = None,
    ) -> None:
        """The primitive adds to the results in `sums`, so they are cleared first. `scales` quantise an input."""
        tensors = {**inputs, **results}
        reordered = [number for number, each in tensors.items() if not each.layout.same_as(primitive.layout(number))]
        arrays = {number: tensor.memory for number, tensor in tensors.items()}
        arrays |= {number: allocate(primitive.layout(number).size) for number in reordered}
        for number in inputs.keys() & reordered:
            step = reorder(inputs[number].layout, primitive.layout(number), scales)
            self._bind(step, {SRC: inputs[number].memory, DST: arrays[number]})
        self._steps += [partial(arrays[number].fill, 0) for number in sums]
        self._bind(primitive, arrays)
        for number in results.keys() & reordered:
            step = reorder(primitive.layout(number), results[number].layout)
            self._bind(step, {SRC: arrays[number], DST: results[number].memory})

    def _bind(self, primitive: Primitive, arrays: Mapping[int, Array]) -> None:
        self._steps.append(self._resources.enter_context(primitive.bound(arrays)))
