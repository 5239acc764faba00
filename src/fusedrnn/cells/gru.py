"""The gated recurrent unit. Its gates are reset, update and candidate, in PyTorch's order."""

from fusedrnn.cells.activations import Activation
from fusedrnn.cells.tracing import linear
from fusedrnn.jit.expressions import Expr, sigmoid, tanh


def gru(x: Expr, h: Expr, *, gate: Activation = sigmoid, candidate: Activation = tanh) -> tuple[Expr]:
    x_r, x_z, x_n = linear(x, "ih", gates=range(3))
    h_r, h_z, h_n = linear(h, "hh", gates=range(3))
    r = gate(x_r + h_r)
    z = gate(x_z + h_z)
    n = candidate(x_n + r * h_n)
    return (z * h + (1 - z) * n,)


def gru_reset_before(x: Expr, h: Expr, *, gate: Activation = sigmoid, candidate: Activation = tanh) -> tuple[Expr]:
    x_r, x_z, x_n = linear(x, "ih", gates=range(3))
    h_r, h_z = linear(h, "hh", gates=range(2))
    r = gate(x_r + h_r)
    z = gate(x_z + h_z)
    (h_n,) = linear(r * h, "hh", gates=range(2, 3))
    n = candidate(x_n + h_n)
    return (z * h + (1 - z) * n,)
