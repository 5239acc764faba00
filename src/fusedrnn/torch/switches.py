"""`enable`, `disable` and `explain`, which register aten.py's kernels with PyTorch for as long as one needs them."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import DispatchKey

from fusedrnn.backends import backend_name
from fusedrnn.torch import aten, private, timing
from fusedrnn.torch.report import Report

_OPERATORS = [
    (cell, operator, form)
    for cell in ("gru", "lstm", "rnn_tanh", "rnn_relu")
    for operator, form in [
        (getattr(torch.ops.aten, cell).input, "sequence"),
        (getattr(torch.ops.aten, cell).data, "packed"),
        (getattr(torch.ops.aten, f"{cell}_cell").default, "step"),
    ]
]
# Calls that skip autograd, as in inference mode, all pass BackendSelect. A kernel for the CPU key would catch them too,
# but then the compiler would no longer decompose these operators, and its graphs would change.
_KEYS = (DispatchKey.AutogradCPU, DispatchKey.BackendSelect)
_KEYS_TO_EXPLAIN = (
    DispatchKey.AutogradCUDA,
    DispatchKey.AutogradMPS,
    DispatchKey.AutogradXPU,
    DispatchKey.AutogradMeta,
)

_lock = threading.RLock()
_libraries: dict[DispatchKey, torch.library.Library] = {}  # dropping one removes its kernels
# Another thread may have entered a kernel, and be waiting for the GIL, when it is removed. These keep it alive.
_recent: deque[object] = deque(maxlen=4096)


def enable() -> None:
    """Run PyTorch's own recurrent operators on fused kernels, in every thread, until `disable`.

    No module changes. Calls that the kernels do not cover go on to PyTorch's implementation.
    """
    with _lock:
        aten.use(backend_name(None))
        _update()


def disable() -> None:
    """Undo `enable`. Fused modules stay fused, and earlier results keep their gradients, except in a checkpoint."""
    with _lock:
        aten.use(None)
        _update()


@contextmanager
def explain() -> Iterator[Report]:
    """Report each kind of recurrent call that any thread makes in the block. It does not change what runs them."""
    report = Report()
    timing.reports.append(report)
    try:
        with _lock:
            _update()
        report.open()
        yield report
    finally:
        report.close()
        timing.reports.remove(report)
        with _lock:
            _update()


def _update() -> None:
    wanted = {*(_KEYS if aten.backend or timing.reports else ()), *(_KEYS_TO_EXPLAIN if timing.reports else ())}
    for key in _libraries.keys() - wanted:
        del _libraries[key]
        for _, operator, _ in _OPERATORS:
            private.forget_kernels(operator)
    for key in wanted - _libraries.keys():
        library = torch.library.Library("aten", "IMPL", key.name)
        for cell, operator, form in _OPERATORS:
            library.impl(operator, getattr(aten.Kernel(cell, operator, key), form))
            _recent.append(private.kernel_of(operator, key))
        _libraries[key] = library


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it lacks
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
