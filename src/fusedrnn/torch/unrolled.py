"""The layers as a loop of PyTorch's elementary operators, which every transform can see through.

PyTorch's own recurrent operators will not do: they have no rule for `vmap`, its LSTM has none for forward-mode
derivatives, and they cannot be given the dropout masks that a fused pass used.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import linear

from fusedrnn.backends.protocol import Stack
from fusedrnn.layers import checks
from fusedrnn.torch import shapes

Dropout = Callable[[Tensor, int], Tensor]  # of a layer's input, given the layer's number


def is_needed(inputs: Sequence[Tensor]) -> bool:
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in inputs)


def route(options: shapes.Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float) -> list[Tensor]:
    shapes.check(options.stack(), inputs, lengths, mixed=torch.is_autocast_enabled(inputs[0].device.type))
    if lengths is not None and not torch.compiler.is_compiling():
        values = torch.func.debug_unwrap(lengths)  # under vmap, those of every sample
        checks.lengths(values.flatten().tolist(), len(inputs[0]), values.numel())
    return run(options.stack(), inputs, lengths, lambda x, _: torch.nn.functional.dropout(x, dropout))


def run(stack: Stack, inputs: Sequence[Tensor], lengths: Tensor | None, dropout: Dropout) -> list[Tensor]:
    """Takes and returns what `Bridge.infer` does."""
    y_shape, *state_shapes = shapes.result_shapes(stack, inputs[0].shape, None if lengths is None else len(lengths))
    x, state, parameters = shapes.split(stack, inputs)
    lanes, batch = stack.layers * stack.directions, state_shapes[0][-2]
    initial = [
        tensor.reshape(lanes, batch, tensor.shape[-1]) for tensor in state or [x.new_zeros(s) for s in state_shapes]
    ]

    running = tokens = None
    if lengths is not None:
        lengths = lengths.to(x.device)
        running = torch.arange(len(x) if x.dim() == 3 else int(lengths[0]), device=x.device)[:, None] < lengths
        if x.dim() == 2:
            tokens, x = running.flatten().nonzero()[:, 0], x[running.flatten().cumsum(0).view_as(running) - 1]
        running = running[..., None]
        x = torch.where(running, x, 0)
    elif x.dim() == 2:
        x = x[None]

    weights: list[dict[str, Tensor]] = [{} for _ in range(lanes)]
    for parameter, tensor in zip(stack.parameters(), parameters, strict=True):
        weights[parameter.layer * stack.directions + parameter.direction][parameter.kind] = tensor

    final = []
    for layer in range(stack.layers):
        x, halves = dropout(x, layer) if layer else x, []
        for direction in range(stack.directions):
            lane = layer * stack.directions + direction
            states = [tensor[lane] for tensor in initial]
            half, states = _direction(stack.cell, weights[lane], x, states, running, reverse=direction == 1)
            halves.append(half)
            final.append(states)
        x = torch.cat(halves, dim=2)

    y = x.reshape(y_shape) if tokens is None else x.flatten(0, 1)[tokens]
    return [y, *(torch.stack([lane[i] for lane in final]).reshape(shape) for i, shape in enumerate(state_shapes))]


def _direction(
    cell: str, weights: dict[str, Tensor], x: Tensor, states: list[Tensor], running: Tensor | None, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    steps, outputs = list(enumerate(linear(x, weights["weight_ih"], weights.get("bias_ih")))), []
    for time, from_x in steps[::-1] if reverse else steps:
        new = _step(cell, weights, from_x, states)
        if running is not None:
            new = [torch.where(running[time], after, before) for after, before in zip(new, states, strict=True)]
        states = new
        outputs.append(states[0])
    y = torch.stack(outputs[::-1] if reverse else outputs) if outputs else states[0][None][:0]
    return y if running is None else torch.where(running, y, 0), states


def _step(cell: str, weights: dict[str, Tensor], from_x: Tensor, states: list[Tensor]) -> list[Tensor]:
    from_h = linear(states[0], weights["weight_hh"], weights.get("bias_hh"))
    if cell == "gru":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
        return [n + (x_z + h_z).sigmoid() * (states[0] - n)]
    if cell.startswith("lstm"):
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return [linear(h, weights["weight_hr"]) if "weight_hr" in weights else h, c]
    return [{"rnn_tanh": torch.tanh, "rnn_relu": torch.relu}[cell](from_x + from_h)]
