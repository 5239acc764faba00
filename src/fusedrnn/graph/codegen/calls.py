"""Emits the function that runs a whole graph, by calling its kernels in order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from fusedrnn.graph.codegen.kernel import ConstantData, KernelCode
from fusedrnn.graph.codegen.matmul import emit_matmul
from fusedrnn.graph.codegen.pointwise import emit_gather, emit_pointwise
from fusedrnn.graph.ir import Gather, Graph, Matmul, Node, Pointwise, Scan
from fusedrnn.graph.passes.memory import workspace_offset
from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.values import PTR, Value
from fusedrnn.kernels.primitives.panels import Format

_EMITTERS: dict[type[Node], Callable[..., None]] = {Pointwise: emit_pointwise, Matmul: emit_matmul, Gather: emit_gather}


class Kernels:
    """Defines a function for each of a graph's nodes, and collects their constant data."""

    def __init__(self, module: Module, format: Format, graph: Graph, data: ConstantData) -> None:
        self._graph, self._sources = graph, {node: graph.sources(node) for node in graph.nodes}
        self._functions: dict[Node, tuple[Signature, int]] = {}  # each with the offset of its constant data
        self._bodies: dict[Node, Kernels] = {}
        for node, sources in self._sources.items():
            if isinstance(node, Scan):
                self._bodies[node] = Kernels(module, format, node.body, data)
                continue
            start, emit = (
                len(data.bytes),
                partial(_emit, graph=graph, format=format, data=data, node=node, sources=sources),
            )
            self._functions[node] = (module.shared_function((PTR,) * (2 + len(sources)), emit), start)

    def call(
        self,
        code: Code,
        constants: Value,
        arena: Value,
        externals: Sequence[Value],
        after_each: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`externals` are the addresses of the inputs and then the outputs. `after_each` is told each node's place."""
        graph = self._graph
        buffers = {node.number: at for node, at in zip([*graph.inputs, *graph.outputs], externals, strict=True)}
        for place, (node, sources) in enumerate(self._sources.items()):
            destination = getattr(node, "destination", None)
            buffers[node.number] = (
                buffers[destination.output.number] if destination else arena + 4 * graph.places[node.number]
            )
            if isinstance(node, Scan):
                self._call_scan(code, constants, node, buffers)
            else:
                function, start = self._functions[node]
                code.call(function, constants + start, buffers[node.number], *(buffers[source] for source in sources))
            after_each(place)

    def _call_scan(self, code: Code, constants: Value, node: Scan, buffers: Mapping[int, Value]) -> None:
        graph, steps, history = self._graph, len(node.sequence), buffers[node.number]
        sequence, *others = (buffers[int(graph.owners(ids.flat[0]))] for ids in node.reads())
        states, invariants = [code.variable(at) for at in others[: len(node.states)]], others[len(node.states) :]
        sequence_stride, firsts = int(graph.offsets(node.sequence[1, 0])), [node.first]
        for state in node.states[:-1]:
            firsts.append(firsts[-1] + state.size)
        for step in code.do_range(0, steps, 1):
            new = [history + step * (4 * node.extent // steps) + 4 * int(graph.offsets(first)) for first in firsts]
            externals = [sequence + step * (4 * sequence_stride), *(state.value for state in states), *invariants, *new]
            self._bodies[node].call(code, constants, history + 4 * workspace_offset(node), externals)
            for state, address in zip(states, new, strict=True):
                state.value = address


def _emit(code: Code, graph: Graph, format: Format, data: ConstantData, node: Node, sources: list[int]) -> None:
    _EMITTERS[type(node)](KernelCode(code, graph, format, data, sources), node)
