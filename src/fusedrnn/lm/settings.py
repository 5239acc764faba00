"""Everything that decides what a run computes. Each field is a flag of `fusedrnn lm train`."""

import math
import os
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

Mode = Literal["gru", "lstm", "rnn_tanh", "rnn_relu"]
Impl = Literal["fused", "torch", "unfused"]
Optimiser = Literal["adam", "sgd"]
Sentences = Literal["punctuation", "lines"]

_LONGEST_SENTENCE = 10_000
_RANGES = {
    "layers": (1, 256),
    "embedding": (1, 65_536),
    "hidden": (1, 65_536),
    "batch_size": (1, 1_000_000),
    "dropout": (0, 0.99),
    "epochs": (1, 1_000_000),
    "learning_rate": (1e-12, 1e6),
    "clip": (0, math.inf),
    "seed": (0, 2**63 - 1),
    "vocabulary": (3, 1_000_000),
    "min_count": (1, 2**63 - 1),
}


class UserError(Exception):
    """A mistake in a flag or a file, with a message that says how to mend it."""


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    data: str | None = None
    encoding: str | None = None
    sentences: Sentences = "punctuation"
    vocabulary: int = 10_000
    min_count: int = 2
    mode: Mode = "gru"
    impl: Impl = "fused"
    layers: int = 2
    embedding: int = 200
    hidden: int = 200
    batch_size: int = 32
    buckets: tuple[int, ...] = (10, 20, 30, 40, 50, 60)
    dropout: float = 0.2
    epochs: int = 6
    optimiser: Optimiser = "adam"
    learning_rate: float | None = None
    clip: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        """Checks every field, since they may come from a file."""
        for field in fields(self):
            value = getattr(self, field.name)
            if expected := _fault(field.name, field.type, value):
                raise UserError(f"{flag(field.name)} must be {expected}, got {value!r:.80}")

    @property
    def step_size(self) -> float:
        return self.learning_rate or {"adam": 0.002, "sgd": 1.0}[self.optimiser]


def _fault(name: str, kind: Any, value: Any) -> str | None:
    """Says what the value should have been, or returns None if it is valid."""
    if get_origin(kind) is Literal:
        return None if value in get_args(kind) else f"one of {', '.join(get_args(kind))}"
    if name == "buckets":
        valid = value and all(type(length) is int and 2 <= length <= _LONGEST_SENTENCE for length in value)
        return None if valid else f"lengths from 2 to {_LONGEST_SENTENCE}, with commas between them"
    if value is None and type(None) in get_args(kind):
        return None
    if name not in _RANGES:
        return None if _is_name(value) else "a name"
    least, most = _RANGES[name]
    is_number = (type(value) is int and value < 2**63) or (isinstance(value, float) and kind is not int)
    if is_number and least <= value <= most:
        return None
    return f"at least {least}" if most == math.inf else f"from {least} to {most}"


def _is_name(value: Any) -> bool:
    """Whether it is a string that the operating system can take."""
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False
