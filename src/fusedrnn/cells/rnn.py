"""Elman's plain recurrent cell."""

from typing import Any

from fusedrnn.cells.activations import Activation
from fusedrnn.cells.operations import linear, tanh
from fusedrnn.cells.symbols import Symbol


def rnn(x: Symbol, h: Symbol, *, candidate: Activation = tanh) -> Any:
    return candidate(linear(x, "ih") + linear(h, "hh"))
