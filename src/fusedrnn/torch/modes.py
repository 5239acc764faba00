"""Tells whether a call is plain eager, traced by PyTorch's compiler or exporter, or watched by an observer.

An *observer* is a dispatch mode such as `FlopCounterMode`, a function mode, a tensor-like argument, or
`torch.jit.trace`. It expects to see torch.nn's operators, and would learn nothing from ours.
"""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import is_tensor_like
from torch.utils.module_tracker import ModuleTracker

from fusedrnn.torch.private import any_dispatch_mode, any_function_mode, dispatch_modes, function_modes, is_tracing

PLAIN = (Tensor, nn.Parameter)
EAGER, TRACED, OBSERVED = "eager", "traced", "observed"


def of_call(module: Any, x: Any, hx: Any) -> str:
    """Returns the call's mode. Every call pays for this, so the common cases return early."""
    if is_compiling():
        return TRACED
    if is_tracing():
        return OBSERVED
    if any_function_mode() or any_dispatch_mode() or module._fused_observed:
        if _mode_observes(module):
            return OBSERVED
        if in_dispatch_mode() and not dispatch_is_observed():
            return TRACED
    if type(x) is Tensor and (hx is None or type(hx) is Tensor):
        return EAGER
    if type(hx) is tuple and len(hx) == 2 and type(x) is type(hx[0]) is type(hx[1]) is Tensor:
        return EAGER
    return OBSERVED if any(type(value) not in PLAIN and is_tensor_like(value) for value in leaves(x, hx)) else EAGER


def _mode_observes(module: Any) -> bool:
    # PyTorch's own function modes set the default device, or help a tracer.
    foreign = any(not type(mode).__module__.startswith("torch.") for mode in function_modes())
    observed = foreign or dispatch_is_observed()
    # Checkpointing repeats a call during backward, perhaps under other modes. It has to take the same route again.
    if observed != module._fused_observed and not ModuleTracker().is_bw:
        vars(module)["_fused_observed"] = observed
    return bool(module._fused_observed)


def in_dispatch_mode() -> bool:
    """PyTorch's flag is shared by all threads, and a tracer that runs ahead of autograd is not on the stack."""
    return bool(any_dispatch_mode() and (dispatch_modes() or get_proxy_mode()))


def dispatch_is_observed() -> bool:
    """Whether a dispatch mode other than a tracer's is active. PyTorch calls its tracers' modes infrastructure."""
    return (
        bool(any_dispatch_mode()) and not is_compiling() and not all(mode.is_infra_mode() for mode in dispatch_modes())
    )


def leaves(x: Any, hx: Any) -> tuple[Any, ...]:
    """Flattens the arguments, since a PackedSequence and an LSTM's state are tuples."""
    return (*(x if isinstance(x, tuple) else (x,)), *(hx if isinstance(hx, (tuple, list)) else (hx,)))
