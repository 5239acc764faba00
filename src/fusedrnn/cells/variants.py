"""From a built-in layer's options to its program."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from fusedrnn.cells.activations import ACTIVATIONS, Activation
from fusedrnn.cells.gru import gru, gru_reset_before
from fusedrnn.cells.lstm import lstm, lstm_projected
from fusedrnn.cells.operations import clamp, where_positive
from fusedrnn.cells.program import Program
from fusedrnn.cells.rnn import rnn
from fusedrnn.cells.symbols import Symbol
from fusedrnn.cells.tracing import trace

EQUATIONS: dict[str, Callable[..., Any]] = {
    "gru": gru,
    "gru_reset_before": gru_reset_before,
    "lstm": lstm,
    "lstm_projected": lstm_projected,
    "rnn_tanh": rnn,
    "rnn_relu": rnn,  # the variant has its activation
}
_ROLES = {1: ["candidate"], 2: ["gate", "candidate"], 3: ["gate", "candidate", "squash"]}


class Variant(NamedTuple):
    """Of one direction. Its numbers are compiled in."""

    activations: tuple[tuple[Any, ...], ...]  # each a name, followed by its parameters
    clip: float | None = None
    peepholes: bool = False
    coupled: bool = False
    state_clip: tuple[float, float] | None = None
    state_clip_nan: bool = False


@cache
def program_for(name: str, variant: Variant) -> Program:
    options: dict[str, Any] = {
        role: _activation(variant.clip if role != "squash" else None, *choice)
        for role, choice in zip(_ROLES[len(variant.activations)], variant.activations, strict=True)
    }
    options |= {flag: True for flag in ("peepholes", "coupled") if getattr(variant, flag)}
    if variant.state_clip:
        options["limit"] = _limit(*variant.state_clip, variant.state_clip_nan)
    return trace(partial(EQUATIONS[name], **options))


def _activation(clip: float | None, name: str, *parameters: float) -> Activation:
    return lambda x: ACTIVATIONS[name](x if clip is None else clamp(x, -clip, clip), *parameters)


def _limit(low: float, high: float, nan_too: bool) -> Activation:
    def limit(c: Symbol) -> Any:
        return clamp(where_positive(low - c, low, c) if nan_too else c, low, high)

    return limit
