"""Calls under autocast, and on float16 or bfloat16 tensors. They are computed in float32, and get torch.nn's types."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.jit.targets import host_target
from fusedrnn.torch import private
from fusedrnn.torch.options import RESETS, Options

HALVES = (torch.float16, torch.bfloat16)

# An LSTM's N * H * (I + H) from which oneDNN's bfloat16 should beat our float32, by CPU feature. From 2 million on, our
# lead over its float32 is under 1.3, and AVX512-BF16 doubles its rate. AMX at least quadruples it.
_LARGE_STEP = {"amx-bf16": 500_000, "avx512bf16": 2_000_000}
_LEAST_STEPS, _LEAST_BATCH = 8, 4  # with fewer, oneDNN's time goes on converting and reading the weights
# Widening this many weights takes as long as PyTorch loses on one token. No layer needs more tokens than the second.
_WEIGHTS_PER_TOKEN, _ENOUGH_TOKENS = 100_000, 32


def applies(x: Tensor) -> bool:
    """Autocast leaves float64 alone."""
    return x.dtype in HALVES or (x.dtype == torch.float32 and torch.is_autocast_enabled("cpu"))


def types_agree(options: Options, inputs: Sequence[Tensor]) -> bool:
    """Widening would hide a mixture of types that PyTorch refuses, or promotes in its own way."""
    autocast = torch.is_autocast_enabled("cpu")
    allowed = (torch.float32, torch.get_autocast_dtype("cpu")) if autocast else (inputs[0].dtype,)
    return all(tensor.dtype in allowed for tensor in (inputs[:-1] if options.has(RESETS) else inputs))


def why_pytorch_is_faster(options: Options, inputs: Sequence[Tensor], ragged: bool) -> str | None:
    """Returns None if it is not."""
    x, (width, hidden, *_) = inputs[0], options.sizes
    if not options.is_plain:
        return None
    if inputs[-1].dtype in HALVES:
        tokens, elements = x.shape[:-1].numel(), sum(tensor.numel() for tensor in inputs[1:])
        if tokens < min(elements // _WEIGHTS_PER_TOKEN, _ENOUGH_TOKENS):
            return "widening the weights to float32 would take longer than so short a call"
    if _low_type(x) == torch.bfloat16 and _goes_to_onednn(options, x, ragged):
        steps, batch, _ = x.shape
        if steps >= _LEAST_STEPS and batch >= _LEAST_BATCH:
            for feature, least in _LARGE_STEP.items():
                if batch * hidden * (width + hidden) >= least and host_target().has(feature):
                    return f"PyTorch's bfloat16 is faster for so large an LSTM on a CPU with {feature}"
    return None


def run(
    route: Callable[..., Any], options: Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float
) -> list[Any]:
    """Runs a float32 route. Weights that are float32 already stay themselves, so the steps of a loop share them."""
    autocast = torch.is_autocast_enabled("cpu")
    dtypes = _result_types(options, inputs, lengths) if autocast else [inputs[0].dtype]
    wide = [tensor.float() if tensor.dtype in HALVES else tensor for tensor in inputs]
    # A fast path that was recorded under autocast would be found under it again, and would skip the casts.
    torch.set_autocast_enabled("cpu", False)
    try:
        results = route(options, wide, lengths, dropout)
    finally:
        torch.set_autocast_enabled("cpu", autocast)
    return [
        result if result is None else result.to(dtypes[min(index, len(dtypes) - 1)])
        for index, result in enumerate(results)
    ]


def _result_types(options: Options, inputs: Sequence[Tensor], lengths: Tensor | None) -> list[torch.dtype]:
    """The types of y and of the results after it under autocast. The last one serves for all the rest.

    Matrix products have autocast's type. A state that is carried on without one keeps the type that it came in.
    """
    x, low, cell = inputs[0], torch.get_autocast_dtype("cpu"), options.cell.partition("|")[0]
    ragged = lengths is not None
    if lengths is not None and x.dim() == 2 and len(lengths.unique()) == 1:
        x, ragged = x[None], False  # PyTorch unpacks sequences of one length
    if cell in ("rnn_tanh", "rnn_relu") or _goes_to_onednn(options, x, ragged):
        return [low]
    if cell not in ("gru", "lstm", "lstm_projected"):
        return [x.dtype]
    (_, _, _, layers, directions), states = options.sizes, 1 if cell == "gru" else 2
    parameters = layers * directions * (2 + 2 * options.bias + (cell == "lstm_projected"))
    carried = inputs[states].dtype if len(inputs) - options.has(RESETS) > 1 + parameters else x.dtype
    return [low, low, carried, low, carried] if cell == "lstm_projected" else [carried]


def _low_type(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _goes_to_onednn(options: Options, x: Tensor, ragged: bool) -> bool:
    """Whether torch.nn would run the call as oneDNN's LSTM."""
    if options.cell != "lstm" or ragged or x.dim() != 3:
        return False
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if x.dtype == torch.float16 and torch.is_grad_enabled():
        return False
    return x.dtype == torch.float32 or private.onednn_has("bf16" if x.dtype == torch.bfloat16 else "fp16")
