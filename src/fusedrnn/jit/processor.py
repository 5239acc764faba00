"""The few instructions that differ between architectures."""

from collections.abc import Iterator
from contextlib import contextmanager

from fusedrnn.jit.builder import VOID, Code
from fusedrnn.jit.values import INT, INT32, PTR, Type, Value

PAGE = 4096
_MXCSR = 0x9FC0  # exceptions masked, round to nearest, denormals flushed on the way in and out
_FPCR = 1 << 24  # the same on Arm


def spin_hint(code: Code) -> None:
    """Tells the core that this is a spin loop."""
    if code.target.architecture == "x86_64":
        code.intrinsic("x86.sse2.pause", VOID)
    elif code.target.architecture == "aarch64":
        code.intrinsic("aarch64.hint", VOID, code.constant(1, INT32))


def ticks(code: Code) -> Value:
    """Reads a fine clock of unknown rate, for profiles. It is 0 where the architecture has none that we know."""
    name = {"x86_64": "readcyclecounter", "aarch64": "readsteadycounter"}.get(code.target.architecture)
    return code.intrinsic(name, INT) if name else code.constant(0)


def touch_stack(code: Code, size: int) -> None:
    """Reads each page of that many bytes below this frame, in order, since only that grows Windows' stack."""
    for depth in code.range(PAGE, size + PAGE, PAGE) if size else ():
        code.emit(INT32, f"load volatile i32, {code.intrinsic('stacksave.p0', PTR) + -depth}")


def half_to_float(bits: Value, code: Code) -> Value:
    """Converts finite float16 numbers, given as 16-bit integers, to float32. LLVM's fallback is a library call."""
    if code.target.architecture == "aarch64" or code.target.has("f16c"):
        return bits.reinterpret("half").to_float()
    wide = bits.resize(Type("i32", bits.type.lanes))
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + (127 - 15 << 23)
    subnormal = (magnitude.to_float() * 2.0**-24).reinterpret("i32")
    return ((magnitude < 0x400).select(subnormal, normal) | wide & 1 << 31).reinterpret("float")


@contextmanager
def denormals_flushed(code: Code) -> Iterator[None]:
    """Sets the floating-point mode, and afterwards restores the caller's mode and flags.

    LLVM may move arithmetic across the switch, so the body should only call functions.
    """
    if code.target.architecture == "x86_64":
        saved, wanted = code.stack(INT32), code.stack(INT32)
        code.intrinsic("x86.sse.stmxcsr", VOID, saved)
        code.store(code.constant(_MXCSR, INT32), wanted)
        code.intrinsic("x86.sse.ldmxcsr", VOID, wanted)
        yield
        code.intrinsic("x86.sse.ldmxcsr", VOID, saved)
    elif code.target.architecture == "aarch64":
        mode, flags = code.intrinsic("aarch64.get.fpcr", INT), code.intrinsic("aarch64.get.fpsr", INT)
        code.intrinsic("aarch64.set.fpcr", VOID, code.constant(_FPCR))
        yield
        code.intrinsic("aarch64.set.fpcr", VOID, mode)
        code.intrinsic("aarch64.set.fpsr", VOID, flags)
    elif code.target.architecture == "armv7":
        saved = code.intrinsic("arm.get.fpscr", INT32)
        code.intrinsic("arm.set.fpscr", VOID, code.constant(_FPCR, INT32))
        yield
        code.intrinsic("arm.set.fpscr", VOID, saved)
    else:  # WebAssembly has neither modes nor flags
        yield
