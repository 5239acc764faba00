"""Places every node's buffer in one arena. Buffers share space unless they are live together, which keeps it cached."""

from fusedrnn.graph.ir import Graph, Matmul, Node, Scan
from fusedrnn.kernels.matmul.precisions import matmul_kernel
from fusedrnn.kernels.matmul.quantisation import Quantised
from fusedrnn.kernels.primitives.panels import CACHE_LINE, Format

_LINE = CACHE_LINE // 4  # in floats


def plan_memory(graph: Graph, format: Format) -> None:
    last_use = {source: time for time, node in enumerate(graph.nodes) for source in graph.sources(node)}
    live: list[tuple[int, int, int]] = []  # the begin and end of each buffer, and the last time that it is read
    for time, node in enumerate(graph.nodes):
        if getattr(node, "destination", None):
            continue
        live, size, begin = (
            sorted(block for block in live if block[2] >= time),
            _rounded(node.extent) + _workspace(node, format),
            0,
        )
        for other_begin, other_end, _ in live:
            if begin + size <= other_begin:
                break
            begin = other_end
        live.append((begin, begin + size, last_use[node.number]))
        graph.places[node.number] = begin
        graph.arena_size = max(graph.arena_size, begin + size + _LINE)  # a vector may be loaded from the last float


def workspace_offset(node: Node) -> int:
    """Where a kernel's own temporary memory begins, in floats from the start of its buffer."""
    return _rounded(node.extent)


def _workspace(node: Node, format: Format) -> int:
    if isinstance(node, Matmul) and isinstance(node.stored, Quantised):
        return _rounded(matmul_kernel(format, "int8").packed_a_bytes(*node.windows.shape[1:]) // 4)
    return node.body.arena_size if isinstance(node, Scan) else 0


def _rounded(floats: int) -> int:
    return floats + -floats % _LINE
