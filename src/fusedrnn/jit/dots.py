"""Dot products of bytes, in whichever instructions the target has. Every form gives the same sums.

A 32-bit lane holds four bytes. Lane by lane, a run of steps sums their products: of *weights*, stored with `bias`
added, and signed *factors*. The sum begins at a correction for that bias.

Without a dot product instruction, the first two and the last two bytes are summed apart, in 16 bits that may wrap
around on the way. So the caller promises that each of those two sums ends within 16 bits, and that the magnitudes
of two such neighbouring factors add up to at most 128, which keeps x86's multiplication from saturating.
"""

from abc import ABC, abstractmethod

from fusedrnn.jit.targets import Target
from fusedrnn.jit.values import Type, Value


class ByteDot(ABC):
    """All values are vectors of 32-bit integers."""

    bias = 128

    def correction(self, first: Value, last: Value) -> Value:
        """A sum's initial value, given the totals of the factors' first two bytes and of their last two."""
        return (first + last) * -self.bias

    @abstractmethod
    def step(self, total: Value, weights: Value, factors: Value) -> Value: ...

    def finish(self, total: Value) -> Value:
        return total


class _Vnni(ByteDot):
    def step(self, total: Value, weights: Value, factors: Value) -> Value:
        name = f"x86.avx512.vpdpbusd.{8 * total.type.size}"
        return total.code.scheduling_barrier(total.code.intrinsic(name, total.type, total, weights, factors))


class _Neon(ByteDot):
    bias = 0

    def step(self, total: Value, weights: Value, factors: Value) -> Value:
        operands = (total, weights.reinterpret("i8"), factors.reinterpret("i8"))
        total = total.code.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total.type, *operands)
        return total.code.scheduling_barrier(total)


class _Halves(ByteDot):
    """The portable form, which keeps two 16-bit sums in each lane."""

    def correction(self, first: Value, last: Value) -> Value:
        return first * -self.bias & 0xFFFF | last * -self.bias << 16

    def step(self, total: Value, weights: Value, factors: Value) -> Value:
        return (total.reinterpret("i16") + self._pairs(weights, factors)).reinterpret("i32")

    def _pairs(self, weights: Value, factors: Value) -> Value:
        weights, factors = weights.reinterpret("i16"), factors.reinterpret("i16")
        low, high = (factors << 8).ashr(8), factors.ashr(8)
        return (weights & 0xFF) * low + (weights >> 8) * high

    def finish(self, total: Value) -> Value:
        return (total << 16).ashr(16) + total.ashr(16)


class _X86Halves(_Halves):
    """A step takes two instructions. A 32-bit sum would need three, two of them multiplications."""

    def __init__(self, bytes_to_words: str, words_to_lanes: str) -> None:
        self._bytes_to_words, self._words_to_lanes = bytes_to_words, words_to_lanes

    def step(self, total: Value, weights: Value, factors: Value) -> Value:
        return total.code.scheduling_barrier(super().step(total, weights, factors))

    def _pairs(self, weights: Value, factors: Value) -> Value:
        words = Type("i16", 2 * weights.type.lanes)
        return weights.code.intrinsic(self._bytes_to_words, words, weights.reinterpret("i8"), factors.reinterpret("i8"))

    def finish(self, total: Value) -> Value:
        code, words = total.code, total.reinterpret("i16")
        return code.scheduling_barrier(code.intrinsic(self._words_to_lanes, total.type, words, words.like(1)))


def byte_dot(target: Target) -> ByteDot:
    """Chooses by the target's features alone, since an instruction that the CPU lacks would end the process."""
    size = target.vector_bytes
    if target.has("avx512vnni") or (target.has("avxvnni") and size <= 32):
        return _Vnni()
    if size == 64 and target.has("avx512bw"):
        return _X86Halves("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512")
    if size == 32 and target.has("avx2"):
        return _X86Halves("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd")
    return _Neon() if size == 16 and target.has("dotprod") else _Halves()
