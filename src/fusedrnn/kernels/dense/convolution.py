"""Plans a convolution's pass, and lays it out as one job."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import Words
from fusedrnn.kernels.dense import direct
from fusedrnn.kernels.dense.filters import Order, Tables, filters
from fusedrnn.kernels.dense.images import Pair, Stage, Tensor, Windows, stage
from fusedrnn.kernels.dense.tasks import Local, local, multiply_add_cycles, packer, with_transposes
from fusedrnn.kernels.dense.transforms import transforms_unit
from fusedrnn.kernels.dense.winograd import Passes, Winograd
from fusedrnn.kernels.job import FIRST_SLOT, Job, Scratch
from fusedrnn.kernels.planner import Machine
from fusedrnn.kernels.strips import Buffer, Format, odd_lines
from fusedrnn.runtime import debug
from fusedrnn.runtime.memory import Arena

X_SLOT, W_SLOT, Y_SLOT, _TABLE_SLOT = range(FIRST_SLOT, FIRST_SLOT + 4)

Pass = Literal["forward", "data", "weights"]

_THREAD_CYCLES = 25_000  # the least work that is worth a thread
_PIXELS = 192  # in a block
_TRANSFORM_CYCLES = 5  # for a vector at one point, with its way through memory
_LARGE_SUMS = 2 << 20  # threads share out the channels of such a gradient, rather than keep one each


class Convolution(NamedTuple):
    """The array that the pass writes, x's gradient say, stands in its place."""

    x: Tensor
    w: Tensor
    y: Tensor
    stride: Pair
    padding: Pair
    kind: Pass
    add: bool

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.y.shape) * math.prod(self.w.shape[1:])


class _Split(NamedTuple):
    threads: int
    blocks: int
    block_rows: int
    parts: int
    groups: int


def estimated_cycles(format: Format, call: Convolution, tile: int) -> float:
    """With Winograd's tiles of that side, or 0 for none."""
    if not tile:
        return multiply_add_cycles(format, call.multiply_adds) * 1.1 + math.prod(call.y.shape) + math.prod(call.w.shape)
    batch, _, height, width = (call.x if call.kind == "data" else call.y).shape
    outputs, inputs, points = format.strips(call.w.shape[0]), format.strips(call.w.shape[1]), (tile + 2) ** 2
    tiles, weights = batch * math.ceil(height / tile) * math.ceil(width / tile), outputs * inputs * format.lanes
    moved = points * (tiles * (inputs + outputs) + 3 * weights)
    return points * tiles * weights / 2 * 1.1 + moved * _TRANSFORM_CYCLES + math.prod(call.y.shape)


def best_tile(format: Format, call: Convolution, tiles: tuple[int, ...]) -> int:
    return min(tiles, key=lambda tile: estimated_cycles(format, call, tile))


def convolution_job(format: Format, call: Convolution, tile: int, machine: Machine) -> Callable[..., None]:
    """It takes x, w and y."""
    cycles = estimated_cycles(format, call, tile)
    machine = machine._replace(threads=int(max(1, min(machine.threads, cycles / _THREAD_CYCLES))))
    builder = _Builder(format, machine, cycles)
    job = builder.winograd(call, tile) if tile else builder.direct(_simplified(call))
    return lambda x, w, y: job.run(x, w, y, builder.tables.words)


