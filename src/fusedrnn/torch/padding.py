"""Adds `lengths` to torch.nn's own `forward`, which needs a PackedSequence for that, and refuses empty sequences."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fusedrnn.torch import shapes


def through_packing(
    forward: Callable[..., Any], x: Tensor, state: Sequence[Tensor], lengths: Tensor
) -> Sequence[Tensor]:
    """x and y are (T, N, width)."""
    hx = None if not state else state[0] if len(state) == 1 else tuple(state)
    if not torch.jit.is_tracing() and not torch.compiler.is_compiling():  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        shapes.checked_lengths(lengths, x)
    running = (lengths > 0).to(x.device)[:, None]
    packed = pack_padded_sequence(torch.where(running, x, 0), lengths.clamp(min=1), enforce_sorted=False)
    output, last = forward(packed, hx)
    y = pad_packed_sequence(output)[0]
    y = torch.cat([y, y.new_zeros(x.shape[0] - y.shape[0], y.shape[1], y.shape[2])])
    final = last if isinstance(last, tuple) else (last,)
    return [
        torch.where(running, y, 0),
        *(torch.where(running, s, state[i] if state else 0) for i, s in enumerate(final)),
    ]
