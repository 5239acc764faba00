"""Libraries of generated functions, which are compiled, or read from the cache, when first needed."""

import hashlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fusedrnn.jit import cache, compiler
from fusedrnn.jit.builder import Module
from fusedrnn.jit.targets import Target
from fusedrnn.runtime import debug, system


def digest_of_sources(*packages: str) -> str | None:
    """Identifies the code that generates something, for the key under which that is cached."""
    paths = sorted(path for name in packages for path in (Path(__file__).parent.parent / name).rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest() if paths else None


# Taken at import, since an upgrade may replace the files while the old code is still running. Without sources,
# as in a zipped application, entries of different versions cannot be told apart, and the cache is not used.
_GENERATOR = digest_of_sources("runtime", "jit", "cells", "kernels")

_lock = threading.RLock()
_linked: set[tuple[str, Target]] = set()
_addresses: dict[tuple[str, Target], int] = {}
# A forked child must not inherit LLVM in the middle of a compilation.
system.on_fork(before=_lock.acquire, in_parent=_lock.release, in_child=_lock.release)


class Library(NamedTuple):
    """A group of functions that is compiled and cached as one. Its name must spell out all that its code depends on."""

    name: str
    target: Target
    generate: Callable[[Module], None] | str  # or the IR itself
    needs: tuple["Library", ...] = ()

    def ir(self) -> str:
        if isinstance(self.generate, str):
            return self.generate
        module = Module(self.target)
        self.generate(module)
        return str(module)

    def function(self, name: str | None = None) -> "FunctionRef":
        """One of its functions; by default, the one that has the library's own name."""
        return FunctionRef(self, name or self.name)

    def _link(self) -> None:
        if (self.name, self.target) not in _linked:
            for library in self.needs:
                library._link()
            compiler.load(self._object_code(), self.target)
            _linked.add((self.name, self.target))

    def _object_code(self) -> bytes:
        identity = (_GENERATOR, compiler.LLVM_VERSION, self.target)
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        entry = f"{self.name}-{key[:24]}{cache.SUFFIX}"
        if debug.level() >= debug.DUMP:
            cache.write_file(f"{self.name}.ll", self.ir().encode())
            cache.write_file(f"{self.name}.s", compiler.assembly(self.ir(), self.target).encode())
            debug.log(f"dumped {cache.directory() / self.name}.ll and .s")
        if _GENERATOR and (code := cache.read(entry)):
            debug.log(f"loaded {self.name} from the cache")
            return code
        start = time.perf_counter()
        code = compiler.object_code(self.ir(), self.target)
        debug.log(f"compiled {self.name} in {time.perf_counter() - start:.2f} s")
        if _GENERATOR:
            cache.write(entry, code)
        return code


class FunctionRef(NamedTuple):
    """A generated function, by name. Nothing is compiled until its address is asked for."""

    library: Library
    name: str

    def address(self) -> int:
        key = (self.name, self.library.target)
        if key not in _addresses:
            with _lock:
                self.library._link()
                _addresses[key] = compiler.address_of(*key)
        return _addresses[key]
