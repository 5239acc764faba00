"""Trains calls of one time step, as a loop over a cell makes them, with one GEMM for all the weights' gradients.

    weights --> `_Weights` --> aliases --> `_Step` --> `_Step` --> ...

All the steps that use the same weights share one `_Weights` node, so autograd runs it after the last of them. A step
passes it no gradient, but leaves its terms with the `_Sums` of that backward pass. Only the steps keep a `_Loop`
alive, so an abandoned graph frees everything.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import dropout as dropped

from fusedrnn.backends import backend_name
from fusedrnn.backends.loop_steps import CELLS, LoopSteps, WeightGradients
from fusedrnn.runtime.memory import Lease
from fusedrnn.torch import autograd, private
from fusedrnn.torch.bridge import Bridge, bridge_for, new_result, threads
from fusedrnn.torch.operators import needs_gradient
from fusedrnn.torch.options import Options
from fusedrnn.torch.shapes import InputError

_MOST_KEPT, _MOST_GUARDS = 1024, 8
_address = Tensor.data_ptr

_steps_for = lru_cache(256)(LoopSteps)
_routes: dict[tuple[object, ...], "_Route"] = {}
_loops: WeakValueDictionary[tuple[object, ...], "_Loop"] = WeakValueDictionary()


def find(options: Options, inputs: Sequence[Tensor]) -> "_Route | None":
    """Returns the route of an earlier call whose tensors were like these, which spares every check in Python."""
    if type(x := inputs[0]) is Tensor and torch.is_grad_enabled() and private.dual_level() < 0:
        route = _routes.get((options, x.shape, x.dtype, len(inputs), threads()))
        for matches in route.guards if route else ():
            if matches(*inputs):
                return route
    return None


def covers(bridge: Bridge, inputs: Sequence[Tensor], lengths: Tensor | None) -> bool:
    """The inputs are plain CPU tensors, and the call needs a gradient or has dropout.

    A checkpoint repeats a call with gradients that it first made without, so both must draw their masks here.
    """
    x, stack, options = inputs[0], bridge.stack, bridge.options
    if lengths is not None or options.cell not in CELLS or stack.directions > 1 or not private.CAN_SHARE_A_NODE:
        return False
    if not (x.dim() == 2 or x.shape[:1] == (1,)) or not x.numel() or backend_name(options.backend) != "native":
        return False
    return all(tensor.is_contiguous() for tensor in inputs[bridge.check(inputs, None).first_parameter :])


def run(bridge: Bridge, inputs: list[Tensor], dropout: float) -> Sequence[Any]:
    """Runs a call that this module `covers`."""
    if bridge.stack.layers > 1:
        return _run_stack(bridge, inputs, dropout)
    key = (bridge.options, inputs[0].shape, inputs[0].dtype, len(inputs), threads())
    if len(_routes) >= _MOST_KEPT:
        _routes.clear()
    route = _routes.get(key) or _routes.setdefault(key, _Route(bridge, inputs))
    if private.TensorGuards is not None and not find(bridge.options, inputs):
        # A loop's first step often differs from the others in its strides, or in what needs a gradient.
        guard = private.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        route.guards = [guard, *route.guards][:_MOST_GUARDS]
    return route(bridge.options, inputs)


def _run_stack(bridge: Bridge, inputs: list[Tensor], dropout: float) -> Sequence[Tensor]:
    (width, hidden, _, layers, _), first = bridge.options.sizes, bridge.check(inputs, None).first_parameter
    x, each, finals = inputs[0].squeeze(0), (len(inputs) - first) // layers, []
    states = [state.unbind() for state in inputs[1:first]]
    for layer in range(layers):
        options = bridge.options._replace(sizes=(hidden if layer else width, hidden, hidden, 1, 1))
        x = dropped(x, dropout) if layer and dropout else x
        own = [x, *(state[layer] for state in states), *inputs[first + layer * each :][:each]]
        if route := find(options, own):
            results = route(options, own)
        elif needs_gradient(own):
            results = run(bridge_for(options, x.dtype), own, 0.0)
        else:
            results = bridge_for(options, x.dtype).infer(own, None)
        x = results[1]
        finals.append(results[1:])
    return [x.unsqueeze(0), *map(torch.stack, zip(*finals, strict=True))]


class _Route:
    """What is fixed for the calls of one layer at one shape. A cell's call has no y, since that is its first state."""

    def __init__(self, bridge: Bridge, inputs: Sequence[Tensor]) -> None:
        call, self.bridge, self.guards = bridge.check(inputs, None), bridge, list[Any]()
        self.steps, self.batch, self.has_y = (
            _steps_for(bridge.stack, threads()),
            inputs[0].shape[-2],
            inputs[0].dim() > 2,
        )
        self.first, self.shapes, self.state_shape = call.first_parameter, call.inputs, call.results[1]
        self.result_count, self.tape_shape = len(call.results) - (not self.has_y), (self.batch, self.steps.tape_width)
        self.forward = self.steps.forward(self.batch, self.first > 1)

    @private.never_traced
    def __call__(self, options: Options, inputs: list[Tensor], *_: Any) -> Sequence[Any]:
        weights = inputs[self.first :]
        addresses = list(map(_address, weights))
        key = (self.steps, *addresses, *map(id, weights), *[w.grad_fn or w.requires_grad for w in weights])
        if (loop := _loops.get(key)) is None or loop.has_ended:
            _loops[key] = loop = _Loop(self.steps, weights)
        loop.tokens += self.batch
        loop.largest_batch = max(loop.largest_batch, self.batch)
        results = _Step.apply(self, loop, addresses, *inputs[: self.first], *loop.aliases)  # type: ignore[no-untyped-call]
        return results if self.has_y else (None, *results)


