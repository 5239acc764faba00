"""Elman's plain recurrent cell."""

from fusedrnn.cells.tracing import linear
from fusedrnn.jit.expressions import Expr, relu, tanh


def rnn_tanh(x: Expr, h: Expr) -> tuple[Expr]:
    return (tanh(linear(x, "ih")[0] + linear(h, "hh")[0]),)


def rnn_relu(x: Expr, h: Expr) -> tuple[Expr]:
    return (relu(linear(x, "ih")[0] + linear(h, "hh")[0]),)
