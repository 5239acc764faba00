"""The generated kernels."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fusedrnn.backends.protocol import Array, Context, Destination, Lengths, Recording, Requests, Stack, Stepper, Stored
from fusedrnn.cells.tracing import Cell
from fusedrnn.cells.variants import Variant, cell_for
from fusedrnn.jit.targets import host_target
from fusedrnn.kernels.backward_pass import BackwardCall, BackwardPass, Part
from fusedrnn.kernels.checksum import Checksum
from fusedrnn.kernels.express import Express
from fusedrnn.kernels.forward_pass import ForwardCall, forward_job
from fusedrnn.kernels.job import Job
from fusedrnn.kernels.layout import Form, Layout, Training
from fusedrnn.kernels.network import Network
from fusedrnn.kernels.packing import ABSENT
from fusedrnn.kernels.planner import Machine
from fusedrnn.kernels.snapshot import Snapshot
from fusedrnn.kernels.step_pass import StepCall, step_job
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.transfer import ADD, WRITE
from fusedrnn.runtime import system
from fusedrnn.runtime.memory import Lease

_JOBS_KEPT = 512  # of each kind, for each engine; a few kilobytes each
_UNUSED = _FORWARDS = np.zeros(1, np.int64)
_BACKWARDS = np.ones(1, np.int64)


class _Tape(NamedTuple):
    layout: Layout
    lease: Lease
    table: Array
    seed: Array


class _Deltas(NamedTuple):
    gates: Lease | None
    vectors: dict[str, Array]  # their gradients, by layer, direction and row


def _cell(stack: Stack, direction: int) -> Cell:
    if not set(stack.changes) - {"skip_input"}:  # which the kernels are told at run time
        return cell_for(stack.cell)
    options = (getattr(stack, name) for name in Variant._fields[1:])
    return cell_for(stack.cell, Variant(stack.activations_of(direction), *options))


class NativeEngine:
    def __init__(self, stack: Stack, frozen: Sequence[Stored] | None = None) -> None:
        listed = list(stack.parameters())
        network = Network(
            tuple(_cell(stack, direction) for direction in range(stack.directions)),
            Format(host_target(), stack.dtype),
            stack.input_size,
            stack.hidden_size,
            stack.output_size,
            stack.layers,
            stack.reverse,
            stack.skip_input,
            tuple((parameter.kind, parameter.layer, parameter.direction) for parameter in listed),
        )
        self._names = [parameter.name for parameter in listed]
        self._frozen = snapshot = Snapshot(network, frozen) if frozen else None
        network = snapshot.network if snapshot else network
        self._snapshot: Array = snapshot.memory if snapshot else _UNUSED
        self._stack, self._vectors = stack, list(network.cell.vectors.values())
        self._frozen_vectors = snapshot.vectors if snapshot else []
        self._no_states = (_UNUSED,) * len(stack.state_widths)
        self._forward = lru_cache(_JOBS_KEPT)(partial(_plan_forward, network, snapshot))
        self._step = lru_cache(_JOBS_KEPT)(step_job)
        self._backward = lru_cache(_JOBS_KEPT)(BackwardPass)
        sizes = [math.prod(parameter.shape) * network.format.scalar.size for parameter in listed]
        self._checksum = lru_cache(8)(partial(Checksum, sizes))

    def infer(
        self,
        context: Context,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        y: Array,
        final: Sequence[Array],
        add: bool,
    ) -> None:
        parameters, threads = context
        layout, job = self._forward(_extent(x, lengths), threads, None, x.strides, y.strides, bool(initial), add)
        table = _UNUSED if lengths is None else layout.table(lengths)
        job.run(
            self._snapshot,
            table,
            _UNUSED,
            x,
            y,
            *final,
            *(initial or self._no_states),
            *(parameters or self._frozen_vectors),
        )

    def inference_like(self, threads: int, x: Array, y: Array, has_state: bool) -> Callable[..., None]:
        """For many calls with these shapes and strides. It takes x, y, final and initial states, and parameters."""
        job = self._forward(_extent(x, None), threads, None, x.strides, y.strides, has_state, False)[1]
        return partial(job.run, self._snapshot, _UNUSED, _UNUSED)

    def frozen_parameters(self) -> Sequence[Stored]:
        return self._frozen.parameters() if self._frozen else ()

    def stepper(self, threads: int, x: Array, y: Array, old: Sequence[Array], new: Sequence[Array]) -> Stepper:
        job = self._step(self._frozen, StepCall(len(x), x.strides, y.strides), Machine(threads, system.l2_bytes()))
        ways = [
            (self._snapshot, backwards, *after, *before, *self._frozen_vectors)
            for backwards, before, after in [(_FORWARDS, old, new), (_BACKWARDS, new, old)]
        ]
        express = Express(job, threads, x, y, ways)
        return Stepper(express.run, express.refuses)

    def forward(
        self,
        context: Context,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        y: Array,
        final: Sequence[Array],
        how: Recording,
    ) -> _Tape:
        (parameters, threads), training = context, Training(how.dropout, how.recompute)
        layout, job = self._forward(_extent(x, lengths), threads, training, x.strides, y.strides, bool(initial), False)
        table = _UNUSED if lengths is None else layout.table(lengths)
        tape = _Tape(layout, Lease(layout.tape.size), table, np.array([how.seed], np.uint64))
        job.run(tape.lease.memory, table, tape.seed, x, y, *final, *(initial or self._no_states), *parameters)
        return tape

    def backward(
        self, context: Context, tape: _Tape, dy: Array | None, dfinal: Sequence[Array], requests: Requests
    ) -> None:
        self._run_backward("all", context, tape, dy, dfinal, requests)

    def backward_data(
        self, context: Context, tape: _Tape, dy: Array | None, dfinal: Sequence[Array], requests: Requests
    ) -> _Deltas:
        return self._run_backward("data", context, tape, dy, dfinal, requests)

    def backward_weights(self, context: Context, tape: _Tape, deltas: _Deltas, requests: Requests) -> None:
        self._run_backward("weights", context, tape, None, (), requests, deltas)

    def fingerprint(self, context: Context) -> bytes:
        return self._checksum(context.threads)(context.parameters)

    def _run_backward(
        self,
        part: Part,
        context: Context,
        tape: _Tape,
        dy: Array | None,
        dfinal: Sequence[Array],
        wanted: Requests,
        deltas: _Deltas | None = None,
    ) -> _Deltas:
        gradients = [wanted.parameters.get(name) for name in self._names]
        dx = wanted.x.array if wanted.x else _UNUSED
        dy_strides, modes = None if dy is None else dy.strides, tuple(map(_mode, gradients))
        call = BackwardCall(
            part, dy_strides, bool(dfinal), dx.strides, _mode(wanted.x), bool(wanted.state), modes, context.threads
        )
        backward = self._backward(tape.layout, call)
        if deltas is None:
            shape = (self._stack.layers, self._stack.directions, tape.layout.batch, self._stack.hidden_size)
            vectors = {name: np.empty(shape, self._stack.dtype) for name in self._vectors}
            deltas = _Deltas(Lease(backward.deltas.size) if part == "data" else None, vectors)
        backward.job.run(
            *(tape.lease.memory, tape.table, tape.seed, dx, _UNUSED if dy is None else dy),
            *(wanted.state or self._no_states),
            *(dfinal or self._no_states),
            deltas.gates.memory if deltas.gates else _UNUSED,
            *context.parameters,
            *(gradient.array if gradient else _UNUSED for gradient in gradients),
            *deltas.vectors.values(),
        )
        for parameter in self._stack.parameters() if self._vectors else ():
            if parameter.kind in self._vectors and (destination := wanted.parameters.get(parameter.name)):
                with np.errstate(all="ignore"):
                    rows = deltas.vectors[parameter.kind][parameter.layer, parameter.direction]
                    destination.receive(rows.sum(0, np.float64))
        return deltas


def _extent(x: Array, lengths: Lengths | None) -> tuple[int, int, Form]:
    if x.ndim == 2 and lengths is not None:
        return int(lengths[0]), len(lengths), "packed"
    steps, batch, _ = x.shape
    return steps, batch, "full" if lengths is None else "padded"


def _mode(destination: Destination | None) -> int:
    return ABSENT if destination is None else ADD if destination.add else WRITE


def _plan_forward(
    network: Network,
    snapshot: Snapshot | None,
    extent: tuple[int, int, Form],
    threads: int,
    training: Training | None,
    *call: Any,
) -> tuple[Layout, Job]:
    layout = Layout(network, *extent, Machine(threads, system.l2_bytes()), training)
    return layout, forward_job(layout, snapshot, ForwardCall(*call))
