"""The gated recurrent unit. Its gates are reset, update and candidate, in PyTorch's order."""

from fusedrnn.cells.tracing import linear
from fusedrnn.jit.expressions import Expr, sigmoid, tanh


def gru(x: Expr, h: Expr) -> tuple[Expr]:
    x_r, x_z, x_n = linear(x, "ih", gates=range(3))
    h_r, h_z, h_n = linear(h, "hh", gates=range(3))
    r = sigmoid(x_r + h_r)
    z = sigmoid(x_z + h_z)
    n = tanh(x_n + r * h_n)
    return (z * h + (1 - z) * n,)


def gru_reset_before(x: Expr, h: Expr) -> tuple[Expr]:
    x_r, x_z, x_n = linear(x, "ih", gates=range(3))
    h_r, h_z = linear(h, "hh", gates=range(2))
    r = sigmoid(x_r + h_r)
    z = sigmoid(x_z + h_z)
    (h_n,) = linear(r * h, "hh", gates=range(2, 3))
    n = tanh(x_n + h_n)
    return (z * h + (1 - z) * n,)
