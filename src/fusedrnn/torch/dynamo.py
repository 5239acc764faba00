"""Opts in to Dynamo, the tracer of `torch.compile`, which by default refuses recurrent modules."""

import warnings

from fusedrnn.torch import private


def allow_compile() -> None:
    """Let `torch.compile` trace recurrent modules, ours and torch.nn's, in every thread."""
    if not private.allow_rnn_in_all_threads():
        warnings.warn("allow_compile did nothing, since this PyTorch has no allow_rnn setting", stacklevel=2)
