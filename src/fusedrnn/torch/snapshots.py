"""A frozen layer as a route. Its *inputs* are those of shapes.py, without the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fusedrnn.backends.protocol import Array, Stored
from fusedrnn.kernels.quantising import Quantised
from fusedrnn.layers.frozen import Frozen
from fusedrnn.layers.precisions import check_stored, checked_precision, lowered
from fusedrnn.torch import shortcut, unrolled
from fusedrnn.torch.bridge import Bridge
from fusedrnn.torch.dynamo import never_traced
from fusedrnn.torch.operators import needs_gradient
from fusedrnn.torch.routes import PLAIN, Route
from fusedrnn.torch.shapes import InputError, Options

RESTORE_FIRST = "call fusedrnn.torch.restore(model) first"


class Snapshot:
    """It never changes, so copies of a module may share it."""

    def __init__(self, frozen: Frozen[Any]) -> None:
        self.frozen, self.stack = frozen, frozen._stack
        self.dtype: torch.dtype = getattr(torch, self.stack.dtype)
        cell, *sizes, bias = self.stack[:7]
        self.options = Options(cell, tuple(sizes), bias, frozen.backend)
        self._bridge = Bridge(self.options, self.dtype, frozen._engine)
        self._shortcuts: shortcut.Shortcuts = {}

    @classmethod
    def of(cls, options: Options, dtype: str, precision: str, parameters: Mapping[str, Stored]) -> "Snapshot":
        """Matrices that are already int8 are not rounded again."""
        stack = options.stack(dtype)
        precision = checked_precision(stack, precision)
        stored = lowered(stack, {name: widened(value, dtype) for name, value in parameters.items()}, precision)
        for name, value in parameters.items():
            if isinstance(value, Quantised) and isinstance(stored[name], Quantised):
                stored[name] = value
        check_stored(stack, stored, precision)
        return cls(Frozen(stack, False, options.backend, precision, stored))

    def parameters(self) -> dict[str, Stored]:
        """By the stack's names. The caller may not change them."""
        return dict(self.frozen._saved().parameters)

    def choose(self, inputs: Sequence[Tensor], simple: bool) -> Route:
        if torch.compiler.is_compiling():
            return self._outside_the_graph
        if simple and not is_in_torch_dispatch_mode():
            return shortcut.find(self.options, inputs, self._shortcuts) or self._run
        return self._run

    @_disable_dynamo  # which, unlike `torch.compiler.disable`, imports the compiler only when it is called
    def _outside_the_graph(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    @never_traced
    def _run(self, options: Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float) -> Any:
        if dropout:
            raise RuntimeError(f"a frozen module cannot apply its dropout of {dropout}: call eval() on it")
        if is_in_torch_dispatch_mode() or torch._C._get_tracing_state() or unrolled.is_needed(inputs):
            raise RuntimeError(f"a frozen module cannot be traced, exported or transformed: {RESTORE_FIRST}")
        given = [self._usable("hx" if index else "input", tensor) for index, tensor in enumerate(inputs)]
        if needs_gradient(given):
            return _WithoutGradient.apply(self, lengths, *given)  # type: ignore[no-untyped-call]
        return self.infer(given, lengths)

    def _usable(self, name: str, tensor: Tensor) -> Tensor:
        if type(tensor) not in PLAIN or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a plain dense tensor for a frozen module, got {tensor!r:.80}")
        if torch.is_autocast_enabled("cpu") and tensor.dtype in (torch.float16, torch.bfloat16):
            tensor = tensor.float()
        if not tensor.is_cpu or tensor.dtype != self.dtype:
            found = f"{tensor.dtype} on {tensor.device}"
            raise InputError(f"{name} must be {self.dtype} on the CPU for this frozen module, got {found}")
        return tensor.resolve_neg()

    def infer(self, inputs: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
        if lengths is not None:
            return self._bridge.infer(inputs, lengths)
        if found := shortcut.find(self.options, inputs, self._shortcuts):
            return found(self.options, list(inputs))
        results = self._bridge.infer(inputs, None)
        shortcut.remember(self._bridge, inputs, results[0], self._shortcuts)
        return results


class _WithoutGradient(torch.autograd.Function):
    """Inference often runs with autograd on. Detached results would let a backward pass lose its gradient unseen."""

    @staticmethod
    def forward(ctx: Any, snapshot: Snapshot, lengths: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(snapshot.infer(inputs, lengths))

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor) -> NoReturn:
        raise RuntimeError(f"no gradient can pass through a frozen module: detach its input, or {RESTORE_FIRST}")


def widened(parameter: Stored, dtype: str) -> Array:
    return parameter.widened() if isinstance(parameter, Quantised) else parameter.astype(dtype, copy=False)
