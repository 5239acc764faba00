"""Bounds the stack that generated code uses, by reading its assembly. No function recurses, or has a growing frame."""

import re
from collections.abc import Callable, Collection
from functools import cache
from typing import TypeAlias

from fusedrnn.jit.targets import Target

_Pushes: TypeAlias = dict[str, Callable[..., int]]  # from a pattern's groups to the bytes that it takes

_RED_ZONE = 128  # which x86-64's and WebAssembly's leaf functions may use without moving the stack pointer
_PER_CALL = 16  # a return address, and what alignment adds


def _count(registers: str) -> int:
    return registers.count(",") + 1


_PUSHES: dict[str, _Pushes] = {
    "x86_64": {
        r"\bpushq\b": lambda: 8,
        r"\b(?:subq\s+\$|(?:addq|andq)\s+\$-)(\d+), %rsp": int,
    },
    "aarch64": {
        r"\[sp, #-(\d+)\]!": int,
        r"\bsub\s+\w+, (?:sp|x9), #(\d+)(, lsl #12)?": lambda size, shift: int(size) << 12 * bool(shift),
        r"\band\s+sp, \w+, #(0x\w+)": lambda mask: -int(mask, 16) % (1 << 64),
    },
    "armv7": {
        r"\bpush\s+\{(.*)\}": lambda registers: 4 * _count(registers),
        r"\bvpush\s+\{(.*)\}": lambda registers: 8 * _count(registers),
        r"\bsub\s+(?:sp|r4), sp, #(\d+)": int,
        r"\[sp, #-(\d+)\]!": int,
        r"\bbfc\s+(?:sp|r4), #0, #(\d+)": lambda bits: 1 << int(bits),
    },
    # This is the stack in linear memory. The engine has its own, for locals.
    "wasm32": {
        r"__stack_pointer\s+(?:local\.tee\s+\d+\s+)?i32\.const\s+(\d+)\s+i32\.sub"
        r"(?:\s+i32\.const\s+-(\d+)\s+i32\.and)?": (lambda size, alignment: int(size) + int(alignment or 0))
    },
}


def stack_bytes(assembly: str, target: Target, functions: Collection[str]) -> int:
    """The most that any chain of calls among these functions takes, apart from what the C library's functions use."""
    prefix = "_" * (target.system == "macos")
    _, *texts = re.split(rf"^{prefix}({'|'.join(functions)}):", assembly, flags=re.MULTILINE)
    bodies = dict(zip(texts[::2], texts[1::2], strict=True))
    assert bodies.keys() == set(functions)

    @cache
    def deepest(name: str) -> int:
        pushes = _PUSHES[target.architecture].items()
        frame = sum(size(*match.groups()) for pattern, size in pushes for match in re.finditer(pattern, bodies[name]))
        callees = re.findall(rf"^\s+(?:callq?|bl)\s+{prefix}(\w+)", bodies[name], re.MULTILINE)
        return frame + _PER_CALL + max((deepest(callee) for callee in callees if callee in bodies), default=_RED_ZONE)

    return max(map(deepest, bodies))
