"""From a live module's weights, with all that they are computed from, to a snapshot, and back.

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

from fusedrnn.torch import private
from fusedrnn.torch.bridge import DTYPES
from fusedrnn.torch.modes import PLAIN
from fusedrnn.torch.modules import CELL_PARAMETERS, Fused, cell_options, layer_options, layer_weights
from fusedrnn.torch.options import Options
from fusedrnn.torch.snapshots import Snapshot, widened


def weight_names(module: nn.Module, options: Options) -> dict[str, str]:
    """The module's own, by the stack's."""
    is_cell = isinstance(module, nn.RNNCellBase)
    return {p.name: p.kind if is_cell else p.name for p in options.stack().parameters()}


def snapshot(module: Any, precision: str, backend: str) -> Snapshot:
    """Of the weights that a call in `eval` would use. The module is not changed."""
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
        return Snapshot.of(options, DTYPES[tensor.dtype], precision, arrays)
    except ValueError as error:
        raise ValueError(str(error).replace("_l0", "") if is_cell else str(error)) from None


def remove(module: nn.Module) -> None:
    if parametrize.is_parametrized(module):
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
    names = _attributes(module)
    recipes = [recipe for name, recipe in _recipes(module).items() if name in names]
    for holder, key, hook in _hooks(module):
        if _serves(getattr(hook, "hook", hook), recipes):
            del holder[key]
    for name in [*names, *(source for recipe in recipes for source in recipe.sources)]:
        with suppress(AttributeError):  # a parametrised one is already gone
            nn.Module.__delattr__(module, name)
    if isinstance(module, nn.RNNBase):
        private.refresh_weights(module)


def _hooks(module: nn.Module) -> list[tuple[dict[int, Any], int, Any]]:
    """PyTorch has no function that lists them. It keeps each kind in a dict of the module's, by their handles' ids."""
    holders = [value for value in vars(module).values() if isinstance(value, OrderedDict)]
    return [(holder, key, hook) for holder in holders for key, hook in holder.items() if isinstance(key, int)]


def _serves(hook: object, recipes: Sequence["_Recipe"]) -> bool:
    """Both norms add hooks for state dicts. Weight norm's cannot be pickled."""
    is_weight_norms = getattr(hook, "__module__", "") == parametrizations.__name__
    return is_weight_norms or any(getattr(hook, "fn", hook) is recipe.hook for recipe in recipes)


def put_back(module: nn.Module, snapshot: Snapshot) -> None:
    names = weight_names(module, snapshot.options)
    arrays = {names[name]: widened(value, snapshot.stack.dtype) for name, value in snapshot.parameters().items()}
    with torch.inference_mode(False):  # or they could never be trained
        for name in _attributes(module):
            parameter = nn.Parameter(torch.tensor(arrays[name], device="cpu")) if name in arrays else None
            module.register_parameter(name, parameter)
    if isinstance(module, nn.RNNBase):
        private.refresh_weights(module)


def _attributes(module: Any) -> Sequence[str]:
    return CELL_PARAMETERS if isinstance(module, nn.RNNCellBase) else layer_weights(module)


class _Recipe(NamedTuple):
    """A hook that computes a weight before each call. Between calls, the attribute may be out of date."""

    hook: object
    sources: list[str]
    compute: Callable[[nn.Module], Tensor]


def _recipes(module: nn.Module) -> dict[str, _Recipe]:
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
        found[name] = _Recipe(hook, [f"{name}_{suffix}" for suffix in suffixes], compute)
    return found


def _effective(module: nn.Module) -> dict[str, Any]:
    """A cell's bias may be None."""
    names = _attributes(module)
    recipes, parametrised = _recipes(module), list(getattr(module, "parametrizations", ()))
    sources = [source for name in names for source in (recipes[name].sources if name in recipes else [name])]
    for name in parametrised:
        if name not in sources:
            raise ValueError(f"{name} is parametrised but is none of its weights: remove that parametrisation")
    for name in sources:
        if isinstance(vars(module).get(name), Tensor) or not (name in parametrised or hasattr(module, name)):
            raise ValueError(f"{name} is set by code that freeze cannot follow: make it a parameter")
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _evaluating(module):
        return {name: recipes[name].compute(module) if name in recipes else getattr(module, name) for name in names}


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
