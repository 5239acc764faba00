"""From a CSV file, however a spreadsheet saved it, to its header and rows. It knows nothing of shapes."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fusedrnn.bench.shapes.kinds import ShapeError
from fusedrnn.runtime.files import encoding_of

LARGEST_FILE = 2 << 20
MOST_ROWS = 10_000
MOST_COLUMNS = 256
MOST_TITLE_LINES = 100

_DELIMITERS = ",;\t|"
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods, then .xls
_INVISIBLE = dict.fromkeys([0xFEFF, 0x200B, 0x1A])  # byte order marks, zero-width spaces, the end of a DOS file


class Line(NamedTuple):
    number: int
    cells: list[str]  # stripped, and without the empty ones at the end


def plain_name(name: str) -> str:
    """The same for `filter_w`, `Filter W` and `filterW`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def read_table(path: Path, required: Sequence[str]) -> tuple[Line, list[Line]]:
    """The header, which is the first line to name all the `required` columns, and the rows below that are not blank."""
    lines = io.StringIO(_text_of(path), newline=None).readlines()
    start, delimiter = _find_header(lines, required)
    header, *rows = _split(lines, start, delimiter)
    return header, rows


def _text_of(path: Path) -> str:
    with open(path, "rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if data.startswith(_WORKBOOK_MARKS):
        raise ShapeError("this is a workbook or an archive: save the sheet as CSV")
    if len(data) > LARGEST_FILE:
        raise ShapeError(f"it is larger than {LARGEST_FILE >> 20} MiB, the most that is read")
    text = data.decode(encoding_of(data), errors="replace")  # a code page does no harm in a title or an unused column
    if "\0" in text:
        raise ShapeError("it has zero bytes, so it is not plain text: save it as CSV in UTF-8")
    return text.translate(_INVISIBLE)


def _find_header(lines: Sequence[str], required: Sequence[str]) -> tuple[int, str]:
    """Returns the header's index and its delimiter. Excel's `sep=;` counts as one more title line."""
    nearest, fewest_missing = 0, list(required)
    for index, line in enumerate(lines[: MOST_TITLE_LINES + 1]):
        for delimiter in _DELIMITERS:
            names = {plain_name(cell) for cell in line.split(delimiter, MOST_COLUMNS)}
            missing = [name for name in required if plain_name(name) not in names]
            if not missing:
                return index, delimiter
            if len(missing) < len(fewest_missing):
                nearest, fewest_missing = index + 1, missing
    advice = f"a header must name {', '.join(required)}, with commas, semicolons or tabs between columns"
    if nearest:
        raise ShapeError(f"line {nearest} has no column {', '.join(fewest_missing)}: {advice}")
    where = f" in the first {MOST_TITLE_LINES + 1} lines" * (len(lines) > MOST_TITLE_LINES + 1)
    raise ShapeError(f"there is no header{where}: {advice}")


def _split(lines: Sequence[str], start: int, delimiter: str) -> Iterator[Line]:
    # Strict, or else a quote left open would swallow the rows below it.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    number, count = start + 1, 0
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > MOST_COLUMNS:
                raise ShapeError(f"line {number} has more than {MOST_COLUMNS} columns, the most that are read")
            if cells:
                if count > MOST_ROWS:
                    raise ShapeError(f"it has more than {MOST_ROWS} rows, the most that are read")
                count += 1
                yield Line(number, cells)
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise ShapeError(f"line {number} is not valid CSV ({error}): check its quotes") from None
