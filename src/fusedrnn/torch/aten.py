"""Kernels for PyTorch's own recurrent operators. They translate the arguments, and take the routes that modules take.

Whatever is not fused, bad arguments included, goes on to the kernel that PyTorch had, which raises its own errors.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import DispatchKey, Tensor

from fusedrnn.torch import mixed_precision, modes, private, routes, small_steps, timing, unrolled
from fusedrnn.torch.fast_path import FastPath
from fusedrnn.torch.modes import EAGER, TRACED
from fusedrnn.torch.options import Options
from fusedrnn.torch.report import PYTORCH
from fusedrnn.torch.shapes import InputError, lengths_of

_GATES = {"gru": 3, "lstm": 4, "rnn_tanh": 1, "rnn_relu": 1}
_NOT_ENABLED = "it is not a fused module, and fusedrnn.torch.enable() is off"
_DEVICE_KEYS = {name.lower(): key for name, key in DispatchKey.__members__.items()}
_MOST_KEPT = 1024

backend: str | None = None  # None while `enable` is off, when these kernels serve only `explain`
_last_steps: dict[int, tuple["Kernel", small_steps.Step]] = {}  # by the id of a weight, which is only a hint


def use(name: str | None) -> None:
    """Sets the back end."""
    global backend
    backend = name
    _last_steps.clear()


class _Layer:
    """Stands for the modules that have these options, since an operator does not know which one called it."""

    _fused_observed = False  # see modes.py

    def __init__(self, options: Options) -> None:
        self.options = options


@lru_cache(256)
def _layer(cell: str, backend: str | None, ih: Any, hh: Any, count: int, bias: bool, layers: int, both: bool) -> _Layer:
    """Reads the options off the shapes of the first two of `count` parameters."""
    (_, width), (rows, output), directions = ih, hh, 2 if both else 1
    hidden = rows // _GATES[cell]
    projected = cell == "lstm" and output < hidden
    sizes = (width, hidden, output if projected else hidden, layers, directions)
    if min(sizes) < 1 or count != layers * directions * (2 + 2 * bias + projected):
        raise InputError("the parameters are not a layer's")
    return _Layer(Options("lstm_projected" if projected else cell, sizes, bias, backend or ""))


class Kernel:
    """The kernel of one operator for one dispatch key. Make it before registering it, so that it finds PyTorch's.

    The method for the operator's form is the one to register.
    """

    def __init__(self, cell: str, operator: Any, key: DispatchKey) -> None:
        self._cell, self._operator, self._is_lstm = cell, operator, cell == "lstm"
        self._below_autograd = key == DispatchKey.BackendSelect
        self._original = None if self._below_autograd else private.kernel_of(operator, key)

    @private.never_traced
    def sequence(self, *arguments: Any) -> Any:
        x, hx, parameters, bias, layers, dropout, train, both, batch_first = arguments
        dropout = dropout if train and layers > 1 else 0.0
        return self._run(arguments, x, 3, hx, parameters, (bias, layers, both), dropout, None, batch_first)

    @private.never_traced
    def packed(self, *arguments: Any) -> Any:
        x, batch_sizes, hx, parameters, bias, layers, dropout, train, both = arguments
        dropout = dropout if train and layers > 1 else 0.0
        return self._run(arguments, x, 2, hx, parameters, (bias, layers, both), dropout, batch_sizes)

    @private.never_traced
    def step(self, *arguments: Any) -> Any:
        last = _last_steps.get(id(arguments[2]))
        if last and last[0] is self and not timing.reports and (results := last[1](arguments)) is not None:
            return results
        x, hx, *parameters = arguments  # the dispatcher leaves out the last biases if they are None
        if len(parameters) > 2 and parameters[2] is None:
            return self._pass_on(arguments)
        return self._run(arguments, x, 2, hx, parameters, (len(parameters) > 2, 1, False))

    def _run(
        self,
        arguments: Sequence[Any],
        x: Tensor,
        dimensions: int,
        hx: Any,
        parameters: list[Tensor],
        form: tuple[bool, int, bool],
        dropout: float = 0.0,
        batch_sizes: Tensor | None = None,
        batch_first: bool = False,
    ) -> Any:
        """x should have these `dimensions`. `form` is the last three arguments of `_layer`."""
        if private.is_tracing():  # it records a cell's operators one by one, and would record even a look at a shape
            return self._pass_on(arguments)
        if self._below_autograd and torch.is_grad_enabled():  # as with tensors that were made in inference mode
            with torch.no_grad():
                return self._run(arguments, x, dimensions, hx, parameters, form, dropout, batch_sizes, batch_first)
        try:
            layer = _layer(self._cell, backend, parameters[0].shape, parameters[1].shape, len(parameters), *form)
        except (IndexError, TypeError, ValueError):  # the parameters are wrong, or their sizes are symbolic
            return self._pass_on(arguments)
        if x.dim() != dimensions or (self._is_lstm and len(hx) != 2):
            return self._pass_on(arguments)

        mode, options, ragged, reason = modes.of_call(layer, x, None), layer.options, batch_sizes is not None, None
        inputs = [x, *hx, *parameters] if self._is_lstm else [x, hx, *parameters]
        if backend == "native" and mode == EAGER and dimensions == 2 and not ragged and _is_pytorchs_step(options, x):
            reason = "PyTorch is faster for one step of inference at this size"
        elif backend and mode == EAGER:
            try:
                if not (x.numel() and 0 <= dropout <= 1):
                    raise InputError("the input is empty, or the dropout is no probability")
                if batch_first:
                    inputs[0] = x.transpose(0, 1)
                route = routes.choose(options, inputs, ragged, dropout, mode)
                if route is not None and route is not unrolled.route:
                    if timing.reports:
                        route = partial(routes.run_timed, route, mode)
                    y, *final = route(options, inputs, _lengths(batch_sizes, x) if ragged else None, dropout)
                    if dimensions == 2 and not ragged:
                        if isinstance(route, FastPath):
                            self._remember(route, inputs)
                        return tuple(final) if self._is_lstm else final[0]
                    if batch_first:  # PyTorch's y is no view, and one made without gradients could not be given any
                        y = y.transpose(0, 1) if y.requires_grad else y.transpose_(0, 1)
                    return y, *final
            except InputError as error:
                reason = str(error)

        if not timing.reports or mode == TRACED or private.in_python_dispatcher():
            return self._pass_on(arguments)
        reason = reason or routes.obstacle(options, inputs, ragged, mode) or _NOT_ENABLED
        call = timing.describe(options, [x, *inputs[1:]], ragged)._replace(ran_by=PYTORCH, reason=reason)
        if batch_sizes is not None and batch_sizes.dim() == 1 and inputs[1].dim() == 3:
            call = call._replace(steps=batch_sizes.shape[0], batch=inputs[1].shape[1])
        elif batch_first:
            call = call._replace(steps=call.batch, batch=call.steps)
        return timing.run(call, partial(self._pass_on, arguments))

    def _remember(self, route: FastPath, inputs: list[Tensor]) -> None:
        if step := small_steps.repeater(route, inputs, 1 + self._is_lstm):
            if len(_last_steps) >= _MOST_KEPT:
                _last_steps.clear()
            _last_steps[id(inputs[2 + self._is_lstm])] = self, step

    def _pass_on(self, arguments: Sequence[Any]) -> Any:
        if private.in_python_dispatcher():
            return self._operator.decompose(*arguments)
        if self._original:
            return self._original(*arguments)
        # BackendSelect stands before every device's kernel, and a device's package may have its own.
        key = _DEVICE_KEYS.get(arguments[0].device.type, DispatchKey.PrivateUse1)
        return private.kernel_of(self._operator, key)(*arguments)


def _is_pytorchs_step(options: Options, x: Tensor) -> bool:
    """In inference a large cell is two matrix products, so there is little to fuse, least of all with one gate.

    At middling batches our kernel packs the weights for too few rows, and takes up to 1.2 times as long.
    """
    if torch.is_grad_enabled() or mixed_precision.applies(x):
        return False
    batch, gate = x.shape[0], options.sizes[1] * (options.sizes[0] + options.sizes[1])
    if options.cell in ("gru", "lstm"):
        return gate >= 1 << 19 and 32 <= batch < 256
    return batch * gate > small_steps.MOST_PRODUCTS


def _lengths(batch_sizes: Any, x: Tensor) -> Tensor:
    if (
        type(batch_sizes) is Tensor
        and batch_sizes.is_cpu
        and (batch_sizes.dim(), batch_sizes.dtype) == (1, torch.int64)
    ):
        sizes = batch_sizes.tolist()
        if sum(sizes) == len(x) and sizes == sorted(sizes, reverse=True) and sizes[-1] > 0:
            return lengths_of(batch_sizes, sizes[0])
    raise InputError("batch_sizes are not those of a PackedSequence of this input")
