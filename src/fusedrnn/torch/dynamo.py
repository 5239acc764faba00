"""What `torch.compile`'s tracer may and may not look into."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fusedrnn.torch import private

Function = TypeVar("Function", bound=Callable[..., Any])


def allow_compile() -> None:
    """Let `torch.compile` trace recurrent modules, ours and torch.nn's, in every thread."""
    if not private.allow_rnn_in_all_threads():
        warnings.warn("allow_compile did nothing, since this PyTorch has no allow_rnn setting", stacklevel=2)


def never_traced(function: Function) -> Function:
    """After a graph break Dynamo tries every function that is called, and would rewrite the back ends' NumPy."""
    return cast(Function, private.skip_frames(function))
