"""From a layer's options to its cell."""

import hashlib
from functools import cache
from typing import Any, NamedTuple

from fusedrnn.cells import EQUATIONS
from fusedrnn.cells.activations import ACTIVATIONS, Activation
from fusedrnn.cells.tracing import Cell, trace
from fusedrnn.jit.expressions import Expr, clamp, where_positive

_ROLES = {1: ["candidate"], 2: ["gate", "candidate"], 3: ["gate", "candidate", "squash"]}


class Variant(NamedTuple):
    """Of one direction. Its numbers are compiled in."""

    activations: tuple[tuple[Any, ...], ...]  # each a name, followed by its parameters
    clip: float | None
    peepholes: bool
    coupled: bool
    state_clip: tuple[float, float] | None
    state_clip_nan: bool


@cache
def cell_for(name: str, variant: Variant | None = None) -> Cell:
    if variant is None:
        return trace(name, EQUATIONS[name])
    options: dict[str, Any] = {
        role: _activation(variant.clip if role != "squash" else None, *choice)
        for role, choice in zip(_ROLES[len(variant.activations)], variant.activations, strict=True)
    }
    options |= {flag: True for flag in ("peepholes", "coupled") if getattr(variant, flag)}
    if variant.state_clip:
        options["limit"] = _limit(*variant.state_clip, variant.state_clip_nan)
    return trace(f"{name}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:24]}", EQUATIONS[name], **options)


def _activation(clip: float | None, name: str, *parameters: float) -> Activation:
    return lambda x: ACTIVATIONS[name](x if clip is None else clamp(x, -clip, clip), *parameters)


def _limit(low: float, high: float, nan_too: bool) -> Activation:
    def limit(c: Expr) -> Expr:
        return clamp(where_positive(low - c, low, c) if nan_too else c, low, high)

    return limit
