"""The operator that `torch.compile` sees in place of a frozen module.

It finds the packed weights by a handle. That is a tensor, and so an input of the graph: modules share compiled code,
and one that loads other weights needs no new graph. Only this process knows a handle, so it is never exported.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fusedrnn.torch import operators, shapes
from fusedrnn.torch.private import never_traced

RESTORE_FIRST = "call fusedrnn.torch.restore(model) first"

_numbers = itertools.count()
_weights: WeakValueDictionary[int, Any] = WeakValueDictionary()

_library = torch.library.Library("fusedrnn", "FRAGMENT")
for _schema in [
    f"frozen(Tensor[] inputs, Tensor? lengths, Tensor handle, {operators.OPTIONS}) -> Tensor[]",
    "refuse_gradient(Tensor[] gradients) -> Tensor",
]:
    _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])


def handle_of(weights: Any) -> Tensor:
    """`weights` is a `FrozenWeights`. The handle does not keep it alive."""
    _weights[number := next(_numbers)] = weights
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(f"no gradient can pass through a frozen module: detach its input, or {RESTORE_FIRST}")


@never_traced
def _run(inputs: list[Tensor], lengths: Tensor | None, handle: Tensor, *fields: Any) -> Any:
    infer, options = _weights[int(handle)].infer, operators.options_in(fields)
    return operators.run_kernel(lambda *arguments: infer(options, *arguments), options, (inputs, lengths))


def _fake_results(inputs: list[Tensor], lengths: Tensor | None, *rest: Any) -> list[Tensor]:
    results = shapes.check_without_parameters(operators.options_in(rest), inputs, lengths)
    return [inputs[0].new_empty(shape) for shape in results]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.shapes = [tensor.shape for tensor in inputs[0]]


def _differentiate(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The compiler traces backward even if it never runs, so the error has to come from an operator.

    It takes every gradient: given only one that is a constant zero, it would be moved into the forward pass.
    """
    refused = torch.ops.fusedrnn.refuse_gradient([gradient for gradient in grads if gradient is not None])
    wanted, *others = ctx.needs_input_grad
    found = [refused.expand(shape) if needed else None for shape, needed in zip(ctx.shapes, wanted, strict=True)]
    return found, *[None] * len(others)


_library.impl("frozen", _run, "CPU")
_library.impl("refuse_gradient", refuse_gradient, "CPU")
torch.library.register_fake("fusedrnn::frozen", _fake_results, lib=_library)
torch.library.register_fake("fusedrnn::refuse_gradient", lambda gradients: gradients[0].new_empty(()), lib=_library)
torch.library.register_autograd("fusedrnn::frozen", _differentiate, setup_context=_save, lib=_library)
