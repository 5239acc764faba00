"""The user's own shapes, from a flag or from a file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from fusedrnn.bench.shapes.columns import ALWAYS_ZERO, LABEL, fields_by_plain_name, find_columns, required_fields
from fusedrnn.bench.shapes.kinds import ConvShape, RnnShape, ShapeError
from fusedrnn.bench.shapes.table import Line, plain_name, read_table
from fusedrnn.bench.shapes.values import quoted, value_of

LONGEST_LABEL = 200
LARGEST_PROBLEM = 1e28  # so that a result file can hold its counts of operations and bytes

_SUMS = ("total", "totals", "grandtotal", "sum")
_S = TypeVar("_S", bound=NamedTuple)
_NO_DEFAULTS: Mapping[str, object] = MappingProxyType({})


def from_text(kind: type[_S], text: str, defaults: Mapping[str, object] = _NO_DEFAULTS) -> _S:
    """Reads values in the order of the fields, then any by name: `1760,16,1760` or `1760,k=1760,n=16`."""
    fallbacks = _checked(defaults)
    with _at(f"the shape {quoted(text)}"):
        values = {}
        for field, given in _fields_in(kind, text).items():
            with _at(field):
                values[field] = value_of(field, given)
        return _build(kind, fallbacks | values)


def from_file(kind: type[_S], path: Path | str, defaults: Mapping[str, object] = _NO_DEFAULTS) -> list[tuple[str, _S]]:
    """The label and shape of each row of a CSV file. No two pairs are equal."""
    fallbacks = _checked(defaults)
    with _at(str(path)):
        header, rows = read_table(Path(path), required_fields(kind))
        with _at(f"line {header.number}"):
            columns = find_columns(kind, header.cells)
        if len(rows) > 2 and any(plain_name(cell) in _SUMS for cell in rows[-1].cells):
            raise ShapeError(f"line {rows[-1].number} looks like a sum of the rows above: remove or relabel it")
        found: dict[tuple[str, _S], None] = {}
        for row in rows:
            if row.cells == header.cells or _is_comment(row, columns):  # joined files repeat their header
                continue
            values = _values_in(row, columns, len(header.cells))
            label = values.pop(LABEL, f"line {row.number}")
            with _at(f"line {row.number}"):
                shape = _build(kind, fallbacks | values)
            while (label, shape) in found:  # results are told apart by these two
                label += f" (line {row.number})"
            found[label, shape] = None
        if not found:
            raise ShapeError(f"there are no shapes below the header in line {header.number}")
        return list(found)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        raise ShapeError(f"{place}: {error}") from None


def _checked(defaults: Mapping[str, object]) -> dict[str, Any]:
    values = {}
    for field, default in defaults.items():
        if default is not None:
            with _at(field):
                values[field] = value_of(field, str(default))
    return values


def _fields_in(kind: type[NamedTuple], text: str) -> dict[str, str]:
    known, order = fields_by_plain_name(kind), ",".join(kind._fields)
    given: dict[str, str] = {}
    named = False
    for position, part in enumerate(text.strip().removesuffix(",").split(",")):
        name, equals, value = part.rpartition("=")
        if equals:
            if plain_name(name) not in known:
                raise ShapeError(f"there is no field {quoted(name.strip())}: the fields are {order}")
            field, named = known[plain_name(name)], True
        elif named:
            raise ShapeError(f"{quoted(part)} needs a name, since it follows a value that has one")
        elif position >= len(kind._fields):
            raise ShapeError(f"it has too many values: the fields are {order}")
        else:
            field = kind._fields[position]
        if field in given:
            raise ShapeError(f"{field} is given twice")
        given[field] = value
    return given


def _is_comment(row: Line, columns: Mapping[str, int]) -> bool:
    """A label or a row's number may begin with # too, but then the shape follows it."""
    starts_with_field = any(index == 0 for field, index in columns.items() if field != LABEL)
    has_numbers = any(cell[:1].isdigit() for cell in row.cells[1:])
    return row.cells[0].startswith("#") and (starts_with_field or not has_numbers)


def _values_in(row: Line, columns: Mapping[str, int], width: int) -> dict[str, Any]:
    """Returns the value of each field whose cell is not empty."""
    if len(row.cells) > width:
        raise ShapeError(
            f"line {row.number}, column {len(row.cells)}: {quoted(row.cells[-1])} has no header. "
            "If a value has a comma in it, put it in quotes"
        )
    values = {}
    for field, index in columns.items():
        if index < len(row.cells) and (text := row.cells[index]):
            with _at(f"line {row.number}, column {field}"):
                values[field] = _label(text) if field == LABEL else value_of(field, text)
    return values


def _label(text: str) -> str:
    label = " ".join(text.split())
    if len(label) > LONGEST_LABEL:
        raise ShapeError(f"{quoted(label)} is longer than {LONGEST_LABEL} characters")
    if "\N{REPLACEMENT CHARACTER}" in label:
        raise ShapeError(f"{quoted(label)} is not UTF-8: save the file as CSV in UTF-8")
    if any(letter < " " or "\x7f" <= letter <= "\x9f" for letter in label):  # a terminal would obey them
        raise ShapeError(f"{quoted(label)} has a control character")
    return label


def _build(kind: type[_S], values: dict[str, Any]) -> _S:
    if missing := [field for field in required_fields(kind) if field not in values]:
        raise ShapeError(f"there is no value for {', '.join(missing)}")
    for field in ALWAYS_ZERO.get(kind, ()):
        if values.pop(field, False):
            raise ShapeError(f"{field} must be 0, since this benchmark has no transposed operands")
    shape = kind._make((kind._field_defaults | values)[field] for field in kind._fields)
    if isinstance(shape, ConvShape):
        _check_filter("w", shape.filter_w, shape.w + 2 * shape.pad_w)
        _check_filter("h", shape.filter_h, shape.h + 2 * shape.pad_h)
    if (volume := _volume(shape)) > LARGEST_PROBLEM:
        raise ShapeError(f"its sizes multiply to {volume:.1e}, and the limit is {LARGEST_PROBLEM:.0e}")
    return shape


def _volume(shape: Any) -> float:
    """Returns the product of a shape's sizes, or 0 for the kinds that have too few to reach the limit."""
    if isinstance(shape, ConvShape):
        pixels = (shape.w + 2 * shape.pad_w) * (shape.h + 2 * shape.pad_h)
        return pixels * shape.c * shape.n * shape.k * shape.filter_w * shape.filter_h
    if isinstance(shape, RnnShape):
        weights = shape.hidden * max(shape.hidden, shape.input) * shape.layers * shape.directions
        return weights * shape.batch * shape.timesteps
    return 0


def _check_filter(side: str, size: int, padded: int) -> None:
    if size > padded:
        raise ShapeError(f"filter_{side} is {size}, more than the {padded} of {side} with its padding")
