"""Finds libdnnl 3.x, and calls it."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from fusedrnn.runtime import system

_VARIABLE = "FUSEDRNN_ONEDNN_LIBRARY"
_ADVICE = f"Install it with pip install '.[onednn]' (Linux on x86-64), or set {_VARIABLE} to a libdnnl 3.x"
_CPU, _OUT_OF_MEMORY, _UNIMPLEMENTED, _OMP_PAUSE_SOFT = 1, 1, 3, 1


class Library:
    def __init__(self, path: str) -> None:
        try:
            self.c = ctypes.CDLL(path)
            self.c.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
        except (OSError, AttributeError) as error:
            raise ImportError(f"the onednn back end cannot load oneDNN: {error}. {_ADVICE}") from None
        self.version = ".".join(map(str, self.c.dnnl_version().contents))
        if not self.version.startswith("3."):
            raise ImportError(f"the onednn back end needs oneDNN 3, but {path} is version {self.version}. {_ADVICE}")
        self.c.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
        self.c.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
        self.engine = self.create("engine", _CPU, ctypes.c_size_t(0))
        self._openmp = hasattr(self.c, "omp_set_num_threads")
        if hasattr(self.c, "omp_pause_resource_all"):  # a team that exists at a fork hangs the child
            system.on_fork(before=lambda: self.c.omp_pause_resource_all(_OMP_PAUSE_SOFT), in_child=lambda: None)

    def call(self, name: str, *arguments: Any) -> None:
        """Arguments other than an int must be ctypes values."""
        status = getattr(self.c, f"dnnl_{name}")(*arguments)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"oneDNN ran out of memory in dnnl_{name}")
        if status == _UNIMPLEMENTED:
            raise ValueError(f"oneDNN {self.version} cannot run this problem on this CPU: dnnl_{name} refused it")
        if status:
            raise RuntimeError(f"oneDNN's dnnl_{name} failed with status {status}")

    def create(self, kind: str, *arguments: Any, how: str = "") -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self.call(f"{kind}_create{how}", ctypes.byref(handle), *arguments)
        return handle

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        """Only an OpenMP build takes a thread count. The setting is per thread, and PyTorch may share it."""
        before = self.set_threads(count)
        try:
            yield
        finally:
            self.set_threads(before)

    def set_threads(self, count: int) -> int:
        """Returns the setting that it replaces."""
        if not self._openmp:
            return count
        before: int = self.c.omp_get_max_threads()
        self.c.omp_set_num_threads(count)
        return before


@cache
def library() -> Library:
    return Library(os.environ.get(_VARIABLE) or _find())


def _find() -> str:
    from ctypes.util import find_library
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):  # the wheel puts it outside site-packages
        for file in metadata.files("onednn-cpu-gomp") or []:
            if file.name == "libdnnl.so.3":
                return str(file.locate())
    if found := find_library("dnnl"):
        return found
    raise ImportError(f"the onednn back end needs oneDNN, which was not found. {_ADVICE}")
