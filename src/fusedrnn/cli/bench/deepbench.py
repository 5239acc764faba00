"""The commands for what DeepBench measures."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fusedrnn.bench import selection
from fusedrnn.bench.backends import ENTRIES
from fusedrnn.bench.backends.base import Unsupported
from fusedrnn.bench.problems.base import Problem
from fusedrnn.bench.problems.collective import AllReduce
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.products import Gemm, Sparse
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.shapes import deepbench, reading
from fusedrnn.bench.shapes.kinds import CELLS, AllReduceShape, ConvShape, GemmShape, RnnShape, SparseShape
from fusedrnn.bench.shapes.values import MOST_LAYERS
from fusedrnn.cli.bench.options import Layout, Options, benchmark, listed
from fusedrnn.cli.bench.running import run
from fusedrnn.runtime.system import started_by_torchrun

_MOST_LOCAL_RANKS = 256

Sets = Annotated[list[str] | None, typer.Option("--set", help="training, server or device. By default, all.")]
ShapeFile = Annotated[Path | None, typer.Option("--shapes", help="A CSV file with those names as its columns.")]


def _shape_option(kind: Any, example: str) -> Any:
    fields = [f"{name}={kind._field_defaults[name]}" if name in kind._field_defaults else name for name in kind._fields]
    return typer.Option("--shape", help=f"{', '.join(fields)}; in order or by name, as in {example}. Repeat for more.")


class _Selection:
    """The shapes that --shape, --shapes and --set name. Without any, they are DeepBench's for the mode."""

    def __init__(self, options: Options, kind: Any, sets: Any, texts: Any, file: Path | None, **defaults: Any) -> None:
        known, self._options = selection.sets_of(kind), options
        self.own = [(f"shape {n}", reading.from_text(kind, text, defaults)) for n, text in enumerate(texts or [], 1)]
        self.own += reading.from_file(kind, file, defaults) if file else []
        names = listed("--set", sets, known)
        if not (names or self.own):
            theirs, modes = deepbench.SETS[kind], set(options.modes([False, True]))
            names = [name for name in theirs if modes & set(selection.own_modes(name))] or list(theirs)
        self.sets = {name: [(f"{name} {n}", shape) for n, shape in enumerate(known[name], 1)] for name in names}

    def problems(self, make: Callable[..., Problem], own_modes: Sequence[bool] = (False, True)) -> list[Problem]:
        """Returns the problems, in the first of the precisions."""
        options, found, precision = self._options, list[Problem](), self._options.precisions[0]
        for name, shapes in [("", self.own), *self.sets.items()]:
            for training in options.modes(selection.own_modes(name) if name else own_modes):
                group = [make(s, label=label, training=training, precision=precision) for label, s in shapes]
                found += selection.quick_subset(group) if options.quick and name else group
        return found


@benchmark
def gemm(
    options: Options,
    sets: Sets = None,
    shape: Annotated[list[str] | None, _shape_option(GemmShape, "1760,16,1760")] = None,
    file: ShapeFile = None,
) -> None:
    """Dense matrix products."""
    run("gemm", _Selection(options, GemmShape, sets, shape, file).problems(Gemm), options, explain=options.is_reduced)


@benchmark
def conv(
    options: Options,
    sets: Sets = None,
    shape: Annotated[list[str] | None, _shape_option(ConvShape, "56,56,64,8,64,3,3,pad_w=1,pad_h=1")] = None,
    file: ShapeFile = None,
    layout: Layout = "nchw",
) -> None:
    """Convolutions: forward, backward data and backward weights."""
    make = partial(Conv, channels_last=layout == "nhwc")
    run("conv", _Selection(options, ConvShape, sets, shape, file).problems(make), options, explain=options.is_reduced)


