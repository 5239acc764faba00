"""3 x 3 convolution by tiles, as one matrix product for each of a transformed tile's points.

    forward     y = A' [sum over channels of (B' x B) * (G w G')] A
    weights     dw = G' [sum over tiles of (B' x B) * (A dy A')] G

The data's gradient is the forward pass on dy, with the filters flipped. A tile is a window, as in images.py.
"""

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import Flag, Int, Nested, Record
from fusedrnn.jit.values import Operand, Value
from fusedrnn.kernels.dense.filters import Filters
from fusedrnn.kernels.dense.images import Stage
from fusedrnn.kernels.dense.tasks import Local, Units
from fusedrnn.kernels.dense.transforms import Grid, transform
from fusedrnn.kernels.gradients import add_strips, clear_depth_padding, transpose
from fusedrnn.kernels.product import Size, Sweep, multiply
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips


class Winograd(Record):
    """The arguments of all of these tasks. Each transformed array has a matrix for each point, a *plane* apart."""

    units = Nested(Units)
    x = Nested(Stage)
    y = Nested(Stage)  # or its gradient
    filters = Nested(Filters)
    add = Flag()
    batch = Int()
    blocks = Int()
    parts = Int()  # of the output's channels
    groups = Int()  # of blocks, each with its own sums of the weights' gradient
    group_bytes = Int()
    prefetch = Flag()
    depth = Int()  # the input's channels, padded
    weights = Nested(Buffer)
    weights_plane = Int()
    inputs = Nested(Local)
    inputs_plane = Int()
    outputs = Nested(Local)
    outputs_plane = Int()
    transposed = Nested(Local)  # inputs, for the weights' gradient; filters, for the data's

    def block(self, number: Value) -> Span:
        return Span(self.code.constant(0), self.batch * self.x.windows_down).part(number, self.blocks)


class Passes:
    def __init__(self, code: Code, format: Format, tile: int) -> None:
        self.code, self.format, self.tile, self.args = code, format, tile, Winograd(code, *code.arguments[:2])
        self.depth = self.args.depth

    def _points(self, base: Value, plane: Value) -> Grid:
        return Grid(base, plane * (self.tile + 2), plane)

    def _taps(self) -> Grid:
        across = self.depth * self.format.vector.size
        return Grid(self.args.filters.strip.strips.base, 3 * across, across)

    def _transform_tiles(
        self, name: str, stage: Stage, points: Strips, plane: Value, strips: Value, tiles: Value
    ) -> None:
        for strip in self.code.walk(0, strips, 1):
            pixels = Grid(stage.staged.strips.from_strip(strip).base, stage.row_bytes, stage.pixel_bytes, stage.table)
            grids = [pixels, self._points(points.from_strip(strip).base, plane)]
            source, result = grids[:: -1 if name == "output" else 1]
            transform(self.code, self.format, self.tile, name, source, result, tiles)

    def _load_inputs(self, block: Span) -> Value:
        args, channels = self.args, self.args.x.images.strips(self.format)
        tiles = block.length * args.x.windows_across
        args.x.load(self.format, block, channels)
        self._transform_tiles("input", args.x, args.inputs.strips, args.inputs_plane, channels.end, tiles)
        return tiles

    def _at(self, point: Value, strips: Span, group: Operand = 0) -> tuple[Strips, Strips, Strips]:
        """The inputs, weights and outputs."""
        args, weights = self.args, self.args.weights.strips.from_strip(strips.begin)
        return (
            Strips(args.inputs.strips.base + point * args.inputs_plane, args.inputs.stride),
            Strips(weights.base + point * args.weights_plane + args.group_bytes * group, weights.stride),
            Strips(args.outputs.strips.base + point * args.outputs_plane, args.outputs.stride),
        )

    def packing(self) -> None:
        args = self.args
        for strip in args.units.each():
            args.filters.load(self.format, strip)
            points = self._points(args.weights.strips.from_strip(strip).base, args.weights_plane)
            transform(self.code, self.format, self.tile, "filter", self._taps(), points, self.depth)

    def reverse_packing(self) -> None:
        """A strip of the filters' outputs is some rows of every strip here."""
        code, format, args = self.code, self.format, self.args
        channels, squares, lanes = args.filters.depth // 9, args.transposed.strips, format.lanes
        for number in args.units.each():
            args.filters.load(format, number)
            for tap in code.walk(0, 9, 1):
                source, one = (
                    args.filters.strip.strips.from_row(tap * channels, format),
                    Span(code.constant(0), code.constant(1)),
                )
                transpose(code, format, source, squares.from_row(tap * lanes, format), channels, one)
            for strip in code.walk(0, channels // lanes, 1):
                taps = Grid(squares.from_strip(strip).base, 3 * lanes * format.vector.size, lanes * format.vector.size)
                rows = args.weights.strips.from_strip(strip).from_row(number * lanes, format)
                transform(
                    code,
                    format,
                    self.tile,
                    "filter",
                    taps,
                    self._points(rows.base, args.weights_plane),
                    code.constant(lanes),
                )

    def forward(self) -> None:
        code, format, args = self.code, self.format, self.args
        for unit in args.units.each():
            block, strips = (
                args.block(unit // args.parts),
                args.y.images.strips(format).part(unit % args.parts, args.parts),
            )
            tiles = self._load_inputs(block)
            for point in code.walk(0, (self.tile + 2) ** 2, 1):
                inputs, weights, outputs = self._at(point, strips)
                multiply(
                    code,
                    format,
                    outputs,
                    inputs,
                    weights,
                    Size(tiles, strips.length, self.depth),
                    Sweep(False, args.prefetch),
                )
            args.y.locate(block)
            self._transform_tiles("output", args.y, args.outputs.strips, args.outputs_plane, strips.length, tiles)
            args.y.store(format, block, strips, args.add)

    def weights(self) -> None:
        code, format, args, zero = self.code, self.format, self.args, self.code.constant(0)
        for unit, phase in args.units.each_in_turn():
            group, strips = unit // args.parts, args.y.images.strips(format).part(unit % args.parts, args.parts)
            blocks, left = Span(zero, args.blocks).part(group, args.groups), args.transposed.strips
            for number in code.range(*blocks.part(phase, args.units.phases)):
                tiles = self._load_inputs(block := args.block(number))
                args.y.load(format, block, strips)
                self._transform_tiles(
                    "output_gradient", args.y, args.outputs.strips, args.outputs_plane, strips.length, tiles
                )
                for point in code.walk(0, (self.tile + 2) ** 2, 1):
                    inputs, sums, outputs = self._at(point, strips, group)
                    transpose(code, format, inputs, left, tiles, args.x.images.strips(format))
                    clear_depth_padding(code, format, outputs.from_row(tiles, format), strips.length)
                    size = Size(self.depth, strips.length, tiles)
                    multiply(code, format, sums, left, outputs, size, Sweep(False, False), add=number > blocks.begin)

    def unpacking(self) -> None:
        code, args = self.code, self.args
        for strip in args.units.each():
            sums = Strips(args.weights.strips.from_strip(strip).base, args.weights_plane)  # a strip for each point
            for group in code.range(1, args.groups):
                others = Strips(sums.base + group * args.group_bytes, sums.stride)
                add_strips(code, self.format, others, sums, self.depth, code.constant((self.tile + 2) ** 2), True)
            transform(code, self.format, self.tile, "filter_gradient", self._points(*sums), self._taps(), self.depth)
            args.filters.store(self.format, strip, args.add)
