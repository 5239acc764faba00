"""Reads one field's value. A mistake raises `ShapeError`, to which the caller adds its place."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import partial

from fusedrnn.bench.shapes.kinds import CELLS, ShapeError

LARGEST_SIZE = 2**31 - 1
MOST_LAYERS = 4096
LONGEST_VALUE = 40

_DECIMAL = re.compile(r"[+-]?(?=[.,]?\d)\d*(?:[.,](?P<fraction>\d*))?(?:e(?P<exponent>[+-]?\d{1,3}))?", re.ASCII)
_THOUSANDS_OR_FRACTION = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?P<mark>[ ,.'_\N{RIGHT SINGLE QUOTATION MARK}])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]\d+)?"
)
_FLAGS = {"true": True, "t": True, "yes": True, "y": True, "false": False, "f": False, "no": False, "n": False}


def value_of(field: str, text: str) -> object:
    if len(text) > LONGEST_VALUE:
        raise ShapeError(f"{quoted(text)} is longer than {LONGEST_VALUE} characters")
    return _READERS.get(field, _whole)(unicodedata.normalize("NFKC", text).strip().lower())


def quoted(text: str) -> str:
    """Shortens text for a message, and escapes its control characters."""
    return repr(text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}...")


def _number(text: str) -> Decimal | None:
    """Takes a decimal point or a decimal comma."""
    return Decimal(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None


def _whole(text: str, least: int = 1, most: int = LARGEST_SIZE) -> int:
    if _THOUSANDS_OR_FRACTION.fullmatch(text):
        thousands, fraction = re.sub("[.,]", "", text), float(text.replace(",", "."))
        raise ShapeError(f"{quoted(text)} may mean {thousands} or {fraction:g}: write it with digits only")
    # A spreadsheet saves what it shows, and may show 16777217 as 1.68E+07.
    if (parts := _DECIMAL.fullmatch(text)) and 0 < len(parts["fraction"] or "") < int(parts["exponent"] or 0):
        raise ShapeError(f"{quoted(text)} may have been rounded: write all its digits")
    grouped = _GROUPED.fullmatch(text)
    number = _number(text.replace(grouped["mark"], "") if grouped else text)
    if number is None or not least <= number <= most or number != int(number):
        raise ShapeError(f"expected a whole number from {least} to {most}, got {quoted(text)}")
    return int(number)


def _flag(text: str) -> bool:
    flag = _FLAGS.get(text, _number(text))
    if flag not in (0, 1) or _THOUSANDS_OR_FRACTION.fullmatch(text):
        raise ShapeError(f"expected 0, 1, true or false, got {quoted(text)}")
    return bool(flag)


def _share(text: str) -> float:
    number = _number(text.removesuffix("%").rstrip())
    if number is None or not 0 <= (share := float(number / 100 if text.endswith("%") else number)) < 1:
        raise ShapeError(f"expected a share from 0 to below 1, such as 0.9 or 90%, got {quoted(text)}")
    return abs(share)  # not -0.0


def _cell(text: str) -> str:
    cell = "rnn_relu" if text == "vanilla" else re.sub("[ -]", "_", text)
    if cell not in CELLS:
        raise ShapeError(f"expected {', '.join(CELLS)} or vanilla, got {quoted(text)}")
    return cell


_READERS: dict[str, Callable[[str], object]] = {  # every other field is a size
    **dict.fromkeys(["a_t", "b_t"], _flag),
    **dict.fromkeys(["pad_w", "pad_h", "input"], partial(_whole, least=0)),
    "layers": partial(_whole, most=MOST_LAYERS),
    "directions": partial(_whole, most=2),
    "sparsity": _share,
    "cell": _cell,
}
