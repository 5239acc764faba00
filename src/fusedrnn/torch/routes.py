"""Chooses what runs a call: the kernels, directly or through the dispatcher, or PyTorch's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.torch import autograd, fast_path, loops, private, unrolled
from fusedrnn.torch.bridge import DTYPES, bridge_for
from fusedrnn.torch.modes import EAGER, OBSERVED, PLAIN, TRACED
from fusedrnn.torch.operators import needs_gradient
from fusedrnn.torch.options import RANDOM, Options
from fusedrnn.torch.private import never_traced

# A route takes the options, the inputs (see shapes.py), lengths and the dropout probability, and returns the results.
Route = Callable[[Options, list[Tensor], Tensor | None, float], Sequence[Tensor]]


def choose(options: Options, inputs: Sequence[Any], simple: bool, mode: str) -> Route | None:
    """Returns None for torch.nn's `forward`. A `simple` call has no lengths or dropout; `mode` is from modes.py."""
    if simple and mode == EAGER and (found := loops.find(options, inputs) or fast_path.find(options, inputs)):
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
    """torch.nn.LSTM fails under autocast where oneDNN lacks the dtype."""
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
        if loops.covers(bridge, inputs, lengths):
            return loops.run(bridge, inputs, dropout)
        seed = _seed(options, dropout)
        return autograd.Eager.apply(bridge, lengths, seed, dropout, *inputs)  # type: ignore[no-untyped-call]
    return fast_path.infer_and_cache(bridge, inputs, lengths)


def _dispatched(options: Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float) -> Any:
    return torch.ops.fusedrnn.rnn(inputs, lengths, _seed(options, dropout), dropout, *options)
