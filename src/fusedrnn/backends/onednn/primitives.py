"""oneDNN's descriptors and primitives as Python objects that free themselves."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from fusedrnn.backends.onednn.library import library
from fusedrnn.backends.protocol import Array
from fusedrnn.runtime.memory import return_scratch, take_scratch

# From dnnl_types.h
SRC, DST, WORKSPACE = 1, 17, 64
_SCRATCHPAD, _ANY_FORMAT, _USER_SCRATCHPAD, _QUERY_BY_ARGUMENT, _QUERY_NAME, _IN_ORDER = 80, 1, 1, 255, 8, 1
_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_ZERO_POINT, _BY_GATE_AND_UNIT = 128, 1 << 3 | 1 << 4
_Dimensions = ctypes.c_int64 * 12


class _Argument(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("memory", ctypes.c_void_p))


class _Owned:
    def __init__(self, kind: str, handle: ctypes.c_void_p) -> None:
        self._as_parameter_ = handle
        weakref.finalize(self, library().call, f"{kind}_destroy", handle).atexit = False


class Layout(_Owned):
    """A memory descriptor."""

    def __init__(self, handle: ctypes.c_void_p) -> None:
        super().__init__("memory_desc", handle)
        self.size: int = library().c.dnnl_memory_desc_get_size(self)

    def same_as(self, other: "Layout") -> bool:
        return bool(library().c.dnnl_memory_desc_equal(self, other))


def dense(shape: Sequence[int], order: Sequence[int] | None = None, dtype: str = "float32") -> Layout:
    """`order` lists the axes as they lie in memory, outermost first."""
    strides, extent = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], extent = extent, extent * shape[axis]
    arguments = (len(shape), _Dimensions(*shape), _TYPES[dtype], _Dimensions(*strides))
    return Layout(library().create("memory_desc", *arguments, how="_with_strides"))


def any_layout(shape: Sequence[int], dtype: str = "float32") -> Layout:
    """Leaves the layout for the primitive to choose."""
    return Layout(
        library().create("memory_desc", len(shape), _Dimensions(*shape), _TYPES[dtype], _ANY_FORMAT, how="_with_tag")
    )


class Scales(NamedTuple):
    """What an int8 recurrent layer's operands are multiplied by, before they are rounded."""

    data: float  # for x and h, which are then shifted to the middle of uint8
    weights: Array  # (G, H), for both matrices and both directions


class Primitive(_Owned):
    """Each run brings its own scratch memory, so any number of threads may share one."""

    def __init__(self, kind: str, *arguments: Any, scales: Scales | None = None) -> None:
        """Takes the arguments of dnnl_<kind>_primitive_desc_create, without the first and the last."""
        dnnl = library()
        attributes = _Owned("primitive_attr", dnnl.create("primitive_attr"))
        dnnl.call("primitive_attr_set_scratchpad_mode", attributes, _USER_SCRATCHPAD)
        if scales:
            data, weights = map(ctypes.c_float, (scales.data, _ZERO_POINT)), np.array(scales.weights, "f", order="C")
            dnnl.call("primitive_attr_set_rnn_data_qparams", attributes, *data)
            count = ctypes.c_int64(weights.size)
            dnnl.call("primitive_attr_set_rnn_weights_qparams", attributes, count, _BY_GATE_AND_UNIT, weights.ctypes)
        self.description = _Owned("primitive_desc", dnnl.create(f"{kind}_primitive_desc", *arguments, attributes))
        super().__init__("primitive", dnnl.create("primitive", self.description))
        self._layouts: dict[int, Layout] = {}

    def layout(self, argument: int) -> Layout:
        if argument not in self._layouts:
            dnnl, copy = library(), ctypes.c_void_p()
            found = dnnl.c.dnnl_primitive_desc_query_md(self.description, _QUERY_BY_ARGUMENT, argument)
            dnnl.call("memory_desc_clone", ctypes.byref(copy), ctypes.c_void_p(found))
            self._layouts[argument] = Layout(copy)
        return self._layouts[argument]

    @property
    def implementation(self) -> str:
        name = ctypes.c_char_p()
        library().call("primitive_desc_query", self.description, _QUERY_NAME, 0, ctypes.byref(name))
        return (name.value or b"").decode()

    def run(self, arrays: Mapping[int, Array]) -> None:
        with self.bound(arrays) as execute:
            execute()

    @contextmanager
    def bound(self, arrays: Mapping[int, Array]) -> Iterator[Callable[[], None]]:
        """Yields a function that runs on these arrays. Each must be in its argument's layout."""
        dnnl, scratch = library(), take_scratch(self.layout(_SCRATCHPAD).size)
        with ExitStack() as stack:
            stream = dnnl.create("stream", dnnl.engine, _IN_ORDER)
            stack.callback(dnnl.call, "stream_destroy", stream)
            arguments = []
            for number, array in {**arrays, _SCRATCHPAD: scratch}.items():
                layout = self.layout(number)
                if array.nbytes < layout.size or not array.flags.c_contiguous:
                    raise RuntimeError(f"oneDNN's argument {number} needs {layout.size} contiguous bytes")
                memory = dnnl.create("memory", layout, dnnl.engine, ctypes.c_void_p(array.ctypes.data))
                stack.callback(dnnl.call, "memory_destroy", memory)
                arguments.append(_Argument(number, memory))
            table = (_Argument * len(arguments))(*arguments)

            def execute() -> None:
                dnnl.call("primitive_execute", self, stream, len(table), table)
                dnnl.call("stream_wait", stream)

            yield execute
        return_scratch(scratch)


def reorder(source: Layout, result: Layout, scales: Scales | None = None) -> Primitive:
    return Primitive("reorder", source, library().engine, result, library().engine, scales=scales)
