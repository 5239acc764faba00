"""Structs that Python fills in and generated code reads.

A `Record` subclass declares a struct. `SomeRecord.of(...)` gives its values as `Data`, which is an ordinary Python
tree: a pointer in it is a buffer's name and an offset, and a function is a `FunctionRef`. `link` turns such a tree
into one table of 64-bit words, and only then is anything compiled.

The table holds no buffer's address. It holds the buffer's number in the array of pointers that comes with each call,
so one table serves every call of a shape, from any thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.builder import Code
from fusedrnn.jit.library import FunctionRef
from fusedrnn.jit.values import INT, PTR, Operand, Value
from fusedrnn.runtime.memory import Arena

WORD = 8

R = TypeVar("R", bound="Record")
BufferName: TypeAlias = tuple[str, int | None]  # a name, and an index if it names a list of buffers


class Address(NamedTuple):
    """A place in one of a call's buffers, such as `Address("x")` or `Address("parameters", 3).plus(64)`."""

    buffer: str
    number: int | None = None
    offset: int = 0

    def plus(self, offset: int) -> Address:
        return Address(self.buffer, self.number, self.offset + offset)


class Buffer(Arena):
    """A named buffer whose space is handed out during planning. It is allocated later, with `size` bytes."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def allocate(self, size: int) -> Address:
        return Address(self.name, None, self.reserve(size))


class Data(NamedTuple):
    """The values of one record, by field."""

    kind: type[Record]
    fields: dict[str, Any]


class Linked(NamedTuple):
    words: NDArray[np.int64]
    buffers: list[BufferName]  # the order in which a call must pass them


class Record:
    """A subclass lists its fields. An instance is such a struct at an address, and reading a field emits a load."""

    words: ClassVar[int]
    _fields: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls) -> None:
        cls._fields = {name: field for name, field in vars(cls).items() if isinstance(field, Field)}
        cls.words = 0
        for field in cls._fields.values():
            field.offset = cls.words * WORD
            cls.words += field.words

    def __init__(self, code: Code, address: Value, buffers: Value) -> None:
        self.code, self.address, self.buffers = code, address, buffers

    @classmethod
    def of(cls, **values: Any) -> Data:
        """A field that the kernel will not use may be None, which makes it all zeros."""
        if values.keys() != cls._fields.keys():
            raise TypeError(f"{cls.__name__} has the fields {list(cls._fields)}, got {list(values)}")
        return Data(cls, values)

    @classmethod
    def word_of(cls, name: str) -> int:
        """The index of a field's first word."""
        return cls._fields[name].offset // WORD


class _Linker:
    def __init__(self, first_buffer: str) -> None:
        self.words: list[int] = []
        self.buffers: dict[BufferName, int] = {(first_buffer, None): 0}
        self.deferred: list[tuple[int, Sequence[Data] | NDArray[np.int64]]] = []  # each with its field's position

    def write(self, data: Data) -> None:
        for name, field in data.kind._fields.items():
            if (value := data.fields[name]) is None:
                self.words += [0] * field.words
            else:
                field.write(value, self)


def link(root: Data, first_buffer: str) -> Linked:
    """Lays out the records, and compiles the functions that they name. Unused pointers point at `first_buffer`."""
    linker = _Linker(first_buffer)
    linker.write(root)
    for position, elements in linker.deferred:  # writing an element may defer more
        linker.words[position] = (len(linker.words) - position) * WORD
        if isinstance(elements, np.ndarray):
            linker.words += elements.ravel().tolist()
        else:
            for element in elements:
                linker.write(element)
    return Linked(np.array(linker.words, np.int64), list(linker.buffers))


class Field:
    words = 1
    offset: int

    def write(self, value: Any, linker: _Linker) -> None:
        linker.words.append(value)


class Int(Field):
    def __get__(self, record: Record, owner: type) -> Value:
        return record.code.load(INT, record.address + self.offset)


class Flag(Int):
    def __get__(self, record: Record, owner: type) -> Value:
        return super().__get__(record, owner).not_equal(0)


class HostPointer(Field):
    """An address in this process, for a record that belongs to the CPython adapter and is no part of a plan."""

    def __get__(self, record: Record, owner: type) -> Value:
        return record.code.load(PTR, record.address + self.offset)


class Function(HostPointer):
    """A function pointer, given as a `FunctionRef`."""

    def write(self, value: FunctionRef, linker: _Linker) -> None:
        linker.words.append(value.address())


class Pointer(Field):
    """A pointer into one of the call's buffers, given as an `Address`."""

    words = 2

    def __get__(self, record: Record, owner: type) -> Value:
        code = record.code
        number, offset = (code.load(INT, record.address + (self.offset + i * WORD)) for i in range(2))
        return code.load(PTR, record.buffers + number * code.target.pointer_bytes) + offset

    def write(self, value: Address, linker: _Linker) -> None:
        linker.words += (linker.buffers.setdefault((value.buffer, value.number), len(linker.buffers)), value.offset)


class Nested(Field, Generic[R]):
    """Another record, stored in place."""

    def __init__(self, kind: type[R]) -> None:
        self.kind, self.words = kind, kind.words

    def __get__(self, record: Record, owner: type) -> R:
        return self.kind(record.code, record.address + self.offset, record.buffers)

    def write(self, value: Data, linker: _Linker) -> None:
        linker.write(value)


class _OutOfLine(Field):
    """A field whose contents are stored further on in the table. Its own word holds the distance."""

    def locate(self, record: Record) -> Value:
        here = record.address + self.offset
        return here + record.code.load(INT, here)

    def write(self, value: Any, linker: _Linker) -> None:
        linker.deferred.append((len(linker.words), [value] if isinstance(value, Data) else value))
        linker.words.append(0)


class Constant(_OutOfLine):
    """A pointer to constant data: an array of integers, or a record of any kind."""

    def __get__(self, record: Record, owner: type) -> Value:
        return self.locate(record)


class Many(_OutOfLine, Generic[R]):
    """A list of records of one kind."""

    def __init__(self, kind: type[R]) -> None:
        self.kind = kind

    def __get__(self, record: Record, owner: type) -> Elements[R]:
        return Elements(self.kind(record.code, self.locate(record), record.buffers))


class Elements(Generic[R]):
    def __init__(self, first: R) -> None:
        self._first = first

    def __getitem__(self, index: Operand) -> R:
        first = self._first
        return type(first)(first.code, first.address + index * (first.words * WORD), first.buffers)
