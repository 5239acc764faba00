"""Convolution as a matrix product with *patches*: a row for each window, made a chunk of its depth at a time.

forward     y = patches(x) W
data        dy W' is added into the windows of a staged image
weights     dW' = the sum over the blocks of dy' patches(x)
"""

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import WORD, Flag, Int, Nested, Pointer, Record
from fusedrnn.jit.values import INT, Value
from fusedrnn.kernels.dense.filters import Filters
from fusedrnn.kernels.dense.images import Images, Stage, segments
from fusedrnn.kernels.dense.moving import Rows, clear, load, store
from fusedrnn.kernels.dense.tasks import Local, Units, pieces
from fusedrnn.kernels.gradients import add_strips, clear_depth_padding, transpose
from fusedrnn.kernels.product import Size, Sweep, multiply
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips


class Direct(Record):
    """The arguments of all of these tasks."""

    units = Nested(Units)
    x = Nested(Stage)  # or its gradient
    y = Nested(Images)  # likewise
    filters = Nested(Filters)
    add = Flag()
    batch = Int()
    blocks = Int()
    parts = Int()  # of the channels that are written
    groups = Int()  # of images, for the data's gradient; of blocks, each with its own sums, for the weights'
    group_bytes = Int()
    chunk = Int()  # in strips
    pointwise = Flag()  # the staged pixels are the patches
    prefetch = Flag()
    strip_places = Pointer()  # for each strip of the patches: its offset in a window, and its real lanes
    weights = Nested(Buffer)  # as the pass multiplies by them, or their gradient's sums
    patches = Nested(Local)
    outputs = Nested(Local)
    transposed_outputs = Nested(Local)

    def block(self, number: Value) -> Span:
        return Span(self.code.constant(0), self.batch * self.y.height).part(number, self.blocks)

    def all_of_the_depth(self, format: Format) -> Span:
        return Span(self.code.constant(0), self.filters.depth // format.lanes)

    def move_patches(self, format: Format, chunk: Span, pixels: Value, back: bool = False) -> None:
        code, vector, staged, table = self.code, format.vector, self.x.staged.strips.base, self.x.table
        for strip in code.walk(*chunk, 1):
            offset, count = (code.load(INT, self.strip_places + (2 * strip + word) * WORD) for word in range(2))
            real, patches = (
                code.first_lanes(count, format.lanes),
                self.patches.strips.from_strip(strip - chunk.begin).base,
            )
            first = staged + offset
            for pixel in code.walk(0, pixels, 1):
                window, patch = first + code.load(INT, table + pixel * WORD), patches + pixel * vector.size
                if back:
                    code.store(code.load(vector, window) + real.select(code.load(vector, patch), 0), window)
                else:
                    code.store(real.select(code.load(vector, window), 0), patch)

    def patches_of(self, format: Format, chunk: Span, pixels: Value) -> Strips:
        with self.code.when(~self.pointwise):
            self.move_patches(format, chunk, pixels)
        both = zip(self.x.staged.strips.from_strip(chunk.begin), self.patches.strips, strict=True)
        return Strips(*(self.pointwise.select(staged, made) for staged, made in both))


def _arguments(code: Code) -> Direct:
    return Direct(code, *code.arguments[:2])


def pack_filters(code: Code, format: Format) -> None:
    args = _arguments(code)
    for strip in args.units.each():
        args.filters.load(format, strip, args.weights.strips.from_strip(strip).base)


def convolve(code: Code, format: Format) -> None:
    args = _arguments(code)
    for unit in args.units.each():
        block, strips = args.block(unit // args.parts), args.y.strips(format).part(unit % args.parts, args.parts)
        pixels, outputs = block.length * args.y.width, args.outputs.strips
        args.x.load(format, block, args.x.images.strips(format))
        for chunk in pieces(code, args.all_of_the_depth(format), args.chunk):
            weights = args.weights.strips.from_strip(strips.begin).from_row(chunk.begin * format.lanes, format)
            size, sweep = Size(pixels, strips.length, chunk.length * format.lanes), Sweep(False, args.prefetch)
            multiply(
                code, format, outputs, args.patches_of(format, chunk, pixels), weights, size, sweep, add=chunk.begin > 0
            )
        for theirs, ours in args.y.runs(format, block, strips, outputs):
            store(code, format, ours, theirs, args.add)


def pack_reverse_filters(code: Code, format: Format) -> None:
    args = _arguments(code)
    for strip in args.units.each():
        args.filters.load(format, strip)
        result, one = (
            args.weights.strips.from_row(strip * format.lanes, format),
            Span(code.constant(0), code.constant(1)),
        )
        transpose(code, format, args.filters.strip.strips, result, args.filters.depth, one)


def convolve_data(code: Code, format: Format) -> None:
    """A unit is some channels of a group of whole images, since windows overlap. `blocks` counts those of one."""
    args, zero = _arguments(code), code.constant(0)
    dx, dy, outputs = args.x, args.y, args.outputs.strips
    staged, all_channels, depth = dx.staged.strips, dx.images.strips(format), args.all_of_the_depth(format)
    taps = args.parts.equals(1).select(1, depth.end // all_channels.end)  # or all of them as one
    for unit in args.units.each():
        images, part = Span(zero, args.batch).part(unit // args.parts, args.groups), unit % args.parts
        channels = all_channels.part(part, args.parts)
        staged_height = dx.images.height + 2 * dx.pad_top
        clear(
            code,
            format,
            staged.from_strip(channels.begin),
            channels.length,
            images.length * staged_height * dx.row_bytes + format.vector.size,
        )
        rows = Span(images.begin * dy.height, images.end * dy.height)
        for block in pieces(code, rows, rows.length.divided_up(args.blocks)):
            pixels = block.length * dy.width
            for theirs, ours in dy.runs(format, block, dy.strips(format), outputs):
                load(code, format, theirs, ours)
            for segment in segments(code, block, dy.height):
                dx.fill_table(
                    segment, (segment.image - images.begin) * staged_height + segment.rows.begin * dx.stride_down
                )
            for tap in code.range(0, taps):
                for chunk in pieces(code, depth.part(tap, taps).part(part, args.parts), args.chunk):
                    operands = (args.patches.strips, outputs, args.weights.strips.from_strip(chunk.begin))
                    size = Size(pixels, chunk.length, dy.channels)
                    multiply(code, format, *operands, size, Sweep(False, args.prefetch))
                    args.move_patches(format, chunk, pixels, back=True)

        unpadded = dx.pad_left.equals(0) & dx.images.row_stride.equals(dx.images.width * dx.images.pixel_stride)
        step = unpadded.select(dx.images.height, 1)
        for image in code.range(*images):
            for strips in pieces(
                code, channels, dx.images.channel_stride.equals(format.scalar.size).select(channels.end, 1)
            ):
                for row in code.range(0, dx.images.height, step):
                    offset = ((image - images.begin) * staged_height + dx.pad_top + row) * dx.row_bytes
                    ours = Strips(
                        staged.from_strip(strips.begin).base + offset + dx.pad_left * dx.pixel_bytes, staged.stride
                    )
                    theirs = dx.images.pixels(
                        image, row, 0, step * dx.images.width, dx.images.channels_of(format, strips)
                    )
                    store(code, format, ours, theirs, args.add, Rows(dx.pixel_bytes))


def convolve_weights(code: Code, format: Format) -> None:
    args, zero = _arguments(code), code.constant(0)
    outputs, left = args.outputs.strips, args.transposed_outputs.strips
    for unit, phase in args.units.each_in_turn():
        group, strips = unit // args.parts, args.y.strips(format).part(unit % args.parts, args.parts)
        blocks, (base, stride) = Span(zero, args.blocks).part(group, args.groups), args.weights.strips
        sums = Strips(base + group * args.group_bytes, stride).from_row(strips.begin * format.lanes, format)
        for number in code.range(*blocks.part(phase, args.units.phases)):
            block = args.block(number)
            pixels = block.length * args.y.width
            args.x.load(format, block, args.x.images.strips(format))
            for theirs, ours in args.y.runs(format, block, strips, outputs):
                load(code, format, theirs, ours)
            transpose(code, format, outputs, left, pixels, Span(zero, strips.length))
            for chunk in pieces(code, args.all_of_the_depth(format), args.chunk):
                patches = args.patches_of(format, chunk, pixels)
                clear_depth_padding(code, format, patches.from_row(pixels, format), chunk.length)
                size = Size(strips.length * format.lanes, chunk.length, pixels)
                multiply(
                    code,
                    format,
                    sums.from_strip(chunk.begin),
                    left,
                    patches,
                    size,
                    Sweep(False, False),
                    add=number > blocks.begin,
                )


def unpack_filters(code: Code, format: Format) -> None:
    args = _arguments(code)
    depth = args.all_of_the_depth(format)
    for strip in args.units.each():
        sums = args.weights.strips.from_row(strip * format.lanes, format)
        for group in code.range(1, args.groups):
            add_strips(
                code,
                format,
                Strips(sums.base + group * args.group_bytes, sums.stride),
                sums,
                format.lanes,
                depth.end,
                True,
            )
        transpose(code, format, sums, args.filters.strip.strips, code.constant(format.lanes), depth)
        args.filters.store(format, strip, args.add)
