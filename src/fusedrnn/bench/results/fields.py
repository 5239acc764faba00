"""Converts records to plain fields and back. The records' annotations say what each field may hold."""

import dataclasses
import math
import numbers
import reprlib
import sys
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

from fusedrnn.bench.results.records import Row, Run

FORMAT, VERSION = "fusedrnn results", 2
COMPUTED = ("median", "spread", "warning", "gflops", "share_of_peak")  # written, and never read
RECORDS: dict[str, type] = {"row": Row, "run": Run}
MOST_SAMPLES = 10_000
SHORTEST, LONGEST = 1e-12, 1e7  # seconds
LARGEST = 1e30

Fields: TypeAlias = dict[str, Any]
annotations = cache(get_type_hints)


def to_fields(record: Run | Row) -> Fields:
    """The record is checked as on reading, so that no file is written which cannot be read."""
    kind = "row" if isinstance(record, Row) else "run"
    stamp = {"record": kind, "format": FORMAT, "version": VERSION}
    record = from_fields(stamp | dataclasses.asdict(record))
    fields = stamp | dataclasses.asdict(record)
    if isinstance(record, Row):
        fields |= {name: getattr(record, name) for name in COMPUTED}
        if record.error is not None and not math.isfinite(record.error):
            fields["error"] = str(record.error)  # JSON has no number for it
    return fields


def from_fields(fields: object) -> Run | Row:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f"its format is not '{FORMAT}'")
    version = _checked(fields.get("version"), int, "version")
    if version > VERSION:
        raise ValueError(f"it is in version {version} of the format, and this fusedrnn reads {VERSION}: upgrade it")
    if version < 1:
        raise _unexpected("version", "at least 1", version)
    kind = _checked(fields.get("record"), Literal["run", "row"], "record")
    record: Run | Row = _built(RECORDS[kind], fields, "")
    if isinstance(record, Row) and (record.status == "ok") != bool(record.samples):
        raise ValueError(f"a row that is {record.status} must have {'no ' * bool(record.samples)}samples")
    return record


def _built(record: type, fields: Fields, prefix: str) -> Any:
    given = {}
    for field in dataclasses.fields(record):
        if fields.get(field.name) is not None:
            given[field.name] = _checked(fields[field.name], annotations(record)[field.name], prefix + field.name)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name} is missing")
    return record(**given)


def _checked(value: Any, kind: Any, name: str) -> Any:
    if kind is str:
        if not isinstance(value, str):
            raise _unexpected(name, "text", value)
        return value
    if kind is int:
        if not (_is_number(value) and 0 <= value <= LARGEST and value == int(value)):
            raise _unexpected(name, f"a whole number from 0 to {LARGEST:g}", value)
        return int(value)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        if value not in arguments:
            raise _unexpected(name, f"one of {', '.join(arguments)}", value)
        return value
    if origin is tuple:
        return _samples(value)
    if kind is float or origin is UnionType:
        return value if isinstance(value, str) and str in arguments else _number(value, name, int in arguments)
    if not isinstance(value, dict):
        raise _unexpected(name, "a JSON object", value)
    if origin is dict:
        return {key: _checked(item, arguments[1], f"{name}[{reprlib.repr(key)}]") for key, item in value.items()}
    return _built(kind, value, f"{name}.")


def _number(value: Any, name: str, may_be_whole: bool) -> float:
    if name == "error" and str(value) in ("inf", "-inf", "nan"):
        return float(value)
    if not (_is_number(value) and abs(value) < math.inf):
        raise _unexpected(name, "a finite number", value)
    value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if abs(value) > (sys.float_info.max if name == "error" else LARGEST):
        raise _unexpected(name, f"at most {LARGEST:g}", value)
    if name.endswith(("peak_gflops", "gigabytes_per_second")) and not (value == 0 or value >= 1 / LARGEST):
        raise _unexpected(name, "positive", value)
    return value if may_be_whole else float(value)


def _samples(value: Any) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) > MOST_SAMPLES:
        raise _unexpected("samples", f"a list of at most {MOST_SAMPLES:,} numbers", value)
    for sample in value:
        if not (_is_number(sample) and SHORTEST <= sample <= LONGEST):
            raise _unexpected("each of samples", f"from {SHORTEST:g} to {LONGEST:g} seconds", sample)
    return tuple(map(float, value))


def _is_number(value: object) -> bool:
    return type(value) in (float, int) or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def _unexpected(name: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
