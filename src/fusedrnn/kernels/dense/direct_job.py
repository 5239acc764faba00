"""Lays out a pass of direct.py as one job."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.records import Words
from fusedrnn.kernels.costs import Machine
from fusedrnn.kernels.dense import direct
from fusedrnn.kernels.dense.filters import Order, filters
from fusedrnn.kernels.dense.images import Stage, Tensor, Windows, stage
from fusedrnn.kernels.dense.planning import Builder, Convolution, Split
from fusedrnn.kernels.dense.tasks import Local, Task, local
from fusedrnn.kernels.shared_units import training_unit
from fusedrnn.kernels.strips import Buffer, Format

_PIXELS = 192  # in a block
_MOST_STAGED = 4 << 20  # bytes for a block, as far as whole rows of windows allow
_TASKS = {  # each pass's own, and the one for its filters
    "forward": (direct.convolve, direct.pack_filters),
    "data": (direct.convolve_data, direct.pack_reverse_filters),
    "weights": (direct.convolve_weights, direct.unpack_filters),
}


def direct_job(format: Format, call: Convolution, machine: Machine) -> Callable[..., None]:
    builder, call = Builder(format, call, 0, machine), _simplified(call)
    (batch, channels, height, width), (_, outputs, down, across) = call.x.shape, call.y.shape
    order = Order(channels, call.w.shape[2], call.w.shape[3], channels < format.lanes and call.w.shape[3] > 1)
    depth, strips, kind, workspace = order.depth(format), format.strips(outputs), call.kind, builder.workspace
    weight_bytes = depth * strips * format.vector.size

    wanted = _PIXELS * (2 if kind == "weights" and weight_bytes > machine.l2_bytes else 1)
    image_bytes = (
        (height + 2 * call.padding[0]) * (width + 2 * call.padding[1]) * format.padded(channels) * format.scalar.size
    )
    wanted = min(wanted, max(1, down * across * _MOST_STAGED // image_bytes))
    split, extent = builder.split(batch * down, across, wanted, strips, weight_bytes), None
    units, own_strips = (split.groups if kind == "weights" else split.blocks), math.ceil(strips / split.parts)
    if kind == "data":
        split = _by_images(call, split, builder.threads, format.strips(channels))
        extent = (math.ceil(batch / split.groups) * (height + 2 * call.padding[0]), width + 2 * call.padding[1])
        units, own_strips = split.groups, strips
    pixels = split.block_rows * across

    most = max(4, machine.l2_bytes // (3 * pixels * format.vector.size))
    chunk = math.ceil(format.strips(depth) / math.ceil(format.strips(depth) / most))
    chunk = chunk if kind == "forward" else math.ceil(min(chunk, 24) / 3) * 3  # there it counts a product's strips
    pointwise = (order.height, order.width, *call.stride, *call.padding) == (1, 1, 1, 1, 0, 0) and kind != "data"
    windows = Windows((order.height, order.width), call.stride, call.padding, (down, across))
    x = stage(format, workspace, call.x, windows, split.block_rows, format.strips(channels), order.gapless, extent)
    rows, columns = (depth, strips) if kind == "forward" else (format.padded(outputs), format.strips(depth))
    group_bytes, sums = format.stride(rows) * columns, kind == "weights"
    weights = builder.scratch.address(group_bytes * (split.groups if sums else 1))
    pack = partial(
        direct.Direct.pack,
        x=x,
        y=call.y.words(),
        filters=filters(format, workspace, builder.tables, call.w, order),
        add=call.add,
        batch=batch,
        blocks=split.blocks,
        parts=split.parts,
        groups=split.groups,
        group_bytes=group_bytes,
        chunk=chunk,
        pointwise=pointwise,
        prefetch=weight_bytes // split.parts > machine.l2_bytes // 2,
        strip_places=builder.tables.add(_strip_places(format, order, x)),
        weights=Buffer.pack(base=weights, stride=format.stride(rows)),
        patches=local(format, workspace, pixels, chunk * (not pointwise)),
        outputs=local(format, workspace, pixels, own_strips),
        transposed_outputs=local(format, workspace, own_strips * format.lanes, format.strips(pixels) * sums),
    )
    main, moving = (Task(emit.__name__, emit, format, training_unit(format)) for emit in _TASKS[kind])
    return builder.job(pack, (main, units * split.parts), (moving, strips), weight_bytes)


def _by_images(call: Convolution, split: Split, threads: int, strips: int) -> Split:
    """For the data's gradient. Its `blocks` are those of one group."""
    batch, _, down, across = call.y.shape
    groups = min(batch, math.ceil(min(batch, split.blocks) / threads) * threads)
    rows = math.ceil(batch / groups) * down
    blocks = math.ceil(rows / max(1, round(_PIXELS / across)))
    return Split(blocks, math.ceil(rows / blocks), min(strips, threads // math.gcd(groups, threads)), groups)


def _simplified(call: Convolution) -> Convolution:
    """A single window has no stride. A 1 x 1 filter reads only some pixels, and cares nothing for their rows."""
    (down, across), (_, _, height, width) = call.stride, call.y.shape
    call = call._replace(stride=(down if height > 1 else 1, across if width > 1 else 1))
    if call.w.shape[2:] != (1, 1) or any(call.padding) or (call.kind == "data" and call.x.shape[2:] != (height, width)):
        return call
    if call.kind != "data":
        (slot, shape, strides), (down, across) = call.x, call.stride
        x = Tensor(slot, (*shape[:2], *call.y.shape[2:]), (*strides[:2], strides[2] * down, strides[3] * across))
        call = call._replace(x=x, stride=(1, 1))
    if call.stride != (1, 1) or any(tensor.strides[2] != tensor.strides[3] * width for tensor in (call.x, call.y)):
        return call
    rows = max(count for count in range(1, max(1, _PIXELS // 2 // width) + 1) if height % count == 0)

    def widened(tensor: Tensor) -> Tensor:
        slot, shape, (image, channel, row, pixel) = tensor
        return Tensor(slot, (*shape[:2], height // rows, width * rows), (image, channel, row * rows, pixel))

    return call._replace(x=widened(call.x), y=widened(call.y))


def _strip_places(format: Format, order: Order, staged: Words) -> NDArray[np.int64]:
    """As in `Direct`."""
    pitch, width = (staged[Stage.word_of(name)] for name in ("pixel_bytes", "staged_width"))
    step = format.vector.size if order.gapless else staged[Stage.word_of("staged") + Local.word_of("stride")]
    runs, run = (1, order.channels * order.width) if order.gapless else (order.width, order.channels)
    row, column, strip = np.indices((order.height, runs, format.strips(run)))
    return np.stack([(row * width + column) * pitch + strip * step, run - strip * format.lanes], -1)
