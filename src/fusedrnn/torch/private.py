"""Every private name of PyTorch's that this package uses, each with a public fallback.

A private name may go in any release, so no other module uses one.
"""

import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

Function = TypeVar("Function", bound=Callable[..., Any])

# These attributes hold a module's parameters and the names of a layer's weights. Callers can do without either.
PARAMETERS, WEIGHT_NAMES = "_parameters", "_flat_weights_names"


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _works(function: Callable[[], object]) -> bool:
    try:
        function()
    except RuntimeError:
        return False
    return True


class _Untransformable(torch.autograd.Function):
    """It has no `setup_context`, so `torch.func` refuses it."""

    @staticmethod
    def forward(ctx: Any) -> None: ...


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _probe_transforms() -> bool:
    return not _works(_Untransformable.apply)


transforms_are_active = _find("torch:_C._are_functorch_transforms_active", _probe_transforms)
has_storage = _find("torch:_C._has_storage", lambda tensor: _works(tensor.untyped_storage))
is_zero_tensor = _find("torch:Tensor._is_zerotensor", lambda tensor: has_storage(tensor) and not tensor.data_ptr())
is_tracing = _find("torch:_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined, unused-ignore]
TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")  # without it, every call is checked in full
dynamo_config = _find("torch._dynamo:config")  # without it, the compiler breaks its graph around a layer
refresh_weights = _find("torch.nn:RNNBase._init_flat_weights", nn.Module.to)

# The public ways cannot tell function modes apart, and of the dispatch modes they find only the tracer's.
any_function_mode = _find("torch:_C._len_torch_function_stack", lambda: torch.overrides.has_torch_function([None]))
function_modes = _find("torch.overrides:_get_current_function_mode_stack", lambda: [None] * any_function_mode())
any_dispatch_mode = _find("torch.utils._python_dispatch:is_in_torch_dispatch_mode", get_proxy_mode)
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", nullcontext)

# The dual level is negative if no tensor can have a tangent. In doubt it is 0, and each tensor is asked.
_HAS_LEVEL = _find("torch.autograd.forward_ad:_current_level") is not None
dual_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level") if _HAS_LEVEL else lambda: 0
# `ctx.saved_tensors` raises if any tensor was changed in place. Without a way to unpack them singly, x is copied.
CAN_UNPACK_SINGLY = bool(
    _find("torch:_C._autograd.SavedTensor.unpack")
    and _find("torch:autograd.function.BackwardCFunction._raw_saved_tensors")
)
# Without these, each step of a loop computes its own gradients of the weights.
backward_pass_id, will_run = _find("torch:_C._current_graph_task_id"), _find("torch:_C._will_engine_execute_node")
CAN_SHARE_A_NODE = bool(backward_pass_id and will_run)
# PyTorch's compilers turn on a dispatcher in Python, which prefers decompositions in Python to the kernels in C++.
_is_included = _find("torch:_C._dispatch_tls_is_dispatch_key_included")
in_python_dispatcher: Callable[[], bool] = (
    partial(_is_included, torch.DispatchKey.PythonDispatcher) if _is_included else torch.compiler.is_compiling
)
_COMPILED_AUTOGRAD = _find("torch._dynamo:compiled_autograd")
in_compiled_autograd = partial(getattr, _COMPILED_AUTOGRAD, "in_compiled_autograd_region", False)
_set_strategy = _find("torch:_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("torch:_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("torch:_C._dynamo.eval_frame._FrameAction.SKIP")


def saved_singly(ctx: Any) -> list[Callable[[], Any]]:
    """Returns a function for each saved tensor, which unpacks it."""
    return [saved.unpack for saved in ctx._raw_saved_tensors]


def never_traced(function: Function) -> Function:
    """This is `torch.compiler.disable`, at no cost per call. After a graph break, Dynamo would trace our NumPy code."""
    if _set_strategy is None or _Strategy is None or _SKIP is None:
        return cast(Function, torch.compiler.disable(function))
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def kernel_of(operator: Any, key: Any) -> Callable[..., Any]:
    """Returns the kernel that a composite operator has for a dispatch key."""
    if hasattr(torch.library, "get_kernel"):  # from PyTorch 2.9 on
        return partial(torch.library.get_kernel(operator, key).call_boxed, torch.DispatchKeySet(key))
    if hasattr(operator, "_op_dk"):
        return partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)
    return partial(operator.decompose)


def forget_kernels(operator: Any) -> None:
    """The dispatcher in Python remembers which keys had kernels. Without this, compiled graphs may differ."""
    getattr(operator, "_dispatch_cache", {}).clear()


def allow_rnn_in_all_threads() -> bool:
    """Returns whether there is such a setting."""
    if (setting := getattr(dynamo_config, "_config", {}).get("allow_rnn")) is not None:
        dynamo_config.allow_rnn = setting.default = True  # the first is for this thread only
    return setting is not None


@cache
def onednn_has(dtype: str) -> bool:
    """Whether this CPU can run oneDNN's "bf16" or "fp16". In doubt it cannot."""
    return bool(_find(f"torch:ops.mkldnn._is_mkldnn_{dtype}_supported", bool)())


class Overrides(nn.Module):
    """Forwards the private methods by which PyTorch converts, saves and loads each module to methods of ours."""

    _check_conversion: Callable[..., None]
    _save_weights: Callable[..., None]
    _load_weights: Callable[..., None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._check_conversion(fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._save_weights(destination, prefix)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        metadata, strict, missing, unexpected, errors = rest
        unused: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unused, errors)
        self._load_weights(state_dict, prefix, missing if strict else [], unused, errors)
        unexpected += unused
