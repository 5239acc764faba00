"""What `torch.compile`'s tracer may and may not look into."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Function = TypeVar("Function", bound=Callable[..., Any])


def allow_compile() -> None:
    """Let `torch.compile` trace recurrent modules, ours and torch.nn's, in every thread."""
    from torch._dynamo import config

    config.allow_rnn = True
    config._config["allow_rnn"].default = True  # type: ignore[attr-defined]  # the assignment is for this thread only


def never_traced(function: Function) -> Function:
    """After a graph break Dynamo tries every function that is called, and would rewrite the back ends' NumPy.

    Unlike `torch.compiler.disable`, this costs nothing at a call, and does not import the compiler.
    """
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function
