"""The file formats: JSON Lines, and CSV or TSV. We write each record on one line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from fusedrnn.bench.results.fields import COMPUTED, RECORDS, Fields, annotations
from fusedrnn.bench.results.records import Row, Run

LONGEST_LINE = 2**20  # characters
MOST_COLUMNS = 256
_FIRST = ["record", "benchmark", "label", "problem", "mode", "precision", "part", "backend", "status", *COMPUTED]
# The version comes last, so that a line which has it is whole.
COLUMNS = list(dict.fromkeys([*_FIRST, *annotations(Row), *annotations(Run), "format", "version"]))

# Text that needs escaping: a formula, our own apostrophe, outer spaces, or what looks like a number or a date.
_UNSAFE = re.compile(r"""^[=+\-@'" ]| $|^[\d\W]+([eE][+-]?\d+)?$""")
# What would start a formula if the line were split at another separator.
_INNER_FORMULA = re.compile(r'([,;][ "\\]*)([=+\-@])')
_WHOLE = re.compile(r"\d+(\.00?)?|\d(\.\d+)?[eE]\+?\d+")  # but not 1.000, which may be a thousand


class JsonLines:
    def __init__(self) -> None:
        self.line = 0  # of the record that is being read
        self.kept: list[str] = []  # what a resumed file starts with

    def read(self, lines: list[str]) -> Iterator[object]:
        for self.line, text in enumerate(lines, 1):
            if text.strip():
                try:
                    fields = _from_json(text, "it")
                except ValueError:
                    if self.kept and not text.endswith("\n"):  # a crash cut the last line short
                        return
                    raise
                self.kept.append(text.rstrip() + "\n")
                yield fields

    def opening(self) -> str:
        return "".join(self.kept)

    def written(self, fields: Fields) -> str:
        return json.dumps(fields, allow_nan=False) + "\n"


class Table:
    """CSV or TSV. Once it has read a file, it writes with that file's separator and order of columns."""

    def __init__(self, separator: str) -> None:
        self.separator, self.columns = separator, COLUMNS
        self.line = 0
        self.kept: list[list[str]] = []

    def read(self, lines: list[str]) -> Iterator[object]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        names = self._read_heading(lines)
        above = self.line
        reader = csv.reader(lines[above:], delimiter=self.separator, skipinitialspace=True)
        for cells in reader:
            self.line = above + reader.line_num
            named = {name: cell.strip() for name, cell in zip(names, cells, strict=False)}
            if not any(named.values()) or named.get("record", "").lower() == "record":  # blank, or a heading again
                continue
            if self.kept and self.line == len(lines) and not lines[-1].endswith("\n") and not named.get("version"):
                return  # a crash cut the last line short
            if not named.get("version") or any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(f"its cells do not fit the heading's {len(names)} columns")
            others = [cell for name, cell in zip(names, cells, strict=False) if name != "version"]
            self.kept.append([*others, *[""] * (len(self.columns) - len(others) - 1), named["version"]])
            kinds = {"record": str, "format": str, "version": int}
            if record := RECORDS.get(named.get("record", "")):
                kinds |= annotations(record)
            yield {name: self._value(named[name], kind, name) for name, kind in kinds.items() if name in named}

    def opening(self) -> str:
        return "".join(map(self._joined, [self.columns, *self.kept]))

    def written(self, fields: Fields) -> str:
        return self._joined([_cell(fields.get(name)) for name in self.columns])

    def _read_heading(self, lines: list[str]) -> list[str]:
        for self.line, text in enumerate(lines[:20], 1):
            for separator in ",;\t":
                cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
                names = [_column(cell) for cell in cells]
                if {"record", "format", "version"} <= set(names):
                    if twice := [name for name in COLUMNS if names.count(name) > 1]:
                        raise ValueError(f"there are two columns named {twice[0]}")
                    columns = names + [name for name in COLUMNS if name not in names]
                    if len(columns) > MOST_COLUMNS:  # each row that is kept is as wide as the heading
                        raise ValueError(f"it is over the limit of {MOST_COLUMNS} columns")
                    self.separator, self.columns = separator, sorted(columns, key=lambda name: name == "version")
                    return names
        self.line = 1
        raise ValueError("it has no heading with the columns record, format and version, as fusedrnn's results have")

    def _value(self, cell: str, kind: Any, name: str) -> object:
        if not cell:
            return "" if kind is str and name != "device" else None
        if kind is str or name == "status":
            return _from_json(f'"{cell[1:]}"', f"{name}, after its apostrophe,") if cell.startswith("'") else cell
        if kind not in (int, float | None):
            return _from_json(cell, name)
        number = cell if self.separator == "," else cell.replace(",", ".")
        if kind is int and not _WHOLE.fullmatch(number):
            return cell
        try:
            return int(number) if number.isdecimal() else float(number)
        except ValueError:
            return cell  # it is refused with the other wrong types

    def _joined(self, cells: list[str]) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=self.separator, lineterminator="\n").writerow(cells)
        return text.getvalue()


def _column(heading: str) -> str:
    name = heading.strip().lower().replace(" ", "_")
    return name if name in COLUMNS else heading


def _cell(value: object) -> str:
    if value is None or value in ("", (), {}):
        return ""
    if isinstance(value, str) and value.isprintable() and not (_UNSAFE.search(value) or _INNER_FORMULA.search(value)):
        return value
    text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    if isinstance(value, str):
        text = "'" + re.sub(" $", r"\\u0020", text[1:-1])
    return _INNER_FORMULA.sub(lambda found: f"{found[1]}\\u{ord(found[2]):04x}", text)


def _from_json(text: str, name: str) -> object:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply: no field has more than 2 levels") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not JSON ({error.msg}: character {error.pos + 1})") from None
    except ValueError:
        raise ValueError(f"{name} has a number with too many digits") from None
