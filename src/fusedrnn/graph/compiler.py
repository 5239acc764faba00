"""From a graph to an executable: the passes in their order, and then code generation."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fusedrnn.graph.codegen.calls import Kernels
from fusedrnn.graph.codegen.kernel import ConstantData
from fusedrnn.graph.executable import Executable, define_entry_points
from fusedrnn.graph.ir import Gather, Graph, Matmul, Scan
from fusedrnn.graph.passes.alternation import early_nodes
from fusedrnn.graph.passes.dead_code import remove_dead_nodes
from fusedrnn.graph.passes.fusion import fuse_pointwise
from fusedrnn.graph.passes.gathers import insert_gathers
from fusedrnn.graph.passes.layout import choose_layouts, copy_operands
from fusedrnn.graph.passes.memory import Schedule, plan_memory
from fusedrnn.graph.passes.narrowing import Narrowing, narrow_weights
from fusedrnn.jit.builder import Module
from fusedrnn.kernels.primitives.panels import Format
from fusedrnn.runtime import debug

MOST_KERNELS = 2000


def define_kernels(module: Module, data: ConstantData, graph: Graph, narrowing: Narrowing | None) -> Kernels:
    """Runs the passes, which change the graph, and adds its code to the module and its constants to the data."""
    format = Format(module.target, graph.dtype)
    schedules = {each: Schedule() for each in _with_bodies(graph)}

    def alternate(each: Graph) -> None:
        schedules[each].early = early_nodes(each) if each is graph else []

    passes: dict[str, Callable[[Graph], None]] = {
        "remove dead nodes": remove_dead_nodes,
        "narrow weights": partial(narrow_weights, narrowing=narrowing),
        "copy operands": partial(copy_operands, lanes=format.lanes),
        "fuse pointwise": fuse_pointwise,
        "choose layouts": partial(choose_layouts, lanes=format.lanes),
        "insert gathers": insert_gathers,
        "alternate calls": alternate,
        "plan memory": partial(plan_memory, format=format, schedules=schedules),
    }
    for name, run in passes.items():
        for each in _with_bodies(graph):
            run(each)
        if debug.level():
            debug.log(f"the graph after {name}:\n{graph}")
        if name == "fuse pointwise" and (count := sum(len(each.nodes) for each in _with_bodies(graph))) > MOST_KERNELS:
            raise ValueError(f"the model needs {count:,} kernels, and at most {MOST_KERNELS:,} are compiled")
    return Kernels(module, format, graph, schedules, data)


def compile_graph(graph: Graph, format: Format, narrowing: Narrowing | None = None) -> Executable:
    """Compiles the graph for use in this process."""
    module, data = Module(format.target), ConstantData()
    kernels, externals = define_kernels(module, data, graph, narrowing), len(graph.inputs) + len(graph.outputs)
    define_entry_points(module, kernels.call, externals)
    nodes = [node for each in _with_bodies(graph) for node in each.nodes]
    return Executable(
        name=f"graph_{hashlib.sha256(str(module).encode()).hexdigest()[:24]}",
        ir=str(module),
        constants=np.frombuffer(data.bytes, np.uint8),
        arena_bytes=kernels.arena_bytes,
        externals=externals,
        narrowed=sum(isinstance(node, Matmul) and node.stored is not None for node in nodes),
        gathered=sum(node.size for node in graph.nodes if isinstance(node, Gather)),
        kernels=[f"{node.label}: {type(node).__name__} {node.describe().splitlines()[0]}" for node in graph.nodes],
    )


def multiply_adds(graph: Graph) -> int:
    """The arithmetic of one run's matmuls."""
    matmuls = sum(node.size * node.windows.shape[2] for node in graph.nodes if isinstance(node, Matmul))
    return matmuls + sum(
        len(node.sequence) * multiply_adds(node.body) for node in graph.nodes if isinstance(node, Scan)
    )


def _with_bodies(graph: Graph) -> Iterator[Graph]:
    """The bodies of its scans come first, since it needs to know their memory."""
    for node in list(graph.nodes):
        if isinstance(node, Scan):
            yield from _with_bodies(node.body)
    yield graph
