"""The gated recurrent unit. Its gates are reset, update and candidate, in PyTorch's order."""

from typing import Any

from fusedrnn.cells.activations import Activation
from fusedrnn.cells.operations import layer_norm, linear, sigmoid, tanh, vector
from fusedrnn.cells.symbols import Symbol


def gru(x: Symbol, h: Symbol, *, gate: Activation = sigmoid, candidate: Activation = tanh) -> Any:
    x_r, x_z, x_n = linear(x, "ih", gates=3)
    h_r, h_z, h_n = linear(h, "hh", gates=3)
    r = gate(x_r + h_r)
    z = gate(x_z + h_z)
    n = candidate(x_n + r * h_n)
    return z * h + (1 - z) * n


def gru_reset_before(x: Symbol, h: Symbol, *, gate: Activation = sigmoid, candidate: Activation = tanh) -> Any:
    x_r, x_z, x_n = linear(x, "ih", gates=3)
    h_r, h_z = linear(h, "hh", gates=2)
    r = gate(x_r + h_r)
    z = gate(x_z + h_z)
    n = candidate(x_n + linear(r * h, "hh"))
    return z * h + (1 - z) * n


def layer_norm_gru(x: Symbol, h: Symbol, *, eps: float = 1e-5) -> Any:
    """After Ba, Kiros and Hinton (2016): in each matmul, the two gates are normalised apart from the candidate."""

    def normalised(value: Symbol, name: str) -> tuple[Symbol, Symbol]:
        matmul = linear(value, name, gates=3, bias=False)
        gain, shift = vector(f"gain_{name}", 3, initial=1), vector(f"shift_{name}", 3, initial=0)
        gates = layer_norm(matmul[:2], eps=eps) * gain[:2] + shift[:2]
        candidate = layer_norm(matmul[2], eps=eps) * gain[2] + shift[2]
        return gates, candidate

    (x_gates, x_n), (h_gates, h_n) = normalised(x, "ih"), normalised(h, "hh")
    r, z = sigmoid(x_gates + h_gates)
    return z * h + (1 - z) * tanh(x_n + r * h_n)
