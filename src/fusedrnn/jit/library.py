"""From a generator to running code, by way of the cache."""

import hashlib
import threading
import time
from collections.abc import Callable
from functools import cache as memoize
from pathlib import Path
from typing import NamedTuple

from fusedrnn.jit import cache, compiler
from fusedrnn.jit.builder import Module
from fusedrnn.jit.records import PYTHON_LAYOUT
from fusedrnn.jit.targets import Target
from fusedrnn.runtime import debug, system

_GENERATOR_FOLDERS = ("runtime", "jit", "cells", "kernels")

_lock = threading.RLock()
_linked: set[tuple[str, Target]] = set()
system.around_fork(before=_lock.acquire, in_child=_lock.release)  # a child must not inherit LLVM half-way


class Unit(NamedTuple):
    """What is compiled and cached as one. Its name must spell out everything that `generate` is given."""

    name: str
    target: Target
    generate: Callable[[Module], None]
    needs: tuple["Unit", ...] = ()

    def ir(self) -> str:
        module = Module(self.target)
        self.generate(module)
        return str(module)

    def address(self, symbol: str) -> int:
        """Of one of its functions, or of theirs that it needs. Compiles it if need be."""
        with _lock:
            self._link()
            return compiler.address_of(symbol, self.target)

    def _link(self) -> None:
        if (self.name, self.target) not in _linked:
            for unit in self.needs:
                unit._link()
            compiler.link(self._object_code(), self.target)
            _linked.add((self.name, self.target))

    def _object_code(self) -> bytes:
        identity = (_generator_digest(), compiler.LLVM_VERSION, self.target, PYTHON_LAYOUT)
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        entry = f"{self.name}-{key[:24]}{cache.SUFFIX}"
        if debug.level() >= debug.DUMP:
            cache.write_file(f"{self.name}.ll", self.ir().encode())
            cache.write_file(f"{self.name}.s", compiler.assembly(self.ir(), self.target).encode())
            debug.log(f"dumped {cache.directory() / self.name}.ll and .s")
        if code := cache.read(entry):
            debug.log(f"loaded {self.name} from the cache")
            return code
        start = time.perf_counter()
        code = compiler.object_code(self.ir(), self.target)
        debug.log(f"compiled {self.name} in {time.perf_counter() - start:.2f} s")
        cache.write(entry, code)
        return code


@memoize
def _generator_digest() -> str:
    package = Path(__file__).parent.parent
    paths = sorted(path for folder in _GENERATOR_FOLDERS for path in (package / folder).glob("*.py"))
    # Without sources, as in a zipped application, no entry can be trusted to be ours.
    sources = b"\0".join(path.read_bytes() for path in paths) or str(time.time_ns()).encode()
    return hashlib.sha256(sources).hexdigest()
