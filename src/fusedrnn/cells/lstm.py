"""Long short-term memory. Its gates are input, forget, candidate and output, in PyTorch's order."""

from fusedrnn.cells.tracing import linear
from fusedrnn.jit.expressions import Expr, sigmoid, tanh


def lstm(x: Expr, h: Expr, c: Expr) -> tuple[Expr, Expr]:
    x_i, x_f, x_g, x_o = linear(x, "ih", gates=range(4))
    h_i, h_f, h_g, h_o = linear(h, "hh", gates=range(4))
    i = sigmoid(x_i + h_i)
    f = sigmoid(x_f + h_f)
    g = tanh(x_g + h_g)
    o = sigmoid(x_o + h_o)
    c = f * c + i * g
    return o * tanh(c), c


def lstm_projected(x: Expr, h: Expr, c: Expr) -> tuple[Expr, Expr]:
    wide, c = lstm(x, h, c)
    (h,) = linear(wide, "hr", projection=True)
    return h, c
