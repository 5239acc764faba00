"""3 x 3 convolution by tiles, as one matmul for each of a transformed tile's points.

    forward     y = A' [sum over channels of (B' x B) * (G w G')] A
    weights     dw = G' [sum over tiles of (B' x B) * (A dy A')] G

The data's gradient is the forward pass on dy, with the filters flipped. A tile is a window, as in images.py.
"""

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import Flag, Int, Nested, Record
from fusedrnn.jit.values import Operand, Value
from fusedrnn.kernels.conv.filters import Filters
from fusedrnn.kernels.conv.images import Staging
from fusedrnn.kernels.conv.transforms import Grid, transform
from fusedrnn.kernels.matmul.kernel import Size
from fusedrnn.kernels.matmul.precisions import matmul_kernel
from fusedrnn.kernels.parallel.parallel_for import ParallelFor
from fusedrnn.kernels.parallel.scheduler import task_arguments
from fusedrnn.kernels.primitives.arithmetic import add_panels, transpose
from fusedrnn.kernels.primitives.panels import Format, PanelBuffer, Panels, Span, WorkspacePanels, up_to


class Winograd(Record):
    """The arguments of all of these tasks. Each transformed array has a matrix for each point, a *plane* apart."""

    loop = Nested(ParallelFor)
    x = Nested(Staging)
    y = Nested(Staging)  # or its gradient
    filters = Nested(Filters)
    add = Flag()
    batch = Int()
    blocks = Int()
    parts = Int()  # of the output's channels
    groups = Int()  # of blocks, each with its own sums of the weights' gradient
    group_bytes = Int()
    prefetch = Flag()
    k = Int()  # the input's channels, padded
    weights = Nested(PanelBuffer)
    weights_plane = Int()
    inputs = Nested(WorkspacePanels)
    inputs_plane = Int()
    outputs = Nested(WorkspacePanels)
    outputs_plane = Int()
    transposed = Nested(WorkspacePanels)  # inputs, for the weights' gradient; filters, for the data's

    def block(self, number: Value) -> Span:
        return up_to(self.batch * self.x.windows_down).part(number, self.blocks)


class Passes:
    def __init__(self, code: Code, format: Format, tile: int) -> None:
        self.code, self.format, self.tile, self.args = code, format, tile, task_arguments(code, Winograd)
        self.k, self.kernel = self.args.k, matmul_kernel(format)

    def _points(self, base: Value, plane: Value) -> Grid:
        return Grid(base, plane * (self.tile + 2), plane)

    def _taps(self) -> Grid:
        across = self.k * self.format.vector.size
        return Grid(self.args.filters.panel.panels.base, 3 * across, across)

    def _transform_tiles(
        self, name: str, staging: Staging, points: Panels, plane: Value, panels: Value, tiles: Value
    ) -> None:
        for panel in self.code.do_range(0, panels, 1):
            staged = staging.staged.panels.from_panel(panel)
            pixels = Grid(staged.base, staging.row_bytes, staging.pixel_bytes, staging.table)
            grids = [pixels, self._points(points.from_panel(panel).base, plane)]
            source, result = grids[:: -1 if name == "output" else 1]
            transform(self.code, self.format, self.tile, name, source, result, tiles)

    def _load_inputs(self, block: Span) -> Value:
        args, channels = self.args, self.args.x.images.panels(self.format)
        tiles = block.length * args.x.windows_across
        args.x.load(self.format, block, channels)
        self._transform_tiles("input", args.x, args.inputs.panels, args.inputs_plane, channels.end, tiles)
        return tiles

    def _at(self, point: Value, panels: Span, group: Operand = 0) -> tuple[Panels, Panels, Panels]:
        """The matrices of inputs, weights and outputs for one point."""
        args, weights = self.args, self.args.weights.panels.from_panel(panels.begin)
        return (
            args.inputs.panels.plus(point * args.inputs_plane),
            weights.plus(point * args.weights_plane + args.group_bytes * group),
            args.outputs.panels.plus(point * args.outputs_plane),
        )

    def packing(self) -> None:
        args = self.args
        for panel in args.loop.iterations():
            args.filters.load(self.format, panel)
            points = self._points(args.weights.panels.from_panel(panel).base, args.weights_plane)
            transform(self.code, self.format, self.tile, "filter", self._taps(), points, self.k)

    def reverse_packing(self) -> None:
        """Packs the filters transposed, so that a panel of their outputs becomes some rows of every packed panel."""
        code, format, args = self.code, self.format, self.args
        channels, squares, lanes = args.filters.k // 9, args.transposed.panels, format.lanes
        for number in args.loop.iterations():
            args.filters.load(format, number)
            for tap in code.do_range(0, 9, 1):
                source = args.filters.panel.panels.from_row(tap * channels, format)
                square = squares.from_row(tap * lanes, format)
                transpose(code, format, source, square, channels, up_to(code.constant(1)))
            for panel in code.do_range(0, channels // lanes, 1):
                taps = Grid(squares.from_panel(panel).base, 3 * lanes * format.vector.size, lanes * format.vector.size)
                rows = args.weights.panels.from_panel(panel).from_row(number * lanes, format)
                points = self._points(rows.base, args.weights_plane)
                transform(code, format, self.tile, "filter", taps, points, code.constant(lanes))

    def forward(self) -> None:
        code, format, args = self.code, self.format, self.args
        for iteration in args.loop.iterations():
            block = args.block(iteration // args.parts)
            panels = args.y.images.panels(format).part(iteration % args.parts, args.parts)
            tiles = self._load_inputs(block)
            for point in code.do_range(0, (self.tile + 2) ** 2, 1):
                inputs, weights, outputs = self._at(point, panels)
                size = Size(tiles, panels.length, self.k)
                self.kernel.multiply(code, outputs, inputs, weights, size, prefetch=args.prefetch)
            args.y.locate(block)
            self._transform_tiles("output", args.y, args.outputs.panels, args.outputs_plane, panels.length, tiles)
            args.y.store(format, block, panels, args.add)

    def weights(self) -> None:
        code, format, args = self.code, self.format, self.args
        for iteration, phase in args.loop.iterations_by_phase():
            group = iteration // args.parts
            panels = args.y.images.panels(format).part(iteration % args.parts, args.parts)
            blocks, left = up_to(args.blocks).part(group, args.groups), args.transposed.panels
            for number in code.range(*blocks.part(phase, args.loop.phases)):
                tiles = self._load_inputs(block := args.block(number))
                args.y.load(format, block, panels)
                points = (args.outputs.panels, args.outputs_plane)
                self._transform_tiles("output_gradient", args.y, *points, panels.length, tiles)
                for point in code.do_range(0, (self.tile + 2) ** 2, 1):
                    inputs, sums, outputs = self._at(point, panels, group)
                    transpose(code, format, inputs, left, tiles, args.x.images.panels(format))
                    self.kernel.clear_k_padding(code, outputs.from_row(tiles, format), panels.length)
                    size = Size(self.k, panels.length, tiles)
                    self.kernel.multiply(code, sums, left, outputs, size, add=number > blocks.begin)

    def unpacking(self) -> None:
        code, args = self.code, self.args
        for panel in args.loop.iterations():
            sums = Panels(args.weights.panels.from_panel(panel).base, args.weights_plane)  # a panel for each point
            for group in code.range(1, args.groups):
                others = sums.plus(group * args.group_bytes)
                add_panels(code, self.format, others, sums, self.k, (self.tile + 2) ** 2)
            transform(code, self.format, self.tile, "filter_gradient", self._points(*sums), self._taps(), self.k)
            args.filters.store(self.format, panel, args.add)
