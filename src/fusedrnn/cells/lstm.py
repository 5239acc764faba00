"""Long short-term memory. Its gates are input, forget, candidate and output, in PyTorch's order."""

from typing import Any

from fusedrnn.cells.activations import Activation
from fusedrnn.cells.tracing import linear, vector
from fusedrnn.jit.expressions import Expr, sigmoid, tanh


def lstm(
    x: Expr,
    h: Expr,
    c: Expr,
    *,
    gate: Activation = sigmoid,
    candidate: Activation = tanh,
    squash: Activation = tanh,
    limit: Activation = lambda c: c,
    peepholes: bool = False,
    coupled: bool = False,
) -> tuple[Expr, Expr]:
    def peeping(total: Expr, name: str, c: Expr) -> Expr:
        return total + vector(name) * c if peepholes else total

    x_i, x_f, x_g, x_o = linear(x, "ih", gates=range(4))
    h_i, h_f, h_g, h_o = linear(h, "hh", gates=range(4))
    i = gate(peeping(x_i + h_i, "peephole_i", c))
    f = 1 - i if coupled else gate(peeping(x_f + h_f, "peephole_f", c))
    g = candidate(x_g + h_g)
    c = limit(f * c + i * g)
    o = gate(peeping(x_o + h_o, "peephole_o", c))
    return o * squash(c), c


def lstm_projected(x: Expr, h: Expr, c: Expr, **options: Any) -> tuple[Expr, Expr]:
    wide, c = lstm(x, h, c, **options)
    (h,) = linear(wide, "hr", projection=True)
    return h, c
