"""Tells whether a call's input and output are just like a pair that passed every check.

In Python those checks take longer than a small layer's step.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from fusedrnn.jit import python
from fusedrnn.jit.builder import Module
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import WORD, Int, Many, RawPointer, Record, Words, array_data, tuple_item
from fusedrnn.jit.targets import host_target
from fusedrnn.jit.values import INT, INT32, PTR, Value
from fusedrnn.runtime import system

_GUARD = python.BUILTIN._replace(name="guard")

# Fields of CPython's PyObject and NumPy's PyArrayObject
_TYPE = object.__basicsize__ - WORD
_DATA, _DIMENSIONS, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = (object.__basicsize__ + WORD * index for index in range(7))
_WRITEABLE = 0x400


class _Matrix(Record):
    rows = Int()
    columns = Int()
    row_stride = Int()
    column_stride = Int()
    start = Int()  # of its memory, from its first element
    end = Int()


class _Pattern(Record):
    ndarray = RawPointer()
    dtype = RawPointer()
    yes = RawPointer()
    no = RawPointer()
    add_reference = RawPointer()
    matrices = Many(_Matrix)


def guard_for(x: NDArray[Any], y: NDArray[Any]) -> Callable[[object, object], bool]:
    """True for plain matrices of these shapes, strides and dtype, that lie apart, and whose second can be written."""
    pattern = _Pattern.pack(
        ndarray=id(np.ndarray),
        dtype=id(np.dtype(x.dtype.name)),  # NumPy's own, which lives for ever
        yes=id(True),
        no=id(False),
        add_reference=system.function_address(python.ADD_REFERENCE.name, ctypes.pythonapi),
        matrices=[_described(x), _described(y)],
    )
    return partial(_guard(), np.array(pattern, np.int64))


def _described(matrix: NDArray[Any]) -> Words:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    start, end = (bound - matrix.ctypes.data for bound in byte_bounds(matrix))
    return _Matrix.pack(
        rows=rows, columns=columns, row_stride=row_stride, column_stride=column_stride, start=start, end=end
    )


@cache
def _guard() -> Callable[..., Any]:
    return python.builtin(_GUARD.name, Unit(_GUARD.name, host_target(), _define).address(_GUARD.name))


def _define(module: Module) -> None:
    with module.function(_GUARD) as code:
        _, arguments = code.arguments
        pattern = _Pattern(code, array_data(code, arguments, 0), arguments)

        def answer(result: Value) -> None:
            code.call(python.ADD_REFERENCE, result, at=pattern.add_reference)
            code.leave(result)

        def require(test: Value) -> None:
            with code.when(~test):
                answer(pattern.no)

        bounds = []
        for index in range(2):
            array, like = tuple_item(code, arguments, 1 + index), pattern.matrices[index]
            require(code.load(PTR, array + _TYPE).equals(pattern.ndarray))
            require(code.load(PTR, array + _DTYPE).equals(pattern.dtype))
            require(code.load(INT32, array + _DIMENSIONS).equals(2))
            for field, wanted in {
                _SHAPE: (like.rows, like.columns),
                _STRIDES: (like.row_stride, like.column_stride),
            }.items():
                first, second = (code.load(INT, code.load(PTR, array + field) + axis * WORD) for axis in range(2))
                require(first.equals(wanted[0]) & second.equals(wanted[1]))
            data = code.load(INT, array + _DATA)
            bounds.append((data + like.start, data + like.end))
        (x_start, x_end), (y_start, y_end) = bounds
        require((x_end <= y_start) | (y_end <= x_start))
        require((code.load(INT32, array + _FLAGS) & _WRITEABLE).differs(0))
        answer(pattern.yes)
