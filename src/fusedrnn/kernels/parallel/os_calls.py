"""The operating system's functions that the thread pool calls.

Generated code reaches them through a table, so it links with no library. Only Linux has them all: elsewhere the
table has just a clock, and plans run on one thread.
"""

import ctypes
import sys
import time

from fusedrnn.jit.builder import Code, Signature
from fusedrnn.jit.records import WORD
from fusedrnn.jit.values import INT, INT32, PTR, Operand, Type, Value
from fusedrnn.runtime import system

_FUNCTIONS = {
    signature.name: signature
    for signature in [
        Signature("clock_gettime", (INT32, PTR), INT32),
        Signature("GetTickCount64", (), INT),
        Signature("usleep", (INT32,), INT32),
        Signature("sem_init", (PTR, INT32, INT32), INT32),
        Signature("sem_post", (PTR,), INT32),
        Signature("sem_wait", (PTR,), INT32),
        Signature("sched_getcpu", (), INT32),
        Signature("sched_getaffinity", (INT32, INT, PTR), INT32),
        Signature("sched_setaffinity", (INT32, INT, PTR), INT32),
    ]
}
_ENTRIES = [*_FUNCTIONS, "clock_id"]
_CPU_SET_WORDS = 16

TABLE_WORDS = len(_ENTRIES)


def os_table() -> list[int]:
    """The table for this process, with 0 for each function that it lacks."""
    if sys.platform == "win32":
        entries = {"GetTickCount64": system.function_address("GetTickCount64", ctypes.WinDLL("kernel32"))}
    else:
        names = _FUNCTIONS.keys() - {"GetTickCount64"} if system.LINUX else {"clock_gettime"}
        entries = {name: system.function_address(name) for name in names} | {"clock_id": time.CLOCK_MONOTONIC}
    return [entries.get(name, 0) for name in _ENTRIES]


class OsCalls:
    """Emits calls through the table at an address."""

    def __init__(self, code: Code, table: Value) -> None:
        self._code, self._table = code, table

    def _entry(self, type: Type, name: str) -> Value:
        return self._code.load(type, self._table + _ENTRIES.index(name) * WORD)

    def call(self, name: str, *arguments: Operand) -> Value:
        return self._code.call(_FUNCTIONS[name], *arguments, at=self._entry(PTR, name))

    def return_nanoseconds(self) -> None:
        """Emits the body of a function that reads the monotonic clock."""
        code = self._code
        with code.when(self._entry(PTR, "clock_gettime").equal(0)):
            code.ret(self.call("GetTickCount64") * 1_000_000)
        long = Type(f"i{8 * code.target.pointer_bytes}")
        timespec = code.stack(long, 2)
        self.call("clock_gettime", self._entry(INT32, "clock_id"), timespec)
        seconds, nanoseconds = (code.load(long, timespec + field * long.size).resize(INT) for field in range(2))
        code.ret(seconds * 1_000_000_000 + nanoseconds)

    def current_cpu(self) -> Value:
        return self.call("sched_getcpu").resize(INT)

    def migrate_from(self, cpu: Value) -> None:
        """Moves this thread off a CPU, by taking that one out of its affinity and then putting it back."""
        code, size = self._code, _CPU_SET_WORDS * WORD
        allowed = code.stack(INT, _CPU_SET_WORDS)
        with (
            code.when((cpu >= 0) & (cpu < 8 * size)),
            code.when(self.call("sched_getaffinity", 0, size, allowed).equal(0)),
        ):
            address = allowed + (cpu >> 6) * WORD
            word = code.load(INT, address)
            narrowed = word - (word & (code.constant(1) << (cpu & 63)))
            code.store(narrowed, address)
            with code.when(self.call("sched_setaffinity", 0, size, allowed).equal(0)):
                self.call("sched_getaffinity", 0, size, allowed)
                with code.when(code.load(INT, address).equal(narrowed)):  # unless someone has set it meanwhile
                    code.store(word, address)
                    self.call("sched_setaffinity", 0, size, allowed)
