"""The networks and layers that miopen-benchmark (patflick/miopen-benchmark, BSD-3-Clause) times. None has a bias."""

from fusedrnn.bench.problems.network import Layer, Node

ALEXNET_BATCH, RESNET_BATCH, LAYER_BATCH = 128, 16, 128
RESNET_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}

# Input channels, input side, filters, filter side and padding
LAYERWISE = {
    "L5": (384, 13, 384, 3, 0),
    "L4": (128, 16, 128, 7, 0),
    "L3": (128, 32, 128, 9, 0),
    "L2": (64, 64, 128, 9, 0),
    "L1": (3, 128, 96, 11, 0),
}
WINOGRAD = {"W1": (64, 64, 128, 3, 1), "L2": LAYERWISE["L2"]}

# At full strength, random residual branches amplify rounding until no two precisions agree on a gradient.
_BRANCH_GAIN = 0.2


def convolution(sizes: tuple[int, ...], batch: int) -> Layer:
    channels, side, filters, size, pad = sizes
    return Layer("conv", (batch, channels, side, side), filters, size, pad)


class _Builder:
    def __init__(self, batch: int) -> None:
        self.nodes: list[Node] = []
        self.top = "x"
        self.shapes: dict[str, tuple[int, ...]] = {"x": (batch, 3, 224, 224)}

    def add(self, kind: str, *sizes: int, beside: tuple[str, ...] = (), gain: float = 1) -> None:
        """`sizes` are the outputs, the window, the padding and the stride."""
        layer = Layer(kind, self.shapes[self.top], *sizes)
        self.nodes.append(Node(f"{kind}{len(self.nodes)}", layer, (self.top, *beside), gain))
        self.top = self.nodes[-1].name
        self.shapes[self.top] = layer.output

    def normalised_conv(self, filters: int, size: int, stride: int, last_of_branch: bool = False) -> None:
        self.add("conv", filters, size, size // 2, stride)
        self.add("batchnorm", gain=_BRANCH_GAIN if last_of_branch else 1)

    def residual_block(self, convolutions: list[tuple[int, int, int]]) -> None:
        entry = self.top
        for sizes in convolutions[:-1]:
            self.normalised_conv(*sizes)
            self.add("relu")
        self.normalised_conv(*convolutions[-1], last_of_branch=True)
        branch, self.top = self.top, entry
        if self.shapes[branch] != self.shapes[entry]:
            self.normalised_conv(self.shapes[branch][1], 1, max(stride for *_, stride in convolutions))
        self.add("add", beside=(branch,))
        self.add("relu")


def alexnet(batch: int) -> tuple[Node, ...]:
    net = _Builder(batch)
    for stage in [[(64, 11, 2, 4)], [(192, 5, 2, 1)], [(384, 3, 1, 1), (256, 3, 1, 1), (256, 3, 1, 1)]]:
        for sizes in stage:
            net.add("conv", *sizes)
            net.add("relu")
        net.add("maxpool", 0, 3, 0, 2)
    for _ in range(2):
        net.add("linear", 4096)
        net.add("relu")
    net.add("linear", 1000)
    return tuple(net.nodes)


def resnet(depth: int, batch: int) -> tuple[Node, ...]:
    """Unlike torchvision's, the first pool has no padding, so the first stage is 55 pixels wide."""
    net = _Builder(batch)
    net.normalised_conv(64, 7, 2)
    net.add("relu")
    net.add("maxpool", 0, 3, 0, 2)
    for stage, blocks in enumerate(RESNET_BLOCKS[depth]):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            net.residual_block(basic if depth < 50 else bottleneck)
    net.add("avgpool", 0, 7)
    net.add("linear", 1000)
    return tuple(net.nodes)
