"""Freezes a live module's weights, removes them with all that they are computed from, and puts them back.

PyTorch's own `remove` functions will not do: they write into parameters and classes that other modules may share.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fusedrnn.layers.precisions import widened
from fusedrnn.torch import private
from fusedrnn.torch.bridge import DTYPES
from fusedrnn.torch.frozen_weights import FrozenWeights
from fusedrnn.torch.modes import PLAIN
from fusedrnn.torch.modules import CELL_PARAMETERS, Fused, cell_options, layer_options, layer_weights
from fusedrnn.torch.options import Options


def weight_names(module: nn.Module, options: Options) -> dict[str, str]:
    """Maps the stack's names of the parameters to the module's."""
    is_cell = isinstance(module, nn.RNNCellBase)
    return {p.name: p.kind if is_cell else p.name for p in options.stack().parameters()}


def freeze(module: Any, precision: str, backend: str) -> FrozenWeights:
    """Freezes the weights that a call in `eval` would use. The module is not changed."""
    tensors, is_cell = _effective(module), isinstance(module, nn.RNNCellBase)
    if is_cell:
        biases = [bias for name in CELL_PARAMETERS[2:] if (bias := tensors[name]) is not None]
        options = cell_options(module, bool(biases), backend)
        if len(biases) == 1:  # the other was removed
            tensors |= {name: torch.zeros_like(biases[0]) for name in CELL_PARAMETERS[2:] if tensors[name] is None}
    else:
        options = layer_options(module, backend)
        if isinstance(module, Fused):
            options = options.regularised(module._fused_regularisers, training=False)

    names, arrays = weight_names(module, options), {}
    dtype = getattr(next(iter(tensors.values())), "dtype", None)
    for parameter in options.stack().parameters():
        tensor = tensors[name := names[parameter.name]]
        if type(tensor) not in PLAIN or tensor.layout != torch.strided:
            raise ValueError(f"{name} must be a plain dense tensor, got {tensor!r:.80}")
        if not tensor.is_cpu or tensor.dtype not in DTYPES:
            raise ValueError(f"{name} must be float32 or float64 on the CPU, got {tensor.dtype} on {tensor.device}")
        if (tensor.dtype, tensor.shape) != (dtype, parameter.shape):
            raise ValueError(f"{name} must be {dtype} {parameter.shape}, got {tensor.dtype} {tuple(tensor.shape)}")
        arrays[parameter.name] = tensor.detach().clone(memory_format=torch.contiguous_format).numpy()
    try:
        return FrozenWeights.of(options, DTYPES[tensor.dtype], precision, arrays)
    except ValueError as error:
        raise ValueError(str(error).replace("_l0", "") if is_cell else str(error)) from None


def remove(module: nn.Module) -> None:
    if parametrize.is_parametrized(module):
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
    names = _attributes(module)
    makers = [maker for name, maker in _weight_hooks(module).items() if name in names]
    for holder, key, hook in _hooks(module):
        if _serves(getattr(hook, "hook", hook), makers):
            del holder[key]
    for name in [*names, *(source for maker in makers for source in maker.sources)]:
        with suppress(AttributeError):  # a parametrised one is already gone
            nn.Module.__delattr__(module, name)
    if isinstance(module, nn.RNNBase):
        private.refresh_weights(module)


def _hooks(module: nn.Module) -> list[tuple[dict[int, Any], int, Any]]:
    """Lists (dict, key, hook). PyTorch has no function for it, but keeps hooks in the module's dicts, by integer id."""
    holders = [value for value in vars(module).values() if isinstance(value, OrderedDict)]
    return [(holder, key, hook) for holder in holders for key, hook in holder.items() if isinstance(key, int)]


def _serves(hook: object, makers: Sequence["_WeightHook"]) -> bool:
    """Whether the hook belongs to these weights. Both norms add state-dict hooks; weight norm's cannot be pickled."""
    is_weight_norms = getattr(hook, "__module__", "") == parametrizations.__name__
    return is_weight_norms or any(getattr(hook, "fn", hook) is maker.hook for maker in makers)


def put_back(module: nn.Module, frozen: FrozenWeights) -> None:
    names = weight_names(module, frozen.options)
    arrays = {names[name]: widened(value, frozen.stack.dtype) for name, value in frozen.parameters().items()}
    with torch.inference_mode(False):  # or they could never be trained
        for name in _attributes(module):
            parameter = nn.Parameter(torch.tensor(arrays[name], device="cpu")) if name in arrays else None
            module.register_parameter(name, parameter)
    if isinstance(module, nn.RNNBase):
        private.refresh_weights(module)


def _attributes(module: Any) -> Sequence[str]:
    return CELL_PARAMETERS if isinstance(module, nn.RNNCellBase) else layer_weights(module)


class _WeightHook(NamedTuple):
    """A hook that computes a weight before each call. Between calls, the attribute may be out of date."""

    hook: object
    sources: list[str]
    compute: Callable[[nn.Module], Tensor]


def _weight_hooks(module: nn.Module) -> dict[str, _WeightHook]:
    found = {}
    for _, _, hook in _hooks(module):
        compute: Callable[[nn.Module], Tensor]
        if isinstance(hook, BasePruningMethod):
            name = next(
                text for text in vars(hook).values() if isinstance(text, str) and hasattr(module, f"{text}_mask")
            )
            suffixes, compute = ["orig", "mask"], hook.apply_mask
        elif isinstance(hook, WeightNorm):
            name, suffixes, compute = hook.name, ["g", "v"], hook.compute_weight
        elif isinstance(hook, SpectralNorm):
            name, suffixes = hook.name, ["orig", "u", "v"]
            compute = partial(hook.compute_weight, do_power_iteration=False)
        else:
            continue
        found[name] = _WeightHook(hook, [f"{name}_{suffix}" for suffix in suffixes], compute)
    return found


def _effective(module: nn.Module) -> dict[str, Any]:
    """Computes the weights as a call in `eval` would. A cell's bias may be None."""
    names = _attributes(module)
    makers, parametrised = _weight_hooks(module), list(getattr(module, "parametrizations", ()))
    sources = [source for name in names for source in (makers[name].sources if name in makers else [name])]
    for name in parametrised:
        if name not in sources:
            raise ValueError(f"{name} is parametrised but is none of its weights: remove that parametrisation")
    for name in sources:
        if isinstance(vars(module).get(name), Tensor) or not (name in parametrised or hasattr(module, name)):
            raise ValueError(f"{name} is set by code that freeze cannot follow: make it a parameter")
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _evaluating(module):
        return {name: makers[name].compute(module) if name in makers else getattr(module, name) for name in names}


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """A parametrisation may drop weights or update itself in training."""
    modes = {each: each.training for each in module.modules()}
    try:
        for each in modes:
            each.training = False
        yield
    finally:
        for each, training in modes.items():
            each.training = training
