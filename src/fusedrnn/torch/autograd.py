"""The backward pass. It is fused, unless it must itself be differentiated, batched or observed: then it is unrolled."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fusedrnn.torch import modes, private, unrolled
from fusedrnn.torch.bridge import Bridge, is_valid, recording
from fusedrnn.torch.masks import Replayed
from fusedrnn.torch.options import Options


def save(
    ctx: Any,
    inputs: Sequence[Tensor],
    lengths: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    handle: Tensor,
    on_tape: Sequence[Sequence[int]] = (),
) -> None:
    """Autograd frees the handle, and with it the tape, and notices if an input is changed in place.

    `on_tape` has the shapes of x and the states, or by default of x alone.
    """
    ctx.save_for_backward(handle, lengths, seed, *inputs)
    ctx.set_materialize_grads(False)
    ctx.dropout, ctx.on_tape = dropout, on_tape or [inputs[0].shape]


def saved(ctx: Any, needs_x: bool) -> Sequence[Any]:
    """A tape has its own copy of x and the states, so that `x += layer(x)[0]` need not be an error."""
    try:
        return tuple(ctx.saved_tensors)
    except RuntimeError:
        if needs_x or not private.CAN_UNPACK_SINGLY:
            raise
        handle = (singly := private.saved_singly(ctx))[0]()
        if not (handle.is_floating_point() or is_valid(handle)):  # a loop's step saves the tape itself
            raise
    handle, lengths, seed, *rest = (unpack() for unpack in (*singly[:3], *singly[3 + len(ctx.on_tape) :]))
    return handle, lengths, seed, *(rest[0].new_empty(()).expand(shape) for shape in ctx.on_tape), *rest


def resolved(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Autograd may pass a tensor whose negation, or whose zeros, are only noted and not stored."""
    return [g.clone() if g is not None and (g.is_neg() or private.is_zero_tensor(g)) else g for g in grads]


def is_ordinary(grads: Sequence[Tensor | None]) -> bool:
    """A quick way to know that `resolved` would change nothing, and that `gradients` would take the fused pass."""
    has_any = False
    for gradient in grads:
        if gradient is not None:
            if type(gradient) is not Tensor or not private.has_storage(gradient):
                return False
            if gradient.is_neg() or private.is_zero_tensor(gradient):
                return False
            has_any = True
    return has_any and not torch.is_grad_enabled() and not private.any_dispatch_mode()


def gradients(
    ctx: Any,
    options: Options,
    fused: Callable[..., list[Tensor]],
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Returns each input's gradient, or None where it is not `wanted`. `fused` is called like `Bridge.backward`."""
    given = [gradient for gradient in grads if gradient is not None]
    if not given:
        return [None] * len(wanted)
    transformed = torch.is_grad_enabled() or not all(map(private.has_storage, given))  # double backward, or batched
    unfused = transformed or modes.dispatch_is_observed()
    handle, lengths, seed, *inputs = saved(ctx, needs_x=unfused)
    if unfused:
        masks = Replayed(options.stack(), recording(options, seed, ctx.dropout))
        found = iter(_unrolled_gradients(options, inputs, lengths, masks, grads, wanted))
    else:
        found = iter(fused(inputs, lengths, seed, ctx.dropout, handle, grads, wanted))
    return [next(found) if needed else None for needed in wanted]


def _unrolled_gradients(
    options: Options,
    inputs: Sequence[Tensor],
    lengths: Tensor | None,
    masks: Replayed,
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> Sequence[Tensor | None]:
    differentiable = torch.is_grad_enabled()
    # An observer is shown the backward pass, and not this repetition of the forward one.
    with torch.enable_grad(), private.without_dispatch_modes() if modes.dispatch_is_observed() else nullcontext():
        # One input may be another, or be computed from it. New nodes keep their gradients apart.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        results = unrolled.run(options, aliases, lengths, masks)
    pairs = [(y, dy) for y, dy in zip(results, grads, strict=True) if dy is not None and y.requires_grad]
    return torch.autograd.grad(
        [y for y, _ in pairs],
        [alias for alias, needed in zip(aliases, wanted, strict=True) if needed],
        [dy for _, dy in pairs],
        create_graph=differentiable,
        allow_unused=True,
    )


class Eager(torch.autograd.Function):
    """Does what the registered operator does, without the dispatcher, which costs more than a small layer."""

    @staticmethod
    def forward(
        ctx: Any, bridge: Bridge, lengths: Tensor | None, seed: Tensor | None, dropout: float, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        *results, handle = bridge.forward(inputs, lengths, seed, dropout)
        save(ctx, inputs, lengths, seed, dropout, handle, bridge.shapes_on_tape(handle))
        ctx.bridge = bridge
        return tuple(results)

    @staticmethod
    @private.never_traced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = gradients(ctx, ctx.bridge.options, ctx.bridge.backward, resolved(grads), ctx.needs_input_grad[4:])
        return None, None, None, None, *found
