"""Tables of 64-bit words that Python fills in and generated code reads.

A record never holds the address of a caller's array. It names a *slot* in the tuple of arrays that comes with
each call, and generated code takes the data pointer from the array object, as NumPy's `PyArray_DATA` does. So
one table serves every call of a shape, from any thread, and Python spends no time on addresses.
Memory that is not NumPy's can stand in the tuple as `memory_at(address)`, which has its pointer in the same place.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from fusedrnn.jit.builder import Code
from fusedrnn.jit.values import INT, PTR, Operand, Value

WORD = 8
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
PYTHON_LAYOUT = (_TUPLE_ITEMS, _ARRAY_DATA)  # compiled in, so it belongs in the cache's key

memory_at = ctypes.c_char.from_address

R = TypeVar("R", bound="Record")


class Address(NamedTuple):
    slot: int
    offset: int = 0

    def plus(self, offset: int) -> Address:
        return Address(self.slot, self.offset + offset)


def tuple_item(code: Code, arrays: Value, slot: Operand) -> Value:
    return code.load(PTR, arrays + (_TUPLE_ITEMS + slot * WORD))


def array_data(code: Code, arrays: Value, slot: Operand) -> Value:
    return code.load(PTR, tuple_item(code, arrays, slot) + _ARRAY_DATA)


class Field:
    words = 1
    offset: int


class Record:
    """A subclass lists its fields. `pack` gives the words, and an instance emits a load for each field read."""

    words: ClassVar[int]
    _fields: ClassVar[dict[str, Field]]

    def __init_subclass__(cls) -> None:
        cls._fields = {name: field for name, field in vars(cls).items() if isinstance(field, Field)}
        cls.words = 0
        for field in cls._fields.values():
            field.offset = cls.words * WORD
            cls.words += field.words

    def __init__(self, code: Code, address: Value, arrays: Value) -> None:
        self.code, self.address, self.arrays = code, address, arrays

    @classmethod
    def blank(cls) -> Words:
        """For a record that will not be used."""
        return [0] * cls.words

    @classmethod
    def word_of(cls, name: str) -> int:
        """Where that field begins."""
        return cls._fields[name].offset // WORD

    @classmethod
    def pack(cls, **values: Any) -> list[int]:
        if values.keys() != cls._fields.keys():
            raise TypeError(f"{cls.__name__} has the fields {list(cls._fields)}, got {list(values)}")
        head: list[int] = []
        tail: list[int] = []
        for name, field in cls._fields.items():
            if isinstance(field, Int):
                head.append(values[name])
            elif isinstance(field, Many):
                head.append((cls.words + len(tail)) * WORD)
                for element in values[name]:
                    tail += element
            else:
                head += values[name]
        return head + tail


class Int(Field):
    def __get__(self, record: Record, owner: type) -> Value:
        return record.code.load(INT, record.address + self.offset)


class Flag(Int):
    def __get__(self, record: Record, owner: type) -> Value:
        return super().__get__(record, owner).differs(0)


class RawPointer(Int):
    """An address that is fixed for as long as the record lives."""

    def __get__(self, record: Record, owner: type) -> Value:
        return record.code.load(PTR, record.address + self.offset)


class Pointer(Field):
    """Packed from an `Address`."""

    words = 2

    def __get__(self, record: Record, owner: type) -> Value:
        slot, offset = (record.code.load(INT, record.address + (self.offset + i * WORD)) for i in range(2))
        return array_data(record.code, record.arrays, slot) + offset


class Nested(Field, Generic[R]):
    """Another record, which may not have a `Many` of its own. The same goes for the elements of a `Many`."""

    def __init__(self, kind: type[R]) -> None:
        self.kind, self.words = kind, kind.words

    def __get__(self, record: Record, owner: type) -> R:
        return self.kind(record.code, record.address + self.offset, record.arrays)


class Many(Field, Generic[R]):
    """A list of records, kept after the fixed fields."""

    def __init__(self, kind: type[R]) -> None:
        self.kind = kind

    def __get__(self, record: Record, owner: type) -> Elements[R]:
        first = record.address + record.code.load(INT, record.address + self.offset)
        return Elements(self.kind(record.code, first, record.arrays))


class Elements(Generic[R]):
    def __init__(self, first: R) -> None:
        self._first = first

    def __getitem__(self, index: Operand) -> R:
        first = self._first
        return type(first)(first.code, first.address + index * (first.words * WORD), first.arrays)


Words = Sequence[int]
