"""A frozen layer as a route. Its *inputs* are those of shapes.py, without the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedrnn.backends.protocol import Array, Stored
from fusedrnn.kernels.matmul.quantisation import Quantised
from fusedrnn.layers.frozen import Frozen
from fusedrnn.layers.precisions import check_stored, checked_precision, lowered
from fusedrnn.torch import shortcut, unrolled
from fusedrnn.torch.bridge import Bridge
from fusedrnn.torch.dynamo import never_traced
from fusedrnn.torch.modes import ALONE, PLAIN, in_dispatch_mode
from fusedrnn.torch.operators import needs_gradient
from fusedrnn.torch.options import Options
from fusedrnn.torch.routes import Route
from fusedrnn.torch.shapes import InputError, split_resets

RESTORE_FIRST = "call fusedrnn.torch.restore(model) first"


class Snapshot:
    """It never changes, so copies of a module may share it."""

    def __init__(self, frozen: Frozen[Any]) -> None:
        self.frozen, self.stack = frozen, frozen._stack
        self.dtype: torch.dtype = getattr(torch, self.stack.dtype)
        self.options = Options.of(self.stack, frozen.backend)
        self._bridges: dict[Options, Bridge] = {}  # a call may add resets and history to the options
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

    def choose(self, options: Options, inputs: Sequence[Tensor], simple: bool, mode: str) -> Route:
        if simple and mode == ALONE:
            return shortcut.find(options, inputs, self._shortcuts) or self._run
        return self._outside_the_graph if torch.compiler.is_compiling() else self._run

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _outside_the_graph(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    @never_traced
    def _run(self, options: Options, inputs: list[Tensor], lengths: Tensor | None, dropout: float) -> Any:
        if dropout:
            raise RuntimeError(f"a frozen module cannot apply its dropout of {dropout}: call eval() on it")
        if in_dispatch_mode() or torch.jit.is_tracing() or unrolled.is_needed(inputs):  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
            tools = "traced, exported, transformed or run under a dispatch mode"
            raise RuntimeError(f"a frozen module cannot be {tools}: {RESTORE_FIRST}")
        others, resets = split_resets(options, inputs)
        given = [self._usable("hx" if index else "input", tensor) for index, tensor in enumerate(others)]
        given += [] if resets is None else [resets]
        if needs_gradient(given):
            return _WithoutGradient.apply(self, options, lengths, *given)  # type: ignore[no-untyped-call]
        return self.infer(options, given, lengths)

    def _usable(self, name: str, tensor: Tensor) -> Tensor:
        if type(tensor) not in PLAIN or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a plain dense tensor for a frozen module, got {tensor!r:.80}")
        if torch.is_autocast_enabled("cpu") and tensor.dtype in (torch.float16, torch.bfloat16):
            tensor = tensor.float()
        if not tensor.is_cpu or tensor.dtype != self.dtype:
            found = f"{tensor.dtype} on {tensor.device}"
            raise InputError(f"{name} must be {self.dtype} on the CPU for this frozen module, got {found}")
        return tensor.resolve_neg()

    def infer(self, options: Options, inputs: Sequence[Tensor], lengths: Tensor | None) -> list[Tensor]:
        if lengths is None and (found := shortcut.find(options, inputs, self._shortcuts)):
            return found(options, list(inputs))
        if (bridge := self._bridges.get(options)) is None:
            bridge = self._bridges[options] = Bridge(options, self.dtype, self.frozen._engine)
        results = bridge.infer(inputs, lengths)
        if lengths is None:
            shortcut.remember(bridge, inputs, results[0], self._shortcuts)
        return results


class _WithoutGradient(torch.autograd.Function):
    """Inference often runs with autograd on. Detached results would let a backward pass lose its gradient unseen."""

    @staticmethod
    def forward(
        ctx: Any, snapshot: Snapshot, options: Options, lengths: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(snapshot.infer(options, inputs, lengths))

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor) -> NoReturn:
        raise RuntimeError(f"no gradient can pass through a frozen module: detach its input, or {RESTORE_FIRST}")


def widened(parameter: Stored, dtype: str) -> Array:
    return parameter.widened() if isinstance(parameter, Quantised) else parameter.astype(dtype, copy=False)
