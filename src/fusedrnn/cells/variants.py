"""The built-in cells, and the program that each has under a layer's options."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from fusedrnn.cells.activations import ACTIVATIONS, Activation
from fusedrnn.cells.gru import gru, gru_reset_before
from fusedrnn.cells.lstm import lstm, lstm_projected
from fusedrnn.cells.operations import clamp, where_positive
from fusedrnn.cells.program import Program
from fusedrnn.cells.rnn import rnn
from fusedrnn.cells.symbols import Symbol
from fusedrnn.cells.tracing import trace


class Builtin(NamedTuple):
    """A cell that every back end knows. Only those that need its program trace `equations`."""

    text: str  # its name in files and in PyTorch's operators
    kind: Literal["gru", "lstm", "rnn"]
    equations: Callable[..., Any]
    activations: tuple[str, ...]  # the usual ones, in the order of `_ROLES`
    projects: bool = False


GRU = Builtin("gru", "gru", gru, ("sigmoid", "tanh"))
GRU_RESET_BEFORE = Builtin("gru_reset_before", "gru", gru_reset_before, GRU.activations)
LSTM = Builtin("lstm", "lstm", lstm, ("sigmoid", "tanh", "tanh"))
LSTM_PROJECTED = Builtin("lstm_projected", "lstm", lstm_projected, LSTM.activations, projects=True)
RNN_TANH, RNN_RELU = Builtin("rnn_tanh", "rnn", rnn, ("tanh",)), Builtin("rnn_relu", "rnn", rnn, ("relu",))
BUILTINS = {cell.text: cell for cell in (GRU, GRU_RESET_BEFORE, LSTM, LSTM_PROJECTED, RNN_TANH, RNN_RELU)}
RNNS = {"tanh": RNN_TANH, "relu": RNN_RELU}  # by nonlinearity
_ROLES = {1: ["candidate"], 2: ["gate", "candidate"], 3: ["gate", "candidate", "squash"]}


class Variant(NamedTuple):
    """The options that change one direction's equations. Their numbers are compiled in."""

    activations: tuple[tuple[Any, ...], ...]  # each a name, followed by its parameters
    clip: float | None = None
    peepholes: bool = False
    coupled: bool = False
    state_clip: tuple[float, float] | None = None
    state_clip_nan: bool = False


@cache
def program_for(cell: Builtin, variant: Variant) -> Program:
    options: dict[str, Any] = {
        role: _activation(variant.clip if role != "squash" else None, *choice)
        for role, choice in zip(_ROLES[len(variant.activations)], variant.activations, strict=True)
    }
    options |= {flag: True for flag in ("peepholes", "coupled") if getattr(variant, flag)}
    if variant.state_clip:
        options["limit"] = _limit(*variant.state_clip, variant.state_clip_nan)
    return trace(partial(cell.equations, **options))


def _activation(clip: float | None, name: str, *parameters: float) -> Activation:
    return lambda x: ACTIVATIONS[name](x if clip is None else clamp(x, -clip, clip), *parameters)


def _limit(low: float, high: float, nan_too: bool) -> Activation:
    def limit(c: Symbol) -> Any:
        return clamp(where_positive(low - c, low, c) if nan_too else c, low, high)

    return limit
