"""Inference without a second round of checks, for a call whose tensors are like an earlier one's.

A single step of a small layer takes less time than asking each of its tensors, from Python, what it is.
"""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from fusedrnn.backends.native import NativeEngine
from fusedrnn.torch import private
from fusedrnn.torch.bridge import Bridge, threads
from fusedrnn.torch.dynamo import never_traced
from fusedrnn.torch.options import Options
from fusedrnn.torch.shapes import InputError

_MOST_KEPT = 1024


class Shortcut:
    """A route. The guard compares types, dtypes, sizes, strides and dispatch keys, which cover autocast and devices."""

    def __init__(self, bridge: Bridge, engine: NativeEngine, inputs: Sequence[Tensor], y: Tensor) -> None:
        self.matches = private.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self.requires_grad = any(tensor.requires_grad for tensor in inputs)
        call, x_array, y_array = bridge.check(inputs, None), bridge.sequence(inputs[0]), bridge.sequence(y)
        self._shapes, self._first_parameter = call.results, call.first_parameter
        self._run = engine.inference_like(threads(), x_array, y_array, call.first_parameter > 1)

    @never_traced
    def __call__(self, options: Options, inputs: list[Tensor], *_: Any) -> list[Tensor]:
        results = list(starmap(inputs[0].new_empty, self._shapes))
        given, made = list(map(Tensor.data_ptr, inputs)), list(map(Tensor.data_ptr, results))
        if 0 in given:
            raise InputError("a tensor has no memory: its storage was freed")
        first = self._first_parameter
        self._run(x=given[0], y=made[0], initial=given[1:first], final=made[1:], parameters=given[first:])
        return results


Shortcuts = dict[tuple[object, ...], Shortcut]
_shortcuts: Shortcuts = {}  # of all live modules; each frozen one has its own


def find(options: Options, inputs: Sequence[Tensor], kept: Shortcuts = _shortcuts) -> Shortcut | None:
    if type(inputs[0]) is not Tensor or private.dual_level() >= 0:
        return None
    found = kept.get((options, inputs[0].shape, len(inputs), threads()))
    return found if found and found.matches(*inputs) and not (found.requires_grad and torch.is_grad_enabled()) else None


def remember(bridge: Bridge, inputs: Sequence[Tensor], y: Tensor, kept: Shortcuts = _shortcuts) -> None:
    if private.TensorGuards is None or bridge.has_extras or not isinstance(bridge.engine, NativeEngine):
        return
    if y.numel() and all(tensor.is_contiguous() for tensor in inputs[1:]):
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        kept[bridge.options, inputs[0].shape, len(inputs), threads()] = Shortcut(bridge, bridge.engine, inputs, y)
