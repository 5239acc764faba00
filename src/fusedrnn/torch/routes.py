"""Chooses what runs a call: the kernels, directly or through the dispatcher, or PyTorch's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.torch import autograd, private, shortcut, unrolled
from fusedrnn.torch.bridge import DTYPES, bridge_for
from fusedrnn.torch.dynamo import never_traced
from fusedrnn.torch.modes import ALONE, OBSERVED, PLAIN, TRACED
from fusedrnn.torch.operators import needs_gradient
from fusedrnn.torch.options import RANDOM, Options

# From the inputs of shapes.py, lengths and the dropout probability, to its results
Route = Callable[[Options, list[Tensor], Tensor | None, float], Sequence[Tensor]]


def choose(options: Options, inputs: Sequence[Any], simple: bool, mode: str) -> Route | None:
    """A `simple` call has neither lengths nor dropout, and `mode` is one of modes.py.

    None stands for torch.nn's own `forward`.
    """
    if simple and mode == ALONE and (found := shortcut.find(options, inputs)):
        return found
    x = inputs[0]
    if unrolled.is_needed(inputs):
        return unrolled.route
    if not x.is_cpu or x.dtype not in DTYPES:
        return _fallback(options)
    if torch.is_autocast_enabled("cpu"):
        return _fallback(options) if _onednn_can_autocast() else unrolled.route
    if mode == TRACED:
        return _fallback(options) if torch.onnx.is_in_onnx_export() else _dispatched
    if mode == OBSERVED or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        return _fallback(options)
    for tensor in inputs:
        if type(tensor) not in PLAIN or not tensor.is_cpu or tensor.is_neg():
            return _fallback(options)
    return _direct


def torch_nn_would_fail(tensors: Sequence[Tensor]) -> bool:
    return unrolled.is_needed(tensors) or (torch.is_autocast_enabled("cpu") and not _onednn_can_autocast())


def _fallback(options: Options) -> Route | None:
    return None if options.is_plain else unrolled.route


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _onednn_can_autocast() -> bool:
    """If not, torch.nn.LSTM fails there."""
    if not torch.backends.mkldnn.is_available():
        return True
    return private.onednn_has("bf16" if torch.get_autocast_dtype("cpu") == torch.bfloat16 else "fp16")


def _seed(options: Options, dropout: float) -> Tensor | None:
    return torch.randint(2**63 - 1, (), device="cpu") if dropout or options.has(RANDOM) else None


@never_traced
def _direct(options: Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float) -> Any:
    bridge = bridge_for(options, inputs[0].dtype)
    if dropout or bridge.is_random or needs_gradient(inputs):
        # Autograd cannot save an inference tensor, and the caller may change x in place before backward.
        if inputs[0].is_inference() or not private.CAN_UNPACK_SINGLY:
            inputs[0] = inputs[0].clone()
        seed = _seed(options, dropout)
        return autograd.Eager.apply(bridge, lengths, seed, dropout, *inputs)  # type: ignore[no-untyped-call]
    results = bridge.infer(inputs, lengths)
    if lengths is None:
        shortcut.remember(bridge, inputs, results[0])
    return results


def _dispatched(options: Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float) -> Any:
    return torch.ops.fusedrnn.rnn(inputs, lengths, _seed(options, dropout), dropout, *options)
