"""Trains calls of one time step, as a loop over a cell makes them, with one GEMM for all the weights' gradients.

    weights --> `_Weights` --> aliases --> `_Step` --> `_Step` --> ...

All the steps that use the same weights share one `_Weights` node, so autograd runs it after the last of them. A step
passes it no gradient, but leaves its terms with the `_Sums` of that backward pass. Only the steps keep a `_Loop`
alive, so an abandoned graph frees everything.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress, starmap
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor
from torch.nn.functional import dropout as dropped

from fusedrnn.backends.loop_steps import CELLS, LoopSteps, WeightGradients
from fusedrnn.torch import autograd, private
from fusedrnn.torch.bridge import Bridge, bridge_for, new_result, threads
from fusedrnn.torch.operators import needs_gradient
from fusedrnn.torch.options import Options
from fusedrnn.torch.shapes import InputError

_MOST_KEPT, _MOST_GUARDS = 1024, 8
_LARGE_BATCH, _WEIGHTS_PER_ROW = 128, 4096
_FREED = "a tensor has no memory: its storage was freed"
_address, _contiguous, _origin = Tensor.data_ptr, Tensor.contiguous, attrgetter("grad_fn", "requires_grad")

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


def why_pytorch_is_faster(options: Options, inputs: Sequence[Tensor], ragged: bool) -> str | None:
    """A plain RNN has nothing to fuse, so it gains only while its weights are large beside its batch."""
    x, (width, hidden, _, layers, directions) = inputs[0], options.sizes
    if options.cell not in ("rnn_tanh", "rnn_relu") or ragged or layers * directions > 1 or not _is_one_step(x):
        return None
    is_small = x.shape[-2] >= _LARGE_BATCH and hidden * (width + hidden) < _WEIGHTS_PER_ROW * x.shape[-2]
    if is_small and needs_gradient(inputs) and options.backend in ("native", ""):  # `explain` alone names none
        return "PyTorch is faster for one step of a small RNN on a large batch"
    return None


def _is_one_step(x: Tensor) -> bool:
    return x.dim() == 2 or (x.dim() == 3 and len(x) == 1)


def covers(bridge: Bridge, inputs: Sequence[Tensor], lengths: Tensor | None) -> bool:
    """The inputs are plain CPU tensors, and the call needs a gradient or has dropout.

    A checkpoint repeats a call with gradients that it first made without, so both must draw their masks here.
    """
    x, stack, options = inputs[0], bridge.stack, bridge.options
    if lengths is not None or options.cell not in CELLS or stack.directions > 1 or not private.CAN_SHARE_A_NODE:
        return False
    if not _is_one_step(x) or not x.numel() or options.backend != "native":
        return False
    weights = inputs[bridge.check(inputs, None).first_parameter :]
    return all(map(Tensor.is_contiguous, weights)) and all(map(private.has_storage, inputs))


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
    return [torch.stack([x]), *map(torch.stack, zip(*finals, strict=True))]


class _Route:
    """What is fixed for the calls of one layer at one shape. A cell's call has no y, since that is its first state."""

    def __init__(self, bridge: Bridge, inputs: Sequence[Tensor]) -> None:
        call, self.bridge, self.guards = bridge.check(inputs, None), bridge, list[Any]()
        self.steps, self.batch = _steps_for(bridge.stack, threads()), inputs[0].shape[-2]
        self.first, self.x_shape, self.state_shape = call.first_parameter, call.inputs[0], call.results[1]
        self.has_y, self.tape_shape = len(self.x_shape) > 2, (self.batch, self.steps.tape_width)
        self.on_tape, self.weight_shapes = call.inputs[: self.first], call.inputs[self.first : self.first + 2]
        self.results = call.results[not self.has_y :]
        self.forward = self.steps.forward(self.batch, self.first > 1)
        self._last_loop: Callable[[], _Loop | None] = lambda: None

    @private.never_traced
    def __call__(self, options: Options, inputs: list[Tensor], *_: Any) -> Sequence[Any]:
        weights = inputs[self.first :]
        key = (*map(_address, weights), *map(id, weights), *map(_origin, weights))
        if (loop := self._last_loop()) is None or loop.key != key or not (aliases := loop.aliases):
            if (loop := _loops.get((self.steps, key))) is None or not (aliases := loop.aliases):
                aliases = (loop := _Loop(self.steps, key, weights)).aliases
                _loops[self.steps, key] = loop
            loop.largest_batch, self._last_loop = max(loop.largest_batch, self.batch), ref(loop)
        loop.tokens += self.batch
        results: Sequence[Tensor] = _apply_step((self, loop), *inputs[: self.first], *aliases)
        return (results[-1], *results[:-1]) if self.has_y else (None, *results)


class _Sums:
    """The weights' gradients in one backward pass. `wanted` says which."""

    def __init__(self, loop: "_Loop", weights: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self.tensors = [new_result(w, w.shape) if needed else None for w, needed in zip(weights, wanted, strict=True)]
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in self.tensors]
        self.terms = WeightGradients(loop.steps, addresses, loop.tokens, loop.largest_batch)