@benchmark
def rnn(
    options: Options,
    sets: Annotated[
        list[str] | None,
        typer.Option(
            "--set", help="training, server, device, or our own everyday and steps. By default, the first three."
        ),
    ] = None,
    shape: Annotated[list[str] | None, _shape_option(RnnShape, "800,20,300,lstm")] = None,
    file: ShapeFile = None,
    cell: Annotated[
        Literal["gru", "lstm", "rnn_relu", "rnn_tanh"] | None,
        typer.Option(help="For shapes that name none. Of a set, only this cell's shapes."),
    ] = None,
    layers: Annotated[int, typer.Option(min=1, max=MOST_LAYERS, help="For shapes that do not say.")] = 1,
    bidirectional: Annotated[bool, typer.Option("--bidirectional", help="For shapes that do not say.")] = False,
    skip_input: Annotated[bool, typer.Option("--skip-input", help="No input product, as in DeepBench.")] = False,
    unfused: Annotated[bool, typer.Option("--unfused", help="Add a loop of cells on each device.")] = False,
    stream: Annotated[
        bool, typer.Option("--stream", help="Time single steps with the state carried. By default, the set steps.")
    ] = False,
) -> None:
    """Recurrent layers: forward, backward, and its two parts."""
    stack = {"layers": layers, "directions": 1 + bidirectional}
    if stream:
        if unfused or options.mode in ("training", "both"):
            raise ValueError("--stream is only for --mode inference, without --unfused")
        options, sets = replace(options, mode="inference"), sets or (None if shape or file else ["steps"])
    chosen = _Selection(options, RnnShape, sets, shape, file, cell=cell, **stack)
    for name, shapes in chosen.sets.items():
        chosen.sets[name] = [
            (label, s._replace(**stack)) for label, s in shapes if s.cell in ([cell] if cell else CELLS)
        ]
    for label, own in chosen.own:
        if skip_input and own.input not in (0, own.hidden):
            raise ValueError(
                f"--skip-input needs input equal to hidden, but {label!r} has {own.input} and {own.hidden}"
            )
    for label, each in chain(chosen.own, *chosen.sets.values()) if stream else ():
        if (each.timesteps, each.directions) != (1, 1):
            found = f"{each.timesteps} and {each.directions}"
            raise ValueError(f"--stream needs timesteps and directions of 1, but {label!r} has {found}")
    problems = chosen.problems(partial(Rnn, skip_input=skip_input, stream=stream))
    run("rnn", problems, options, "unfused" * unfused, explain=stream or options.is_reduced)


@benchmark
def sparse(
    options: Options,
    sets: Annotated[list[str] | None, typer.Option("--set", help="server or device. By default, both.")] = None,
    shape: Annotated[list[str] | None, _shape_option(SparseShape, "7680,4,2560,0.95")] = None,
    file: ShapeFile = None,
) -> None:
    """Sparse times dense, beside the dense product of the same size."""
    if True in options.modes([False]):
        raise ValueError("sparse has only --mode inference")
    run("sparse", _Selection(options, SparseShape, sets, shape, file).problems(Sparse, [False]), options, "dense")


@benchmark
def allreduce(
    options: Options,
    shape: Annotated[list[str] | None, _shape_option(AllReduceShape, "100000")] = None,
    file: ShapeFile = None,
    ranks: Annotated[
        int | None, typer.Option(min=2, max=_MOST_LOCAL_RANKS, help="Local processes: 2, or all that torchrun started.")
    ] = None,
) -> None:
    """A sum over processes, with Gloo (--backend torch), NCCL (cuda) or RCCL (rocm)."""
    entry, *others = options.entries or [ENTRIES["torch"]]
    if others or entry.name not in ("torch", "cuda", "rocm") or False in options.modes([True]):
        raise ValueError("allreduce takes one --backend of torch, cuda or rocm, in a float type, for training")
    if options.precisions[1:]:
        raise ValueError("allreduce takes one --precision")
    launched = started_by_torchrun()
    size = int(os.environ["WORLD_SIZE"]) if launched else ranks or 2
    if size < 2:
        raise ValueError("allreduce needs at least two ranks: one has nothing to add")
    if ranks not in (None, size):
        raise ValueError(f"--ranks is {ranks}, but torchrun started {size}")
    problems = _Selection(options, AllReduceShape, None, shape, file).problems(partial(AllReduce, ranks=size), [True])

    from fusedrnn.bench.allreduce import Leader, Rank

    if not launched or not (number := int(os.environ["RANK"])):
        run("allreduce", problems, options, start=partial(Leader, entry, ranks=size, start_others=not launched))
        return
    try:
        Rank(entry, options.settings("allreduce"), number, size, None).follow()
    except Unsupported as error:
        raise ValueError(f"{entry.name} cannot run: {error}") from None


COMMANDS = (gemm, conv, rnn, sparse, allreduce)
