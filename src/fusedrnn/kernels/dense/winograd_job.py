"""Lays out a pass of winograd.py as one job."""

import math
from collections.abc import Callable
from functools import partial

from fusedrnn.jit.records import Words
from fusedrnn.kernels.costs import Machine
from fusedrnn.kernels.dense.filters import Order, filters
from fusedrnn.kernels.dense.images import Windows, stage
from fusedrnn.kernels.dense.planning import Builder, Convolution
from fusedrnn.kernels.dense.tasks import Local, Task, local
from fusedrnn.kernels.dense.transforms import transforms_unit
from fusedrnn.kernels.dense.winograd import Passes, Winograd
from fusedrnn.kernels.shared_units import training_unit
from fusedrnn.kernels.strips import Buffer, Format, odd_lines

_TASKS = {  # each pass's own, and the one for its filters
    "forward": (Passes.forward, Passes.packing),
    "data": (Passes.forward, Passes.reverse_packing),
    "weights": (Passes.weights, Passes.unpacking),
}


def winograd_job(format: Format, call: Convolution, tile: int, machine: Machine) -> Callable[..., None]:
    builder, (x, w, y), padding, kind = Builder(format, call, tile, machine), call[:3], call.padding, call.kind
    if kind == "data":
        x, y, padding = y, x, (2 - padding[0], 2 - padding[1])
    (batch, channels, _, _), (_, outputs, height, width), workspace = x.shape, y.shape, builder.workspace
    grid, steps, points = (math.ceil(height / tile), math.ceil(width / tile)), (tile, tile), (tile + 2) ** 2
    depth, strips = format.padded(channels), format.strips(outputs)
    weight_bytes = points * depth * strips * format.vector.size

    # Few tiles keep their transforms in the L2 cache, and many repay the fetching of large weights.
    wanted = 128 if kind == "weights" else min(max(24, weight_bytes >> 16), 96)
    blocks, block_rows, parts, groups = builder.split(batch * grid[0], grid[1], wanted, strips, weight_bytes)
    tiles, own_strips = block_rows * grid[1], math.ceil(strips / parts)

    def planes(count: int) -> tuple[Words, int]:
        stride = format.stride(tiles + format.lanes)
        plane = odd_lines(count * stride)
        return Local.pack(offset=workspace.reserve(points * plane), stride=stride), plane

    (inputs, inputs_plane), (results, outputs_plane) = planes(format.strips(channels)), planes(own_strips)
    weights_plane, windows = (
        odd_lines(strips * format.stride(depth)),
        Windows((tile + 2, tile + 2), steps, padding, grid),
    )
    transposed = {"forward": (0, 0), "data": (9 * format.lanes, strips), "weights": (depth, format.strips(tiles))}
    pack = partial(
        Winograd.pack,
        x=stage(format, workspace, x, windows, block_rows, format.strips(channels)),
        y=stage(format, workspace, y, Windows(steps, steps, (0, 0), grid), block_rows, own_strips),
        filters=filters(format, workspace, builder.tables, w, Order(w.shape[1], 3, 3, False), flipped=kind == "data"),
        add=call.add,
        batch=batch,
        blocks=blocks,
        parts=parts,
        groups=groups,
        group_bytes=points * weights_plane,
        prefetch=weight_bytes // parts > machine.l2_bytes // 2,
        depth=depth,
        weights=Buffer.pack(base=builder.scratch.address(groups * points * weights_plane), stride=format.stride(depth)),
        weights_plane=weights_plane,
        inputs=inputs,
        inputs_plane=inputs_plane,
        outputs=results,
        outputs_plane=outputs_plane,
        transposed=local(format, workspace, *transposed[kind]),
    )
    main, moving = (_task(format, tile, method) for method in _TASKS[kind])
    units = (groups if kind == "weights" else blocks) * parts
    return builder.job(pack, (main, units), (moving, format.strips(w.shape[0])), weight_bytes)


def _task(format: Format, tile: int, method: Callable[[Passes], None]) -> Task:
    name, needs = f"winograd_{tile}_{method.__name__}", (training_unit(format), transforms_unit(format, tile))
    return Task(name, lambda code, format: method(Passes(code, format, tile)), format, *needs)
