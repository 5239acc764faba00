"""Long short-term memory. Its gates are input, forget, candidate and output, in PyTorch's order."""

from typing import Any

from fusedrnn.cells.activations import Activation
from fusedrnn.cells.operations import exp, layer_norm, linear, maximum, sigmoid, softplus, switch, tanh, vector, where
from fusedrnn.cells.symbols import Symbol


def lstm(
    x: Symbol,
    h: Symbol,
    c: Symbol,
    *,
    gate: Activation = sigmoid,
    candidate: Activation = tanh,
    squash: Activation = tanh,
    limit: Activation = lambda c: c,
    peepholes: bool = False,
    coupled: bool = False,
) -> tuple[Symbol, Symbol]:
    def with_peephole(total: Symbol, name: str, c: Symbol) -> Symbol:
        return total + vector(name) * c if switch("peepholes", peepholes) else total

    i, f, g, o = linear(x, "ih", gates=4) + linear(h, "hh", gates=4)
    i = gate(with_peephole(i, "peephole_i", c))
    f = 1 - i if switch("coupled", coupled) else gate(with_peephole(f, "peephole_f", c))
    c = limit(f * c + i * candidate(g))
    return gate(with_peephole(o, "peephole_o", c)) * squash(c), c


def lstm_projected(x: Symbol, h: Symbol, c: Symbol, **options: Any) -> tuple[Symbol, Symbol]:
    wide, c = lstm(x, h, c, **options)
    return linear(wide, "hr", bias=False, projection=True), c


def layer_norm_lstm(x: Symbol, h: Symbol, c: Symbol, *, eps: float = 1e-5) -> tuple[Symbol, Symbol]:
    """As in Ba, Kiros and Hinton (2016), with its three biases of the gates as one."""
    from_x = layer_norm(linear(x, "ih", gates=4, bias=False), eps=eps) * vector("gain_ih", 4, initial=1)
    from_h = layer_norm(linear(h, "hh", gates=4, bias=False), eps=eps) * vector("gain_hh", 4, initial=1)
    i, f, g, o = from_x + from_h + vector("shift", 4, initial=0)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(layer_norm(c, eps=eps) * vector("gain_c", initial=1) + vector("shift_c", initial=0)), c


def slstm(
    x: Symbol, h: Symbol, c: Symbol, n: Symbol, m: Symbol, *, exponential_forget: bool = False
) -> tuple[Symbol, ...]:
    """From xLSTM (Beck and others, 2024), with one head. n normalises c, and both are kept divided by e^m."""
    i, f, z, o = linear(x, "ih", gates=4) + linear(h, "hh", gates=4)
    log_f = f if switch("exponential_forget", exponential_forget) else -softplus(-f)
    kept = m + log_f  # the logarithm of the old memory's weight
    m = where(n > 0, maximum(kept, i), i)  # an empty memory has no say, or n could underflow to 0
    i, f = exp(i - m), exp(where(n > 0, kept - m, 0))
    c = f * c + i * tanh(z)
    n = f * n + i
    return sigmoid(o) * c / n, c, n, m
