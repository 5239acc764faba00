"""The one layout that every kernel works on.

A matrix is cut into *panels*, each one vector wide, and a panel's rows follow one another in memory:

        panel 0     panel 1     panel 2
      +---------+ +---------+ +---------+
      | 0 1 2 3 | | 4 5 6 7 | | 8 9 . . |   row 0         . is padding, and always 0
      | 0 1 2 3 | | 4 5 6 7 | | 8 9 . . |   row 1
      +---------+ +---------+ +---------+
      ^ base      ^ base + stride

Any run of rows of any run of panels is again such a matrix, so micro-kernels and threads can cut anywhere. Within a
register tile every row is at a constant offset. The equations' results need no repacking for the next matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module
from fusedrnn.jit.library import FunctionRef, Library
from fusedrnn.jit.records import Buffer, Data, Int, Pointer, Record
from fusedrnn.jit.targets import Target
from fusedrnn.jit.values import FLOATS, Operand, Type, Value
from fusedrnn.kernels.parallel.scheduler import invocation, task_function
from fusedrnn.runtime.memory import Arena

CACHE_LINE = 64


class Format(NamedTuple):
    """The CPU and the element type, on which every kernel is specialised."""

    target: Target
    dtype: str

    @property
    def scalar(self) -> Type:
        return FLOATS[self.dtype]

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.scalar.size

    @property
    def vector(self) -> Type:
        return Type(self.scalar.element, self.lanes)

    @property
    def suffix(self) -> str:
        return f"{self.scalar.suffix}_{self.target.name}"

    def panels(self, columns: int) -> int:
        return -(-columns // self.lanes)

    def padded(self, columns: int) -> int:
        return self.panels(columns) * self.lanes

    def stride(self, rows: int) -> int:
        return odd_cache_lines(rows * self.target.vector_bytes)

    def all_panels(self, columns: Value) -> Span:
        return up_to(columns.ceil_div(self.lanes))

    def columns_in(self, panels: Span, width: Value) -> Span:
        """The columns of a matrix of that width that lie in those panels."""
        return Span(panels.begin * self.lanes, (panels.end * self.lanes).minimum(width))

    def library(self, name: str, define: Callable[[Module, Format], None], *needs: Library) -> Library:
        """A library that is specialised on this format alone."""
        return Library(f"{name}_{self.suffix}", self.target, lambda module: define(module, self), needs)

    def task(self, name: str, emit: Callable[[Code, Format], None], *needs: Library) -> FunctionRef:
        """A task's function that is specialised on this format."""
        return task_function(f"{name}_{self.suffix}", self.target, lambda code: emit(code, self), *needs)


def odd_cache_lines(size: int) -> int:
    """Rounds up to an odd number of cache lines, so that neighbouring panels do not fight over one cache set."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


class Span(NamedTuple):
    """A half-open range of rows, panels or steps."""

    begin: Value
    end: Value

    @property
    def length(self) -> Value:
        return self.end - self.begin

    def times(self, factor: int) -> Span:
        return Span(self.begin * factor, self.end * factor)

    def part(self, index: Value, parts: Value) -> Span:
        """One of `parts` near-equal pieces."""
        return Span(*(self.begin + self.length * edge // parts for edge in (index, index + 1)))

    def pieces(self, code: Code, size: Value) -> Iterator[Span]:
        """Loops over pieces of that size, of which the last may be shorter."""
        for begin in code.range(*self, size):
            yield Span(begin, (begin + size).minimum(self.end))


def up_to(count: Value) -> Span:
    return Span(count.like(0), count)


class Panels(NamedTuple):
    """A matrix in panels, as generated code sees it."""

    base: Value
    stride: Value

    def from_panel(self, panel: Operand) -> Panels:
        return Panels(self.base + self.stride * panel, self.stride)

    def from_row(self, row: Operand, format: Format) -> Panels:
        return self.plus(row * format.target.vector_bytes)

    def plus(self, offset: Operand) -> Panels:
        return Panels(self.base + offset, self.stride)


def select_panels(test: Value, if_true: Panels, if_false: Panels) -> Panels:
    return Panels(*map(test.select, if_true, if_false))


class PanelBuffer(Record):
    """A matrix in panels in one of the call's buffers."""

    base = Pointer()
    stride = Int()

    @property
    def panels(self) -> Panels:
        return Panels(self.base, self.stride)


def panel_buffer(format: Format, buffer: Buffer, rows: int, panels: int) -> Data:
    stride = format.stride(rows)
    return PanelBuffer.of(base=buffer.allocate(panels * stride), stride=stride)


class WorkspacePanels(Record):
    """A matrix in panels in the running thread's workspace."""

    offset = Int()
    stride = Int()

    @property
    def panels(self) -> Panels:
        return Panels(invocation(self.code).workspace + self.offset, self.stride)


def workspace_panels(format: Format, workspace: Arena, rows: int, panels: int, compact: bool = False) -> Data:
    """Reserves a matrix. Unless it is `compact`, it has room for the extra rows that matmuls and transposes touch."""
    stride = format.stride(rows + format.lanes * (not compact))
    return WorkspacePanels.of(offset=workspace.reserve(panels * stride), stride=stride)
