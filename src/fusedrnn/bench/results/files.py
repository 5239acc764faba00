"""Result files: reading one, and writing one as its rows come."""

import codecs
import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path

from fusedrnn.bench.results.fields import from_fields, to_fields
from fusedrnn.bench.results.layouts import LONGEST_LINE, JsonLines, Table
from fusedrnn.bench.results.records import Results, Row, Run
from fusedrnn.runtime.files import encoding_of, write_atomically

MOST_BYTES = 128 * 2**20
MOST_LINES = 200_000


class ResultFileError(ValueError):
    """A fault in a result file. The message names the file, and the line if there is one."""


def read(path: Path) -> Results:
    return _read(path, _layout(path))


class Writer:
    """Nothing is written before `start`, so a mistake is found before a file is touched or a benchmark run."""

    def __init__(self, path: Path, resume: bool = False, overwrite: bool = False) -> None:
        self._path, self._layout = path, _layout(path)
        self.earlier = Results([], [])
        if resume and overwrite:
            raise ResultFileError("--resume keeps a file and --overwrite replaces it: give one of them")
        if not path.parent.is_dir():
            raise ResultFileError(f"{path}: there is no folder {path.parent}")
        if path.exists() and not path.is_file():
            raise ResultFileError(f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}")
        if path.exists() and not (resume or overwrite):
            raise ResultFileError(f"{path} exists: --resume goes on with it, and --overwrite replaces it")
        if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise ResultFileError(f"{path}: there is no permission to write it")
        if resume and path.exists() and path.stat().st_size:
            self.earlier = _read(path, self._layout)

    def start(self, run: Run) -> None:
        """What was whole in a resumed file is kept, with any fields that we do not know."""
        write_atomically(self._path, (self._layout.opening() + self._line(run)).encode())

    def add(self, rows: Sequence[Row]) -> None:
        contents = "".join(map(self._line, rows)).encode()
        with open(self._path, "ab") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())

    def _line(self, record: Run | Row) -> str:
        try:
            return _within_limit(self._layout.written(to_fields(record)))
        except ValueError as error:
            raise ResultFileError(f"{self._path}: a record cannot be written: {error}") from None


def _layout(path: Path) -> JsonLines | Table:
    match path.suffix.lower():
        case ".jsonl":
            return JsonLines()
        case ".csv":
            return Table(",")
        case ".tsv":
            return Table("\t")
    raise ResultFileError(f"{path}: a result file's name must end in .jsonl, .csv or .tsv")


def _read(path: Path, layout: JsonLines | Table) -> Results:
    lines = _lines(path)
    try:
        for layout.line, text in enumerate(lines, 1):
            _within_limit(text)
        records = [from_fields(fields) for fields in layout.read(lines)]
    except (ValueError, csv.Error) as error:
        raise ResultFileError(f"{path}, line {layout.line}: {error}") from None
    if not records:
        raise ResultFileError(f"{path} holds no results")
    return Results([run for run in records if isinstance(run, Run)], [row for row in records if isinstance(row, Row)])


def _lines(path: Path) -> list[str]:
    try:
        with open(path, "rb") as file:
            contents = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ResultFileError(f"{path}: {error.strerror}") from None
    if len(contents) > MOST_BYTES or max(contents.count(b"\n"), contents.count(b"\r")) > MOST_LINES:
        raise ResultFileError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB or {MOST_LINES:,} lines")
    try:  # this decoder holds back a last character that is torn
        text = codecs.getincrementaldecoder(encoding_of(contents))().decode(contents)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ResultFileError(f"{path}, line {line}: it is not UTF-8; save the file in that encoding") from None
    if not text:
        raise ResultFileError(f"{path} is empty")
    return list(io.StringIO(text, newline=None))


def _within_limit(line: str) -> str:
    if len(line) > LONGEST_LINE:
        raise ValueError(f"it is over the limit of {LONGEST_LINE:,} characters")
    return line