class _Sums:
    """The weights' gradients in one backward pass."""

    def __init__(self, loop: "_Loop") -> None:
        self.tensors = [new_result(alias, alias.shape) if alias.requires_grad else None for alias in loop.aliases]
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in self.tensors]
        self.terms = WeightGradients(loop.steps, addresses, loop.tokens, loop.largest_batch)


class _Loop:
    """It holds the weights, so that their ids stay theirs. Steps join it until its first backward pass."""

    def __init__(self, steps: LoopSteps, weights: Sequence[Tensor]) -> None:
        self.steps, self._weights, self.tokens, self.largest_batch, self.has_ended = steps, weights, 0, 0, False
        self._sums: dict[int, _Sums] = {}  # by backward pass, since threads and checkpoints may run several at once
        self.aliases: Sequence[Tensor] = _Weights.apply(self._sums, *weights)  # type: ignore[no-untyped-call]
        self._node = next((alias.grad_fn for alias in self.aliases if alias.requires_grad), None)

    def terms(self) -> WeightGradients | None:
        """Returns None if this backward pass wants none of the weights' gradients."""
        self.has_ended = True
        if (sums := self._sums.get(task := private.backward_pass_id())) is None:
            if self._node is None or not private.will_run(self._node):
                return None
            self._sums[task] = sums = _Sums(self)
        return sums.terms


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: dict[int, _Sums], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.sums, aliases = sums, tuple(weight.detach() for weight in weights)
        ctx.mark_non_differentiable(
            *(a for a, weight in zip(aliases, weights, strict=True) if not weight.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return aliases

    @staticmethod
    @private.never_traced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """`grads` come from steps whose backward pass could not be fused."""
        if (sums := ctx.sums.pop(private.backward_pass_id(), None)) is None:
            return None, *grads
        sums.terms.flush()
        return None, *(own if g is None or own is None else own + g for own, g in zip(sums.tensors, grads, strict=True))


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, loop: _Loop, parameters: list[int], *inputs: Tensor) -> tuple[Tensor, ...]:
        x, new_empty = inputs[0].contiguous(), inputs[0].new_empty
        old, tape = list(map(Tensor.contiguous, inputs[1 : route.first])), new_empty(route.tape_shape)
        results = tuple(map(new_empty, [route.state_shape] * route.result_count))
        given, made = [x.data_ptr(), *map(_address, old)], list(map(_address, results))
        if 0 in given or 0 in parameters:
            raise InputError("a tensor has no memory: its storage was freed")
        y, new = (made[0], made[1:]) if route.has_y else (0, made)
        route.forward(x=given[0], old=given[1:], parameters=parameters, y=y, new=new, tape=tape.data_ptr())
        autograd.save(ctx, inputs, None, None, 0.0, tape)
        ctx.route, ctx.loop = route, loop
        return results

    @staticmethod
    @private.never_traced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        route = ctx.route
        arriving = autograd.resolved(grads if route.has_y else (None, *grads))
        fused = partial(_backward, route, ctx.loop)
        found = autograd.gradients(ctx, route.bridge.options, fused, arriving, ctx.needs_input_grad[3:])
        return None, None, None, *found


def _backward(route: _Route, loop: _Loop, inputs: Sequence[Tensor], *rest: Any) -> list[Any]:
    """This is called like `Bridge.backward`. The weights' gradients are None."""
    *_, tape, grads, wanted = rest
    first, steps, new_empty = route.first, route.steps, inputs[0].new_empty
    weights = inputs[first : first + 2]
    if weights[0] is not loop.aliases[0] or weights[1] is not loop.aliases[1] or not tape.is_contiguous():
        route.bridge.check(inputs, None)  # saved-tensor hooks may give back anything
        weights, tape = [weight.contiguous() for weight in weights], tape.contiguous()
    if tape.shape != route.tape_shape or tape.dtype != loop.aliases[0].dtype or inputs[0].dtype != tape.dtype:
        raise InputError(f"a saved tensor came back as {tape.dtype} {tuple(tape.shape)}, which it was not")
    grads = [gradient if gradient is None else gradient.contiguous() for gradient in grads]
    dy, *dnew = [0 if gradient is None else gradient.data_ptr() for gradient in grads]
    saved = [tape.data_ptr(), *map(_address, weights)]
    if 0 in saved:
        raise InputError("a tensor has no memory: its storage was freed")

    wants_x, wants_state = wanted[0], any(wanted[1:first])
    dx = new_empty(route.shapes[0]) if wants_x else None
    dold: list[Any] = list(map(new_empty, route.shapes[1:first])) if wants_state else [None] * (first - 1)
    sums = loop.terms()
    unwanted = None if sums else Lease(route.batch * steps.term_row_bytes)
    steps.backward(route.batch, wants_x, wants_state)(
        tape=saved[0],
        parameters=saved[1:],
        dy=dy,
        dnew=dnew,
        terms=sums.room_for(route.batch) if sums else unwanted and unwanted.memory,
        dx=dx is not None and dx.data_ptr(),
        dold=wants_state and list(map(_address, dold)),
    )
    found = [dx, *dold, *[None] * (len(inputs) - first)]
    return [gradient for gradient, is_wanted in zip(found, wanted, strict=True) if is_wanted]