def _simplified(call: Convolution) -> Convolution:
    """A 1 x 1 filter reads only some pixels, and cares nothing for their rows."""
    if call.w.shape[2:] != (1, 1) or any(call.padding):
        return call
    x, y = call.x, call.y
    if call.kind != "data":
        steps = (step * stride for step, stride in zip(call.stride, x.strides[2:], strict=True))
        call = call._replace(
            x=(x := Tensor(x.slot, (*x.shape[:2], *y.shape[2:]), (*x.strides[:2], *steps))), stride=(1, 1)
        )
    height, width = y.shape[2:]
    if call.stride != (1, 1) or any(t.strides[2] != t.strides[3] * width for t in (x, y)):
        return call
    rows = max(count for count in range(1, max(1, _PIXELS // 2 // width) + 1) if height % count == 0)
    x, y = (
        Tensor(
            t.slot, (*t.shape[:2], height // rows, width * rows), (*t.strides[:2], t.strides[2] * rows, t.strides[3])
        )
        for t in (x, y)
    )
    return call._replace(x=x, y=y)


class _Builder:
    def __init__(self, format: Format, machine: Machine, cycles: float) -> None:
        self.format, self.machine, self.cycles = format, machine, cycles
        self.scratch, self.workspace, self.tables = Scratch(), Arena(), Tables(_TABLE_SLOT)

    def _split(self, kind: Pass, rows: int, width: int, wanted: int, strips: int, weight_bytes: int) -> _Split:
        """Of `rows` rows of windows, into blocks of about `wanted` windows."""
        threads, blocks = self.machine.threads, math.ceil(rows / max(1, round(wanted / width)))
        parts = groups = 1
        if kind == "weights":
            groups = 1 if weight_bytes > _LARGE_SUMS and strips >= threads else min(threads, rows)
            parts, blocks = min(strips, threads // groups), min(rows, math.ceil(blocks / groups) * groups)
        elif weight_bytes > self.machine.l2_bytes and blocks < 4 * threads and (blocks % threads or rows < threads):
            parts = min(strips, threads // math.gcd(blocks, threads))
        else:
            blocks = min(rows, math.ceil(blocks / threads) * threads)
        split = _Split(threads, blocks, math.ceil(rows / blocks), parts, groups)
        debug.log(f"convolution, {kind}: {split}")
        return split

    def _job(
        self,
        tasks: list[tuple[str, Callable[[Code, Format], None], int]],
        pack: Callable[..., Words],
        kind: Pass,
        weights: int,
        *needs: Any,
    ) -> Job:
        """Each task has its units. One of the two moves the weights."""
        waves = []
        for index, (name, emit, units) in enumerate(tasks):
            is_main = index == (kind != "weights")
            task, cycles = with_transposes(name, emit, self.format, *needs), self.cycles if is_main else weights
            waves.append([task.chain(pack, units, cycles, self.machine.threads, in_turn=is_main and kind == "weights")])
        return Job(waves, self.machine.threads, self.scratch, self.workspace.size)

    def direct(self, call: Convolution) -> Job:
        format, workspace, kind = self.format, self.workspace, call.kind
        (batch, channels, height, width), (_, outputs, down, across) = call.x.shape, call.y.shape
        order = Order(channels, call.w.shape[2], call.w.shape[3], channels < format.lanes and call.w.shape[3] > 1)
        windows = Windows((order.height, order.width), call.stride, call.padding, (down, across))
        depth, strips, extent = order.depth(format), format.strips(outputs), None
        weight_bytes = depth * strips * format.vector.size
        wanted = _PIXELS * (2 if kind == "weights" and weight_bytes > self.machine.l2_bytes else 1)
        threads, blocks, block_rows, parts, groups = self._split(
            kind, batch * down, across, wanted, strips, weight_bytes
        )
        if kind == "data":
            groups = min(batch, math.ceil(min(batch, blocks) / threads) * threads)
            images, parts = (
                math.ceil(batch / groups),
                min(format.strips(channels), threads // math.gcd(groups, threads)),
            )
            blocks = math.ceil(images * down / max(1, round(wanted / across)))
            block_rows = math.ceil(images * down / blocks)
            extent = (images * (height + 2 * call.padding[0]), width + 2 * call.padding[1])
        pixels, own_strips = block_rows * across, strips if kind == "data" else math.ceil(strips / parts)

        pointwise = (order.height, order.width, *call.stride, *call.padding) == (1, 1, 1, 1, 0, 0) and kind != "data"
        most = max(4, self.machine.l2_bytes // (3 * pixels * format.vector.size))
        chunk = math.ceil(format.strips(depth) / math.ceil(format.strips(depth) / most))
        chunk = chunk if kind == "forward" else math.ceil(min(chunk, 24) / 3) * 3
        x = stage(format, workspace, call.x, windows, block_rows, format.strips(channels), order.gapless, extent)
        rows, columns = (depth, strips) if kind == "forward" else (format.padded(outputs), format.strips(depth))
        group_bytes = format.stride(rows) * columns
        pack = packer(
            direct.Direct,
            x=x,
            y=call.y.words(),
            filters=filters(format, workspace, self.tables, call.w, order),
            add=call.add,
            batch=batch,
            blocks=blocks,
            parts=parts,
            groups=groups,
            group_bytes=group_bytes,
            chunk=chunk,
            pointwise=pointwise,
            prefetch=weight_bytes // parts > self.machine.l2_bytes // 2,
            strip_places=self.tables.add(self._strip_places(order, x)),
            weights=Buffer.pack(
                base=self.scratch.address(group_bytes * (groups if kind == "weights" else 1)),
                stride=format.stride(rows),
            ),
            patches=local(format, workspace, pixels, chunk * (not pointwise)),
            outputs=local(format, workspace, pixels, own_strips),
            transposed_outputs=local(
                format, workspace, own_strips * format.lanes, format.strips(pixels) * (kind == "weights")
            ),
        )
        tasks: dict[Pass, list[tuple[str, Callable[[Code, Format], None], int]]] = {
            "forward": [
                ("pack_filters", direct.emit_packing, strips),
                ("convolve", direct.emit_forward, blocks * parts),
            ],
            "data": [
                ("pack_reverse_filters", direct.emit_reverse_packing, strips),
                ("convolve_data", direct.emit_data, groups * parts),
            ],
            "weights": [
                ("convolve_weights", direct.emit_weights, groups * parts),
                ("unpack_filters", direct.emit_unpacking, strips),
            ],
        }
        return self._job(tasks[kind], pack, kind, weight_bytes)

    def _strip_places(self, order: Order, staged: Words) -> Any:
        format, pitch = self.format, staged[Stage.word_of("pixel_bytes")]
        runs = (order.height, 1 if order.gapless else order.width, order.run(format) // format.lanes)
        row, column, strip = np.indices(runs)
        step = format.vector.size if order.gapless else staged[Stage.word_of("staged") + Local.word_of("stride")]
        offsets = (row * staged[Stage.word_of("staged_width")] + column) * pitch + strip * step
        return np.stack([offsets, order.channels * (order.width if order.gapless else 1) - strip * format.lanes], -1)

    def winograd(self, call: Convolution, tile: int) -> Job:
        format, workspace, kind, (x, w, y), padding = self.format, self.workspace, call.kind, call[:3], call.padding
        if kind == "data":
            x, y, padding, kind = y, x, (2 - padding[0], 2 - padding[1]), "forward"
        (batch, channels, _, _), (_, outputs, height, width), points = x.shape, y.shape, (tile + 2) ** 2
        count, depth, strips = (
            (math.ceil(height / tile), math.ceil(width / tile)),
            format.padded(channels),
            format.strips(outputs),
        )
        weight_bytes = points * depth * strips * format.vector.size
        # Few tiles keep their transforms in the L2 cache, and many repay the fetching of large weights.
        wanted = 128 if kind == "weights" else min(max(24, weight_bytes >> 16), 96)
        _, blocks, block_rows, parts, groups = self._split(
            kind, batch * count[0], count[1], wanted, strips, weight_bytes
        )
        tiles, own_strips = block_rows * count[1], math.ceil(strips / parts)

        def planes(own: int) -> tuple[Words, int]:
            plane = odd_lines(own * format.stride(tiles + format.lanes))
            return Local.pack(
                offset=workspace.reserve(points * plane), stride=format.stride(tiles + format.lanes)
            ), plane

        (inputs, inputs_plane), (results, outputs_plane) = planes(format.strips(channels)), planes(own_strips)
        weights_plane, steps = odd_lines(strips * format.stride(depth)), (tile, tile)
        sizes = {"forward": (0, 0), "data": (9 * format.lanes, strips), "weights": (depth, format.strips(tiles))}
        pack = packer(
            Winograd,
            x=stage(
                format,
                workspace,
                x,
                Windows((tile + 2, tile + 2), steps, padding, count),
                block_rows,
                format.strips(channels),
            ),
            y=stage(format, workspace, y, Windows(steps, steps, (0, 0), count), block_rows, own_strips),
            filters=filters(
                format, workspace, self.tables, w, Order(w.shape[1], 3, 3, False), flipped=call.kind == "data"
            ),
            add=call.add,
            batch=batch,
            blocks=blocks,
            parts=parts,
            groups=groups,
            group_bytes=points * weights_plane,
            prefetch=weight_bytes // parts > self.machine.l2_bytes // 2,
            weights=Buffer.pack(
                base=self.scratch.address(groups * points * weights_plane), stride=format.stride(depth)
            ),
            weights_plane=weights_plane,
            inputs=inputs,
            inputs_plane=inputs_plane,
            outputs=results,
            outputs_plane=outputs_plane,
            depth=depth,
            transposed=local(format, workspace, *sizes[call.kind]),
        )
        chosen = {
            "forward": {"packing": strips, "forward": blocks * parts},
            "data": {"reverse_packing": format.strips(channels), "forward": blocks * parts},
            "weights": {"weights": groups * parts, "unpacking": strips},
        }[call.kind]
        tasks = [(f"winograd_{tile}_{name}", _winograd_emitter(name, tile), units) for name, units in chosen.items()]
        return self._job(tasks, pack, kind, weight_bytes, transforms_unit(format, tile))


def _winograd_emitter(name: str, tile: int) -> Callable[[Code, Format], None]:
    return lambda code, format: getattr(Passes(code, format, tile), name)()  # type: ignore[no-any-return, unused-ignore]
