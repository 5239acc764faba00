"""The code of pointwise kernels and gathers."""

import numpy as np

from fusedrnn.cells.expressions import Expr, topological_order
from fusedrnn.cells.registry import OPERATIONS
from fusedrnn.graph.access import Access, Stream, access, loads_for, row_numbers
from fusedrnn.graph.codegen.kernel import KernelCode, period_of
from fusedrnn.graph.ir import CONSTANTS, Gather, Ids, Pointwise
from fusedrnn.jit.values import Value
from fusedrnn.kernels.elementwise.evaluation import emit_operation

_MOST_UNROLLED_COPIES = 16


def emit_pointwise(kernel: KernelCode, node: Pointwise) -> None:
    """Vectors that have the same pattern in every operand share a loop."""
    assert node.vectors
    code, (points, stores) = kernel.code, node.vectors
    vector = kernel.scalar._replace(lanes=points.shape[1])
    accesses = {leaf: access(kernel.graph, ids, points) for leaf, ids in node.operands.items()}
    counts = np.full(len(points), vector.lanes)  # of the lanes that are stored
    if node.destination:
        output, used = node.destination.output, (points >= 0).sum(1)
        may_overrun = output.padded & (stores + used == output.size) & (stores % vector.lanes == 0)
        counts = np.where(may_overrun, vector.lanes, used)
    patterns = row_numbers(np.stack([counts, *(found.patterns for found in accesses.values())], 1))

    for pattern in range(patterns.max() + 1):
        own = np.flatnonzero(patterns == pattern)
        for index in kernel.loop(len(own)):
            values: dict[Expr, Value] = {}
            for part in topological_order([node.expression]):
                if part in accesses:
                    values[part] = _load(kernel, accesses[part], node.operands[part][points[own]], own, index)
                elif isinstance(part.label, float):
                    values[part] = code.constant(part.label, vector)
                else:
                    values[part] = emit_operation(part, values)
            result, address = values[node.expression], kernel.at(kernel.result, stores[own], index)
            if node.reduction:
                code.store(_across_lanes(result, node.reduction), address)
            else:
                _store_first_lanes(kernel, result, int(counts[own[0]]), address)


def _load(kernel: KernelCode, found: Access, ids: Ids, own: Ids, index: Value) -> Value:
    """Loads one operand's vector, piece by piece. `ids` are those of this loop's vectors."""
    value, is_constant = None, found.constant_lanes[own[0]]
    if is_constant.any():
        value = _load_constants(kernel, ids, index)
    assert found.streams is not None
    for stream in found.streams:
        lanes = tuple(stream.lanes[own[0]].tolist())
        for start in loads_for(lanes):
            piece, picks = _load_piece(kernel, stream, own, index, start)
            mask = [lane if pick is None else len(lanes) + pick for lane, pick in enumerate(picks)]
            value = (piece if value is None else value).shuffle(piece, mask)
    assert value is not None
    return value


def _load_piece(
    kernel: KernelCode, stream: Stream, own: Ids, index: Value, start: int
) -> tuple[Value, list[int | None]]:
    """Returns a vector from memory, and for each of the operand's lanes, which of its lanes that takes."""
    code, lanes, room = kernel.code, stream.lanes[own[0]].tolist(), int(stream.room[own[0]])
    width, scalar = len(lanes), kernel.scalar
    address = kernel.at(kernel.buffers[stream.owner], stream.bases[own], index) + scalar.size * start
    picks = [distance - start if start <= distance < start + width else None for distance in lanes]
    if not any(picks):
        return code.load(scalar, address).broadcast(width), [None if p is None else n for n, p in enumerate(picks)]
    mask = code.lane_mask(room - start, width) if 0 < room < start + width else None
    return code.load(scalar._replace(lanes=width), address, mask), picks


def _load_constants(kernel: KernelCode, ids: Ids, index: Value) -> Value:
    """Constants are laid out to suit the loop: as scalars where they can be, and each distinct vector once."""
    values, vector = kernel.graph.values(ids), kernel.scalar._replace(lanes=ids.shape[1])
    bits = values.view(f"i{values.itemsize}")
    if not bits.any():
        return kernel.code.constant(0, vector)
    if (bits == bits[:, :1]).all():
        values, bits = values[:, :1], bits[:, :1]
    _, examples, numbers = np.unique(row_numbers(bits), True, True)
    if 2 * len(examples) > len(ids):
        examples = numbers = np.arange(len(ids))
    address = kernel.at(kernel.constant(values[examples]), numbers * values.shape[1], index)
    return (
        kernel.code.load(vector, address)
        if values.shape[1] > 1
        else kernel.code.load(kernel.scalar, address).broadcast(vector.lanes)
    )


def _across_lanes(vector: Value, operation: str) -> Value:
    combine = OPERATIONS[operation].emit
    assert combine
    while (lanes := vector.type.lanes) > 2:
        vector = combine(*(vector.shuffle(vector, range(start, start + lanes // 2)) for start in (0, lanes // 2)))
    return combine(vector.lane(0), vector.lane(1))


def _store_first_lanes(kernel: KernelCode, vector: Value, count: int, address: Value) -> None:
    """Stores ever smaller halves, since masked stores are slow on some CPUs and missing on others."""
    for size in (vector.type.lanes >> power for power in range(vector.type.lanes.bit_length())):
        if count & size:
            start = count & -2 * size
            piece = vector.shuffle(vector, range(start, start + size)) if size > 1 else vector.lane(start)
            kernel.code.store(piece, address + kernel.scalar.size * start)


def emit_gather(kernel: KernelCode, node: Gather) -> None:
    graph, code, scalar = kernel.graph, kernel.code, kernel.scalar
    targets = node.destination.offsets if node.destination else graph.offsets(node.ids)
    owners = graph.owners(node.source)
    order = np.lexsort([targets, owners])
    for own in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        if (owner := int(owners[own[0]])) == CONSTANTS:
            base, sources = kernel.constant(graph.values(node.source[own])), np.arange(len(own))
        else:
            base, sources = kernel.buffers[owner], graph.offsets(node.source[own])
        period = period_of(_MOST_UNROLLED_COPIES, sources, targets[own])
        reads, writes = sources.reshape(-1, period), targets[own].reshape(-1, period)
        for index in kernel.loop(len(reads)):
            source, target = kernel.at(base, reads[:, 0], index), kernel.at(kernel.result, writes[:, 0], index)
            for read, write in zip((reads[0] - reads[0, 0]).tolist(), (writes[0] - writes[0, 0]).tolist(), strict=True):
                code.store(code.load(scalar, source + scalar.size * read), target + scalar.size * write)
