"""Emits the functions that a C program calls, around those of the graphs.

The caller's state may have any alignment, so it is laid out like this:

    | padding | turn | states | states | arena | a staging buffer for each argument |
    ^ state   ^ the next multiple of 64

The first byte holds the size of the padding. A program may copy its state to an address of another alignment; the next
call then finds that byte out of date, and moves the states. A step reads one set of states and writes the other, and
`turn` says which is which.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

from fusedrnn.graph.codegen.calls import Kernels
from fusedrnn.graph.export.interface import Blocks, Step
from fusedrnn.graph.ir import Graph
from fusedrnn.jit.builder import VOID, Code, Module, Signature
from fusedrnn.jit.processor import denormals_flushed, touch_stack
from fusedrnn.jit.values import BOOL, FLOATS, INT, INT32, PTR, Operand, Type, Value
from fusedrnn.kernels.primitives.panels import CACHE_LINE

CONSTANTS = "constants"  # the symbol of the weights and tables
_BYTE = Type("i8")


class EntryPoints:
    def __init__(
        self, module: Module, prefix: str, step: Step, blocks: Blocks | None, kernels: Mapping[Graph, Kernels]
    ) -> None:
        self._module, self._prefix, self._step, self._blocks, self._kernels = module, prefix, step, blocks, kernels
        self._size_t, self._itemsize = Type(f"i{8 * module.target.pointer_bytes}"), FLOATS[step.graph.dtype].size
        *offsets, self._set_bytes = _packed(self._bytes(step.inputs[name]) for name in step.state)
        self._state_offsets, self._arena = dict(zip(step.state, offsets, strict=True)), CACHE_LINE + 2 * self._set_bytes
        staged = (self._bytes(argument.shape) for argument in (blocks.long if blocks else step).arguments)
        *self._staging, end = _packed(staged, self._arena + max(each.arena_bytes for each in kernels.values()))
        self.state_bytes = CACHE_LINE + end

    def _bytes(self, shape: Sequence[int]) -> int:
        return self._itemsize * math.prod(shape)

    def define(self, touched_stack_bytes: int) -> None:
        """Defines them all, or defines them again. Each step first touches that much of the stack."""
        module, prefix, pointers = self._module, self._prefix, (PTR,) * len(self._step.arguments)
        with module.function(Signature(f"{prefix}_state_size", (), self._size_t)) as code:
            code.ret(self.state_bytes)
        with module.function(Signature(f"{prefix}_reset", (PTR,))) as code:
            self._call_libc(code, "memset", code.arguments[0], code.constant(0, INT32), self.state_bytes)
            code.store(_padding(code.arguments[0]).resize(_BYTE), code.arguments[0])

        def define_step(name: str, parameters: tuple[Type, ...], emit: Callable[..., None]) -> None:
            with module.function(Signature(f"{prefix}_{name}", (PTR, *parameters))) as code:
                touch_stack(code, touched_stack_bytes)
                base = self._aligned(code, code.arguments[0])
                with denormals_flushed(code):
                    emit(code, base, *code.arguments[1:])

        define_step("step", pointers, lambda code, *arguments: code.call(self._run(self._step), *arguments))
        if self._blocks:
            define_step("step_block", (self._size_t, *pointers), partial(self._emit_block, self._blocks))

    def _aligned(self, code: Code, state: Value) -> Value:
        """Returns the end of the padding. Memory that is all zeros will do as a state that was reset."""
        padding, stored = _padding(state), (code.load(_BYTE, state).resize(INT) - 1 & CACHE_LINE - 1) + 1
        with code.when(stored.not_equal(padding)):
            self._call_libc(code, "memmove", state + padding, state + stored, self._arena)
            code.store(padding.resize(_BYTE), state)
        return state + padding

    def _run(self, step: Step) -> Signature:
        """The function that runs one graph. It takes the aligned state and the arguments."""
        return self._module.shared_function((PTR,) * (1 + len(step.arguments)), partial(self._emit_run, step))

    def _emit_run(self, step: Step, code: Code) -> None:
        base, *addresses = code.arguments
        code.store(turn := code.load(INT32, base) ^ 1, base)
        old, new = (base + CACHE_LINE + (which & 1).resize(INT) * self._set_bytes for which in (~turn, turn))
        inputs = {name: old + offset for name, offset in self._state_offsets.items()}
        outputs = {step.state[name]: new + offset for name, offset in self._state_offsets.items()}
        given = list(zip(step.arguments, addresses, strict=True))
        written = [(at, at + self._bytes(argument.shape)) for argument, at in given if argument.is_output]
        for (argument, at), staging in zip(given, self._staging, strict=True):
            if argument.is_output:
                outputs[argument.name] = at
                continue
            # Audio is often processed in place, but a kernel may write an output before another has read an input.
            size, source = self._bytes(argument.shape), code.variable(at)
            overlaps = ((at < end) & (begin < at + size) for begin, end in written)
            with code.when(reduce(Value.__or__, overlaps, code.constant(False, BOOL))):
                self._call_libc(code, "memcpy", base + staging, at, size)
                source.value = base + staging
            inputs[argument.name] = source.value
        externals = [*(inputs[name] for name in step.inputs), *(outputs[name] for name in step.outputs)]
        self._kernels[step.graph].call(code, code.symbol(CONSTANTS), base + self._arena, externals)

    def _emit_block(self, blocks: Blocks, code: Code, base: Value, steps: Value, *addresses: Value) -> None:
        steps, done = steps.resize(INT), code.variable(0)
        for step, length in [(blocks.long, blocks.length), (blocks.single, 1)]:
            with code.loop() as break_if:
                break_if(steps - done.value < length)
                self._emit_piece(code, base, addresses, step, done.value, length, steps)
                done.value += length

    def _emit_piece(
        self, code: Code, base: Value, addresses: Sequence[Value], step: Step, time: Value, length: int, steps: Value
    ) -> None:
        """Runs `length` of the block's time steps. An argument is staged unless its part is contiguous."""
        assert self._blocks
        parts, copies = [], list[tuple[bool, Value, Value, int, int]]()
        for argument, axis, at, staging in zip(
            step.arguments, self._blocks.time_axes, addresses, self._staging, strict=True
        ):
            if axis is not None:
                rows, step_bytes = math.prod(argument.shape[:axis]), self._bytes(argument.shape[axis + 1 :])
                at += time * step_bytes
                if rows > 1:
                    copies.append((argument.is_output, at, at := base + staging, rows, step_bytes))
            parts.append(at)

        def copy_rows(outputs: bool) -> None:
            for _, callers, staged, rows, step_bytes in (copy for copy in copies if copy[0] == outputs):
                for row in code.range(0, rows):
                    ends = [staged + row * (length * step_bytes), callers + row * steps * step_bytes]
                    self._call_libc(code, "memcpy", ends[outputs], ends[not outputs], length * step_bytes)

        copy_rows(outputs=False)
        code.call(self._run(step), base, *parts)
        copy_rows(outputs=True)

    def _call_libc(self, code: Code, name: str, target: Value, source: Value, size: Operand) -> None:
        """WebAssembly has an instruction for each. Elsewhere LLVM's intrinsics might call others, such as `bzero`."""
        count = code.constant(size, self._size_t)
        if code.target.architecture == "wasm32":
            source, types = (source.resize(_BYTE), "p0") if name == "memset" else (source, "p0.p0")
            code.intrinsic(f"{name}.{types}.i32", VOID, target, source, count, code.constant(False, BOOL))
        else:
            code.call(Signature(name, (PTR, source.type, count.type), PTR), target, source, count)


def _padding(state: Value) -> Value:
    return CACHE_LINE - (state.address & CACHE_LINE - 1)


def _packed(sizes: Iterable[int], start: int = 0) -> list[int]:
    """The offsets of buffers that each begin a cache line, and then their end."""
    offsets = [start]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % CACHE_LINE)
    return offsets
