"""The three parts of a corpus, as numbers."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.lm import text
from fusedrnn.lm.settings import Settings, UserError

END = "<eos>"  # the last target of a sentence, and its first input
END_ID, UNKNOWN_ID = 0, 1

_FEWEST_WORDS = 200
_HELD_OUT = 0.05  # of a single text, for validation and again for the test
_PART_NAMES = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}

Words = list[list[str]]
Sentence = NDArray[np.int32]  # ends with END_ID


class Corpus(NamedTuple):
    vocabulary: list[str]
    train: list[Sentence]
    valid: list[Sentence]
    test: list[Sentence]  # may be empty

    def digest(self) -> str:
        digest = hashlib.sha256("\n".join(self.vocabulary).encode(errors="surrogatepass"))
        for part in (self.train, self.valid):
            digest.update(b"".join(sentence.astype("<i4").tobytes() for sentence in part) + b"|")
        return digest.hexdigest()


def load(settings: Settings) -> Corpus:
    parts = _read_parts(settings)
    counts = Counter(word for sentence in parts[0] for word in sentence if word != text.UNKNOWN)
    common = [word for word, count in counts.most_common(settings.vocabulary - 2) if count >= settings.min_count]
    if not common:
        raise UserError(f"no word of the training text occurs {settings.min_count} times: lower --min-count")
    vocabulary = [END, text.UNKNOWN, *common]
    return Corpus(vocabulary, *(encode(part, vocabulary) for part in parts))


def encode(sentences: Iterable[Sequence[str]], vocabulary: Sequence[str]) -> list[Sentence]:
    numbers = {word: number for number, word in enumerate(vocabulary)}
    return [np.array([*(numbers.get(word, UNKNOWN_ID) for word in words), END_ID], np.int32) for words in sentences]


def _read_parts(settings: Settings) -> list[Words]:
    if settings.data is None:
        from pydoc_data.topics import topics

        return _hold_out(_sentences("\n".join(topics[name] for name in sorted(topics)), settings))
    path = Path(settings.data)
    if not path.is_dir():
        parts = _hold_out(_read(path, settings, _FEWEST_WORDS))
        _require(f"the part of {path} that is left for training", parts[0], _FEWEST_WORDS)
        return parts
    train, valid, test = (_find(path, part) for part in _PART_NAMES)
    if not (train and valid):
        part = "valid" if train else "train"
        raise UserError(f"{path} has no {part} file, such as {part}.txt or corpus.{part}.txt")
    if train in (valid, test) or valid == test:
        raise UserError(
            f"{valid if valid in (train, test) else train} must be named for only one of train, valid and test"
        )
    return [_read(train, settings, _FEWEST_WORDS), _read(valid, settings, 1), _read(test, settings, 1) if test else []]


def _find(folder: Path, part: str) -> Path | None:
    pattern = re.compile(rf"(?<![a-z])({_PART_NAMES[part]})(?![a-z])")
    visible = (
        path for path in folder.iterdir() if path.is_file() and path.name[0] not in ".~" and path.name[-1] != "~"
    )
    found = sorted(path for path in visible if pattern.search(path.name.lower()))
    if len(found) > 1:
        raise UserError(f"{folder} has more than one {part} file: {', '.join(path.name for path in found[:5])}")
    return found[0] if found else None


def _read(path: Path, settings: Settings, fewest: int) -> Words:
    sentences = _sentences(text.read(path, settings.encoding), settings)
    _require(str(path), sentences, fewest)
    return sentences


def _require(source: str, sentences: Words, fewest: int) -> None:
    if (count := sum(map(len, sentences))) < fewest:
        raise UserError(f"{source} has too little text: {count} words, and it needs at least {fewest}")


def _sentences(contents: str, settings: Settings) -> Words:
    """A sentence that is too long for every bucket is cut into several."""
    most = max(settings.buckets) - 1
    whole = text.sentences(contents, settings.sentences)
    return [sentence[start : start + most] for sentence in whole for start in range(0, len(sentence), most)]


def _hold_out(sentences: Words) -> list[Words]:
    count = max(1, round(_HELD_OUT * len(sentences)))
    if len(sentences) < 3:
        raise UserError(f"the text has too few sentences to hold some out: {len(sentences)}, and it needs at least 3")
    return [sentences[: -2 * count], sentences[-2 * count : -count], sentences[-count:]]
