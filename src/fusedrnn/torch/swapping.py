"""Swaps modules in and out by changing their class, so that they keep their parameters, hooks, mode and identity."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fusedrnn.backends import backend_name
from fusedrnn.torch.modules import GRU, LSTM, RNN, Fused, GRUCell, LSTMCell, RNNCell

Model = TypeVar("Model", bound=nn.Module)

_FUSED: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, fused.__name__): fused for fused in (GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell)
}
_PLAIN = {fused: plain for plain, fused in _FUSED.items()}


def accelerate(model: Model, backend: str | None = None) -> Model:
    """Make every GRU, LSTM and RNN in `model`, and their cells, run on fused kernels. Returns the same model.

    A module with a `forward` of its own is left alone, with a warning.
    """
    chosen, skipped = backend_name(backend), []
    for name, module in _recurrent_modules(model):
        if not isinstance(module, Fused):
            if "forward" in vars(module) or type(module).forward is not _base_of(type(module)).forward:
                skipped.append(name)
                continue
            _change_class(module, _fused_class)
        elif backend is None:
            continue
        vars(module)["_fused_backend"] = chosen
    if skipped:
        warnings.warn(f"not accelerated, for having a forward of their own: {', '.join(skipped)}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Turn fused modules back into torch.nn's, in place. Returns the same model.

    One whose class was derived from a fused class is left alone, with a warning.
    """
    skipped = []
    for name, module in _recurrent_modules(model):
        if parametrize.type_before_parametrizations(module) in _PLAIN:
            _change_class(module, _PLAIN.__getitem__)
            del module._fused_backend
        elif isinstance(module, Fused):
            skipped.append(name)
    if skipped:
        warnings.warn(f"not restored, for being derived from a fused class: {', '.join(skipped)}", stacklevel=2)
    return model


def _recurrent_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, tuple(_FUSED)):
            yield f"{name or 'the model itself'} ({type(module).__name__})", module


def _base_of(kind: type[nn.Module]) -> type[nn.Module]:
    return next(plain for plain in _FUSED if issubclass(kind, plain))


def _change_class(module: nn.Module, change: Callable[[type[nn.Module]], type[nn.Module]]) -> None:
    old, new = type(module), change(parametrize.type_before_parametrizations(module))
    # A parametrised module has a class made for it, directly above the one that it had.
    module.__class__ = type(old.__name__, (new,), dict(vars(old))) if parametrize.is_parametrized(module) else new


def _fused_class(plain: type[nn.Module]) -> type[nn.Module]:
    for fused, known in list(_PLAIN.items()):
        if known is plain:
            return fused

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_instance, (plain,), self.__getstate__()

    fused = type(plain.__name__, (plain, _FUSED[_base_of(plain)]), {"__reduce_ex__": reduce})
    _PLAIN[fused] = plain
    return fused


def _blank_instance(plain: type[nn.Module]) -> nn.Module:
    """For unpickling an accelerated subclass, whose class has no name to be found by."""
    return object.__new__(_fused_class(plain))