class _Loop:
    """Steps join it until its first backward pass, which empties `aliases`: a graph may outlive its saved tensors."""

    def __init__(self, steps: LoopSteps, key: tuple[Any, ...], weights: Sequence[Tensor]) -> None:
        self.key, self.addresses, self.dtype = key, key[: len(weights)], weights[0].dtype
        self.steps, self.tokens, self.largest_batch = steps, 0, 0
        self._sums: dict[int, _Sums] = {}  # by backward pass, since threads and checkpoints may run several at once
        self.aliases: Sequence[Tensor] = _Weights.apply(self._sums, *weights)  # type: ignore[no-untyped-call]
        self._node = next((alias.grad_fn for alias in self.aliases if alias.requires_grad), None)
        # Views keep the weights' ids theirs, and make `swap_tensors` refuse them, as torch.nn's graph does.
        self._held = [(weight, weight[...]) for weight in weights]

    def sums(self, weights: Sequence[Tensor], wanted: Sequence[bool]) -> _Sums | None:
        """Returns None if this backward pass wants none of the weights' gradients."""
        self.aliases, self._held = (), []
        if (sums := self._sums.get(task := private.backward_pass_id())) is None:
            if self._node is None or not private.will_run(self._node):
                return None
            self._sums[task] = sums = _Sums(self, weights, wanted)
        return sums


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
    """Its results are the new states, and then y if there is one. Every line here shows in a small cell's time."""

    @staticmethod
    def forward(ctx: Any, step: tuple[_Route, _Loop], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.step = route, loop = step
        given, new_empty = [*map(_contiguous, inputs[: route.first])], inputs[0].new_empty
        tape, results = new_empty(*route.tape_shape), (*starmap(new_empty, route.results),)
        if 0 in (addresses := [*loop.addresses, *map(_address, given)]):
            raise InputError(_FREED)
        route.forward([*addresses, tape.data_ptr(), *map(_address, results), 0])
        autograd.save(ctx, inputs, None, None, 0.0, tape, route.on_tape)
        return results

    @staticmethod
    @private.never_traced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (route, loop), wanted = ctx.step, ctx.needs_input_grad[1:]
        if autograd.is_ordinary(grads):
            tape, _, _, *inputs = autograd.saved(ctx, needs_x=False)
            return None, *_backward(route, loop, inputs, tape, grads, wanted)

        def fused(inputs: Sequence[Tensor], *rest: Any) -> list[Any]:
            return [*compress(_backward(route, loop, inputs, rest[3], grads, wanted), wanted)]

        grads = (*autograd.resolved(grads),)
        in_order = (grads[-1], *grads[:-1]) if route.has_y else (None, *grads)
        return None, *autograd.gradients(ctx, route.bridge.options, fused, in_order, wanted)


# `Function.apply` spends a fifth of a small step on `torch.func`, under which no call comes here.
_apply_step: Any = super(torch.autograd.Function, _Step).apply


def _backward(
    route: _Route, loop: _Loop, inputs: Sequence[Tensor], tape: Tensor, grads: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Returns a gradient for each input. Those of the weights are None, unless the compiler runs the pass."""
    first, new_empty = route.first, tape.new_empty
    saved = [*map(_contiguous, (tape, inputs[first], inputs[first + 1]))]
    for tensor, shape in zip(saved, (route.tape_shape, *route.weight_shapes), strict=True):
        if tensor.shape != shape or tensor.dtype is not loop.dtype or not tensor.is_cpu:  # by a saved-tensor hook
            raise InputError(f"a saved tensor of shape {shape} came back as {tensor.dtype} {tuple(tensor.shape)}")
    if 0 in (addresses := [*map(_address, saved)]):
        raise InputError(_FREED)

    wants_x, wants_state = wanted[0], True in wanted[1:first]
    dx = new_empty(*route.x_shape) if wants_x else None
    dold = [*starmap(new_empty, [route.state_shape] * (first - 1))] if wants_state else []
    is_alone = private.in_compiled_autograd() and True in wanted[first:]  # it cannot add gradients that are None
    sums = (partial(_Sums, loop) if is_alone else loop.sums)(inputs[first:], wanted[first:])
    terms = sums.terms if sums else WeightGradients(route.steps, (), 0, route.batch)
    addresses += [terms.room_for(route.batch), 0 if dx is None else dx.data_ptr(), *map(_address, dold)]
    for gradient in grads:
        if gradient is not None:
            saved.append(gradient := gradient.contiguous())  # which keeps it alive
        addresses.append(0 if gradient is None else gradient.data_ptr())
    route.steps.backward(route.batch, wants_x, wants_state)([*addresses, 0])
    if sums and is_alone:
        terms.flush()
        return [dx, *dold, *[None] * (first - 1 - len(dold)), *sums.tensors]
    return [dx, *dold, *[None] * (len(inputs) - 1 - len(dold))]
