"""From a file, however it was saved, to sentences of words."""

import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fusedrnn.lm.settings import Sentences, UserError
from fusedrnn.runtime.files import encoding_of

UNKNOWN = "<unk>"
LARGEST_FILE = 256 << 20

_STOPS = set(".!?\N{IDEOGRAPHIC FULL STOP}\N{DEVANAGARI DANDA}\N{ARABIC QUESTION MARK}")
_PLAIN_FORMS = {
    "\N{ZERO WIDTH NO-BREAK SPACE}": "",  # the byte order mark, also where files were joined
    "\N{SOFT HYPHEN}": "",
    "\N{ZERO WIDTH SPACE}": "",
    "\x1a": "",  # the end of a DOS file
    **dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    **dict.fromkeys("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '"'),
}


def read(path: Path, encoding: str | None) -> str:
    with open(path, "rb") as file:
        data = b"" if (size := path.stat().st_size) > LARGEST_FILE else file.read(LARGEST_FILE + 1)
    if max(size, len(data)) > LARGEST_FILE:
        raise UserError(f"{path} is larger than {LARGEST_FILE >> 20} MiB, the most that is read")
    encoding = encoding or encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path} is not {encoding.upper()} text: it has the byte 0x{data[error.start]:02x} in line {line}. "
            "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from None
    except (LookupError, ValueError):
        raise UserError(f"--encoding must name a text encoding, such as cp1252, got {encoding!r}") from None
    if "\0" in text:
        raise UserError(f"{path} is not plain text: it has zero bytes. If it is UTF-16, try --encoding utf-16-le")
    return text


def sentences(text: str, ending_at: Sentences) -> Iterator[list[str]]:
    """Words are in lower case. A punctuation mark, or a run of the same one, is a word too."""
    text = unicodedata.normalize("NFKC", text.translate(str.maketrans(_PLAIN_FORMS))).lower()
    # Not \w, which would cut words at their combining marks.
    marks = re.escape("".join(c for c in {"'", *text} if c != "_" and unicodedata.category(c)[0] in "PSC" and c > " "))
    letters = rf"[^\s\x00-\x1f{marks}]+"
    word = re.compile(rf"{UNKNOWN}|{letters}(?:(?:'|(?<=\d)[.,](?=\d)){letters})*|([{marks}])\1*")

    for part in text.splitlines() if ending_at == "lines" else [text]:
        sentence: list[str] = []
        for match in word.finditer(part):
            sentence.append(sys.intern(match[0]))
            if ending_at == "punctuation" and match[1] in _STOPS:
                yield sentence
                sentence = []
        if sentence:
            yield sentence
