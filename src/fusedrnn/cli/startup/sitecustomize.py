"""Python runs this at start-up, in a program that `fusedrnn run` began and in the Python processes that it starts.

It calls `enable` when the program imports PyTorch, and no sooner, since a program may first set PyTorch's
environment variables, and a helper process may not need it at all.
"""

from __future__ import annotations  # the program may start an older Python

import atexit
import importlib
import importlib.util
import os
import sys
from contextlib import ExitStack
from typing import Any


class _EnableOnImport:
    """A finder that finds nothing itself. It acts once the loaders of two modules have run."""

    def __init__(self, explain: bool) -> None:
        self._explain, self._finding, self._process = explain, False, os.getpid()
        self._blocks, self._report = ExitStack(), "fusedrnn: the program did not import PyTorch."
        if explain:
            atexit.register(self._print_report)

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in ("torch", "fusedrnn.torch") or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_enable(module: Any) -> None:
                del spec.loader.exec_module
                load(module)
                if name == "torch":  # if that import led here, this one returns at once
                    importlib.import_module("fusedrnn.torch")
                else:
                    self._enable(module)

            spec.loader.exec_module = load_and_enable
        return spec

    def _enable(self, package: Any) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        package.enable()
        if self._explain:
            self._report = self._blocks.enter_context(package.explain())

    def _print_report(self) -> None:
        if os.getpid() == self._process:
            self._blocks.close()
            print(self._report, file=sys.stderr)


def _start() -> None:
    if os.environ.get("FUSEDRNN_RUN") == sys.prefix:  # another environment may lack fusedrnn
        sys.meta_path.insert(0, _EnableOnImport(explain=bool(os.environ.pop("FUSEDRNN_RUN_EXPLAIN", ""))))
    # Give way to the sitecustomize that this one hides. Python ignores the ImportError if there is none.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    del sys.modules[__name__]
    importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
