"""The commands for what miopen-benchmark measures."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import typer

from fusedrnn.bench.problems import architectures
from fusedrnn.bench.problems.architectures import ALEXNET_BATCH, LAYER_BATCH, RESNET_BATCH, RESNET_BLOCKS
from fusedrnn.bench.problems.base import Problem
from fusedrnn.bench.problems.network import Layer, Network, Node, alone
from fusedrnn.cli.bench.options import Layout, Options, benchmark, listed
from fusedrnn.cli.bench.running import run

_LARGEST = 2**31 - 1
_QUICK_BATCH = 2

_size = partial(typer.Option, min=1, max=_LARGEST)
_own = partial(_size, rich_help_panel="A layer of your own")
Batch = Annotated[int | None, _size(help="Images in a call. By default miopen-benchmark's, or 2 with --quick.")]
Scope = Annotated[Literal["whole", "layers", "both"], typer.Option(help="The network, each different layer, or both.")]


def _batch(options: Options, given: int | None, usual: int) -> int:
    return given or (_QUICK_BATCH if options.quick else usual)


def _variants(options: Options, layout: str, training: bool = True) -> Iterator[dict[str, Any]]:
    for mode in options.modes([training]):
        yield {"training": mode, "precision": options.precisions[0], "channels_last": layout == "nhwc"}


def _network(name: str, nodes: tuple[Node, ...], options: Options, layout: str, scope: str) -> list[Problem]:
    found: list[Problem] = []
    for variant in _variants(options, layout):
        whole = Network(nodes, label="whole", network=name, **variant)
        found += [whole] * (scope != "layers") + whole.layers() * (scope != "whole")
    return found


def _convolutions(table: Mapping[str, tuple[int, ...]], names: list[str] | None, batch: int) -> dict[str, Layer]:
    chosen = [name.upper() for name in listed("--name", names, [name.lower() for name in table])] or table
    return {name: architectures.convolution(table[name], batch) for name in chosen}


@benchmark
def alexnet(options: Options, batch_size: Batch = None, scope: Scope = "both", layout: Layout = "nchw") -> None:
    """AlexNet, whole and layer by layer, at a batch size of 128."""
    nodes = architectures.alexnet(_batch(options, batch_size, ALEXNET_BATCH))
    run("alexnet", _network("alexnet", nodes, options, layout, scope), options)


@benchmark
def resnet(
    options: Options,
    depth: Annotated[int, typer.Option(help="18, 34, 50, 101 or 152.")] = 50,
    batch_size: Batch = None,
    scope: Scope = "both",
    layout: Layout = "nchw",
) -> None:
    """A ResNet, whole and layer by layer, at a batch size of 16."""
    listed("--depth", [str(depth)], list(map(str, RESNET_BLOCKS)))
    nodes = architectures.resnet(depth, _batch(options, batch_size, RESNET_BATCH))
    run("resnet", _network(f"resnet{depth}", nodes, options, layout, scope), options)


@benchmark
def winograd(
    options: Options,
    name: Annotated[list[str] | None, typer.Option(help="W1 or L2. By default, both.")] = None,
    batch_size: Batch = None,
    layout: Layout = "nchw",
) -> None:
    """Two large convolutions, forward, at a batch size of 128. native uses Winograd's algorithm on the 3x3 one."""
    layers = _convolutions(architectures.WINOGRAD, name, _batch(options, batch_size, LAYER_BATCH))
    variants = _variants(options, layout, training=False)
    problems = [alone(one, label=label, prefers_winograd=True, **v) for v in variants for label, one in layers.items()]
    run("winograd", problems, options, twins="profiled")


@benchmark
def layerwise(
    options: Options,
    name: Annotated[list[str] | None, typer.Option(help="L1 to L5. By default, all.")] = None,
    batch_size: Batch = None,
    layout: Layout = "nchw",
    layer: Annotated[
        Literal["conv", "linear", "batchnorm", "maxpool", "avgpool", "relu"] | None,
        typer.Option(help="Time this kind of layer instead.", rich_help_panel="A layer of your own"),
    ] = None,
    channels: Annotated[int | None, _own(help="Of the input, or a linear layer's features.")] = None,
    height: Annotated[int | None, _own(help="Of the input. A linear layer needs none.")] = None,
    width: Annotated[int | None, _own(help="By default, the height.")] = None,
    outputs: Annotated[int | None, _own(help="The channels that conv or linear gives.")] = None,
    size: Annotated[int | None, _own(help="The side of a filter or of a pool's window.")] = None,
    pad: Annotated[int | None, _own(min=0, help="By default 0.")] = None,
    stride: Annotated[int | None, _own(help="By default 1.")] = None,
) -> None:
    """Five large convolutions at a batch size of 128, or one layer of your own."""
    batch = _batch(options, batch_size, LAYER_BATCH)
    flags = {"channels": channels, "height": height, "width": width, "outputs": outputs, "size": size}
    given = {flag: value for flag, value in (flags | {"pad": pad, "stride": stride}).items() if value is not None}
    if (name and layer) or (given and not layer):
        raise ValueError("--name chooses among the five convolutions, and a layer of your own needs --layer: give one")
    layers = {layer: _own_layer(layer, batch, given)} if layer else _convolutions(architectures.LAYERWISE, name, batch)
    variants = _variants(options, layout)
    run("layerwise", [alone(one, label=label, **v) for v in variants for label, one in layers.items()], options)


def _own_layer(kind: str, batch: int, given: Mapping[str, int]) -> Layer:
    windowed = Layer(kind, ()).has_window
    needed = ["channels", *["height"] * (kind != "linear"), *["outputs"] * (kind in ("conv", "linear"))]
    needed += ["size"] * windowed
    for flag in needed:
        if flag not in given:
            raise ValueError(f"--layer {kind} needs --{flag}")
    for flag in given.keys() - {*needed, "height", *["width"] * ("height" in given), *["pad", "stride"] * windowed}:
        raise ValueError(f"--layer {kind} takes no --{flag}")
    sides = (given["height"], given.get("width", given["height"])) if "height" in given else ()
    sizes = {flag: given[flag] for flag in given.keys() & {"outputs", "size", "pad", "stride"}}
    layer = Layer(kind, (batch, given["channels"], *sides), **sizes)
    if min(layer.output) < 1:
        raise ValueError(f"--size {layer.size} is larger than the padded input")
    if kind.endswith("pool") and 2 * layer.pad > layer.size:
        raise ValueError(f"a pool's --pad must be at most half its --size, got {layer.pad} and {layer.size}")
    if kind == "batchnorm" and batch * math.prod(sides) < 3:
        raise ValueError("batch norm needs at least three values in each channel")
    return layer


COMMANDS = (alexnet, resnet, layerwise, winograd)
