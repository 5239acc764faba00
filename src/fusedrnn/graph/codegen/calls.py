"""Emits the function that runs a whole graph, by calling its kernels in order."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from fusedrnn.graph.codegen.kernel import ConstantData, KernelCode
from fusedrnn.graph.codegen.matmul import emit_matmul
from fusedrnn.graph.codegen.pointwise import emit_gather, emit_pointwise
from fusedrnn.graph.ir import Gather, Graph, Matmul, Node, Pointwise, Scan
from fusedrnn.graph.passes.memory import Schedule, workspace_offset
from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.values import BOOL, INT, PTR, Value
from fusedrnn.kernels.primitives.panels import Format

_EMITTERS: dict[type[Node], Callable[..., None]] = {Pointwise: emit_pointwise, Matmul: emit_matmul, Gather: emit_gather}


class Kernels:
    """Defines a function for each of a graph's nodes, and collects their constant data."""

    def __init__(
        self, module: Module, format: Format, graph: Graph, schedules: Mapping[Graph, Schedule], data: ConstantData
    ) -> None:
        self._schedule, self._itemsize = schedules[graph], format.scalar.size
        self.arena_bytes = self._itemsize * self._schedule.arena_size
        self._graph, self._sources = graph, {node: graph.sources(node) for node in graph.nodes}
        self._functions: dict[Node, tuple[Signature, int]] = {}  # each with the offset of its constant data
        self._bodies: dict[Node, Kernels] = {}
        for node, sources in self._sources.items():
            if isinstance(node, Scan):
                self._bodies[node] = Kernels(module, format, node.body, schedules, data)
                continue
            start = len(data.bytes)
            emit = partial(_emit, graph=graph, format=format, data=data, node=node, sources=sources)
            self._functions[node] = (
                module.shared_function((BOOL, *[PTR] * (2 + len(sources))), emit),
                data.share(start),
            )

    def call(
        self,
        code: Code,
        constants: Value,
        arena: Value,
        externals: Sequence[Value],
        after_each: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`externals` are the addresses of the inputs and then the outputs. `after_each` is told each node's place."""
        graph, schedule, places = self._graph, self._schedule, {node: n for n, node in enumerate(self._graph.nodes)}
        buffers = {node.number: at for node, at in zip([*graph.inputs, *graph.outputs], externals, strict=True)}
        backwards = code.constant(False, BOOL)
        if schedule.early:  # the word may start as anything
            code.store(turn := code.load(INT, arena) ^ 1, arena)
            backwards = (turn & 1).not_equal(0)

        def buffer(number: int) -> Value:
            if destination := getattr(graph.numbered[number], "destination", None):
                return buffers[destination.output.number]
            return buffers[number] if number in buffers else arena + self._itemsize * schedule.places[number]

        def run(node: Node) -> None:
            if isinstance(node, Scan):
                self._call_scan(code, constants, node, buffer)
            else:
                function, start = self._functions[node]
                code.call(function, backwards, constants + start, *map(buffer, [node.number, *self._sources[node]]))
            after_each(places[node])

        for node in schedule.early:
            with code.when(backwards):
                run(node)
        for node in graph.nodes:
            with code.when(~backwards) if node in schedule.early else nullcontext():
                run(node)

    def _call_scan(self, code: Code, constants: Value, node: Scan, buffer: Callable[[int], Value]) -> None:
        graph, steps, history, size = self._graph, len(node.sequence), buffer(node.number), self._itemsize
        sequence, *others = (buffer(int(graph.owners(ids).flat[0])) for ids in node.reads())
        states, invariants = [code.variable(at) for at in others[: len(node.states)]], others[len(node.states) :]
        sequence_stride = size * int(graph.offsets(node.sequence)[1, 0])
        offsets = graph.offsets(node.first + np.cumsum([0, *(state.size for state in node.states[:-1])])).tolist()
        for step in code.do_range(0, steps, 1):
            new = [history + step * (size * node.extent // steps) + size * offset for offset in offsets]
            externals = [sequence + step * sequence_stride, *(state.value for state in states), *invariants, *new]
            self._bodies[node].call(code, constants, history + size * workspace_offset(node), externals)
            for state, address in zip(states, new, strict=True):
                state.value = address


def _emit(code: Code, graph: Graph, format: Format, data: ConstantData, node: Node, sources: list[int]) -> None:
    _EMITTERS[type(node)](KernelCode(code, graph, format, data, sources), node)
