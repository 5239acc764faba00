"""`torch.ops.fusedrnn.rnn`, which is what the compiler and the exporter see.

Each time it is run or compiled, it decomposes into `_infer`, `_forward` (whose derivative is `_backward`) or the
unrolled loop. Exported programs hold these operators, so their schemas are fixed, with the names of their arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedrnn.torch import autograd, mixed_precision, modes, shapes, timing, unrolled
from fusedrnn.torch.bridge import DTYPES, bridge_for
from fusedrnn.torch.options import RANDOM, Options
from fusedrnn.torch.private import never_traced

OPTIONS = "str cell, int[] sizes, bool bias, str backend"
_FIRST_OPTION = -len(Options._fields)  # they end every operator's arguments
_CALL = "Tensor[] inputs, Tensor? lengths, Tensor? seed, float dropout"

_library = torch.library.Library("fusedrnn", "DEF")
for _schema in [
    f"rnn({_CALL}, {OPTIONS})",
    f"_infer(Tensor[] inputs, Tensor? lengths, {OPTIONS})",
    f"_forward({_CALL}, {OPTIONS})",
    f"_backward({_CALL}, Tensor ticket, Tensor?[] arriving, bool[] wanted, {OPTIONS})",
]:
    _library.define(f"{_schema} -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])


def needs_gradient(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)


@torch.library.impl("fusedrnn::rnn", "CompositeImplicitAutograd", lib=_library)
@never_traced
def _rnn(inputs: list[Tensor], lengths: Tensor | None, seed: Tensor | None, dropout: float, *options: Any) -> Any:
    x, given = inputs[0], options_in(options)
    mixed = mixed_precision.applies(x)
    has_kernel = mixed_precision.types_agree(given, inputs) if mixed else x.dtype in DTYPES
    if unrolled.is_needed(inputs) or not x.is_cpu or not has_kernel or modes.dispatch_is_observed():
        return unrolled.route(given, inputs, lengths, dropout)
    if mixed:
        return mixed_precision.run(partial(_fused, seed), given, inputs, lengths, dropout)
    return _fused(seed, given, inputs, lengths, dropout)


def _fused(seed: Tensor | None, options: Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float) -> Any:
    if dropout or options.has(RANDOM) or needs_gradient(inputs):
        return torch.ops.fusedrnn._forward(inputs, lengths, seed, dropout, *options)[:-1]
    return torch.ops.fusedrnn._infer(inputs, lengths, *options)


def options_in(arguments: Sequence[Any]) -> Options:
    cell, sizes, bias, backend = arguments[_FIRST_OPTION:]
    return Options(cell, tuple(sizes), bias, backend)


def run_kernel(function: Callable[..., Any], options: Options, arguments: Sequence[Any], method: str = "infer") -> Any:
    """Records the call for `explain`. The arguments begin with the inputs and the lengths."""
    if not timing.reports:
        return function(*arguments)
    inputs, lengths, *_ = arguments
    call = timing.describe(options, inputs, lengths is not None, lengths)._replace(training=method != "infer")
    return timing.run(call, partial(function, *arguments), backward=method == "backward")


def _register(method: str, fake: Callable[..., list[Tensor]]) -> None:
    """Makes this method of `Bridge` the CPU kernel of the operator of its name. `fake` gives only the shapes."""

    @torch.library.impl(f"fusedrnn::_{method}", "cpu", lib=_library)
    @never_traced
    def kernel(*arguments: Any) -> Any:
        options = options_in(arguments)
        function = getattr(bridge_for(options, arguments[0][0].dtype), method)
        return run_kernel(function, options, arguments[:_FIRST_OPTION], method)

    torch.library.register_fake(f"fusedrnn::_{method}", fake, lib=_library)


def _fake_results(inputs: list[Tensor], lengths: Tensor | None, *rest: Any) -> list[Tensor]:
    return [inputs[0].new_empty(shape) for shape in shapes.check(options_in(rest), inputs, lengths)]


def _fake_results_and_handle(inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    return [*_fake_results(inputs, *rest), inputs[0].new_empty(1, dtype=torch.uint8)]


def _fake_gradients(inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    *_, wanted = rest[:_FIRST_OPTION]
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(inputs, wanted, strict=True) if needed]


def _save_without_a_tape(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """A graph that was decomposed for inference may be trained after all."""
    _save(ctx, (*inputs[:2], None, 0.0, *inputs[2:]), [*output, output[0].new_zeros(1, dtype=torch.uint8)])


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, lengths, seed, dropout = inputs[:4]
    autograd.save(ctx, tensors, lengths, seed, dropout, handle=output[-1])
    ctx.options, ctx.results = options_in(inputs), len(output) - 1


@never_traced
def _differentiate(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    def fused(*arguments: Any) -> Any:
        return torch.ops.fusedrnn._backward(*arguments, *ctx.options)

    wanted, *others = ctx.needs_input_grad
    return autograd.gradients(ctx, ctx.options, fused, grads[: ctx.results], wanted), *[None] * len(others)


_register("infer", _fake_results)
_register("forward", _fake_results_and_handle)
_register("backward", _fake_gradients)
torch.library.register_autograd("fusedrnn::_forward", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("fusedrnn::_infer", _differentiate, setup_context=_save_without_a_tape, lib=_library)
