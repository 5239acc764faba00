"""Elman's plain recurrent cell."""

from fusedrnn.cells.activations import Activation
from fusedrnn.cells.tracing import linear
from fusedrnn.jit.expressions import Expr, relu, tanh


def rnn_tanh(x: Expr, h: Expr, *, candidate: Activation = tanh) -> tuple[Expr]:
    return (candidate(linear(x, "ih")[0] + linear(h, "hh")[0]),)


def rnn_relu(x: Expr, h: Expr, *, candidate: Activation = relu) -> tuple[Expr]:
    return rnn_tanh(x, h, candidate=candidate)
