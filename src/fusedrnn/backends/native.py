"""The generated kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fusedrnn.backends.protocol import Array, Context, Destination, Lengths, Recording, Requests, Stepper, Stored
from fusedrnn.backends.stack import Stack
from fusedrnn.cells.staging import RECURRENT, Cell, Regularisers, staged
from fusedrnn.jit.targets import host_target
from fusedrnn.kernels.backward_pass import BackwardCall, BackwardPass, Part
from fusedrnn.kernels.checksum import Checksum
from fusedrnn.kernels.costs import Machine
from fusedrnn.kernels.dropout import WEIGHT_MASK, mask_number
from fusedrnn.kernels.express import Express
from fusedrnn.kernels.forward_pass import ForwardCall, forward_job
from fusedrnn.kernels.job import Job
from fusedrnn.kernels.layout import Form, Layout, Training
from fusedrnn.kernels.network import Network
from fusedrnn.kernels.packing import ABSENT
from fusedrnn.kernels.race import Race
from fusedrnn.kernels.snapshot import Snapshot
from fusedrnn.kernels.step_pass import StepCall, step_job
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.transfer import ADD, WRITE
from fusedrnn.kernels.weight_dropout import Dropped, weight_dropout_job
from fusedrnn.runtime import system
from fusedrnn.runtime.memory import Lease

_JOBS_KEPT = 512  # of each kind, for each engine; a few kilobytes each
_UNUSED = _FORWARDS = np.zeros(1, np.int64)
_BACKWARDS = np.ones(1, np.int64)


class _Tape(NamedTuple):
    layout: Layout
    race: Race | None
    lease: Lease
    table: Array
    seed: Array
    dropped: dict[int, Array]  # what stood in for some parameters, by their numbers


class _Deltas(NamedTuple):
    gates: Lease | None
    vectors: Array  # their gradients, by vector, layer, direction and row


def _network(stack: Stack, random: bool) -> Network:
    is_random = random and bool(stack.recurrent_dropout or stack.zoneout)
    # A random zoneout's share is given at run time.
    zoneout = tuple(float(share > 0) for share in stack.zoneout) if is_random else stack.zoneout
    regularisers = Regularisers(is_random and stack.recurrent_dropout > 0, zoneout, is_random)
    return Network(
        tuple(staged(stack.program(direction), regularisers) for direction in range(stack.directions)),
        Format(host_target(), stack.dtype),
        stack.input_size,
        stack.hidden_size,
        stack.output_size,
        stack.layers,
        stack.reverse,
        stack.skip_input,
        tuple((parameter.kind, parameter.layer, parameter.direction) for parameter in stack.parameters()),
    )


class NativeEngine:
    def __init__(self, stack: Stack, frozen: Sequence[Stored] | None = None) -> None:
        network, self._listed = _network(stack, random=False), list(stack.parameters())
        self._names = [parameter.name for parameter in self._listed]
        self._frozen = snapshot = Snapshot(network, frozen) if frozen else None
        network = snapshot.network if snapshot else network
        self._snapshot: Array = snapshot.memory if snapshot else _UNUSED
        self._stack, self._format = stack, network.format
        self._frozen_vectors = snapshot.vectors if snapshot else []
        self._no_states = (_UNUSED,) * len(stack.state_widths)
        self._forward = self._random_forward = lru_cache(_JOBS_KEPT)(partial(_plan_forward, network, snapshot))
        if stack.is_random and not frozen:
            self._random_forward = lru_cache(_JOBS_KEPT)(partial(_plan_forward, _network(stack, random=True), None))
        self._step = lru_cache(_JOBS_KEPT)(step_job)
        self._backward = lru_cache(_JOBS_KEPT)(BackwardPass)
        sizes = [math.prod(parameter.shape) * network.format.scalar.size for parameter in self._listed]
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
        parameters, threads, resets, history = context
        parameters = parameters or self._frozen_vectors
        extent, history_slot = _extent(x, lengths, resets), len(parameters) if history else None
        layout, job = self._forward(extent, threads, None, x.strides, y.strides, bool(initial), add, history_slot)
        table = _UNUSED if lengths is None and resets is None else layout.table(lengths, resets)
        job.run(self._snapshot, table, _UNUSED, x, y, *final, *(initial or self._no_states), *parameters, *history)

    def inference_like(self, threads: int, x: Array, y: Array, has_state: bool) -> Callable[..., None]:
        """For many calls with these shapes and strides. It takes x, y, final and initial states, and any parameters."""
        job = self._forward(_extent(x, None), threads, None, x.strides, y.strides, has_state, False)[1]
        run, vectors = partial(job.run, self._snapshot, _UNUSED, _UNUSED), self._frozen_vectors
        return (lambda *arrays: run(*arrays, *vectors)) if vectors else run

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
        (parameters, threads, resets, history), stack = context, self._stack
        training = Training(how.dropout, how.recompute, stack.recurrent_dropout, stack.zoneout)
        call = (x.strides, y.strides, bool(initial), False, len(parameters) if history else None)
        plan = self._random_forward if how.random else self._forward
        layout, job = plan(_extent(x, lengths, resets), threads, training, *call)
        table = _UNUSED if lengths is None and resets is None else layout.table(lengths, resets)
        tape = _Tape(layout, job.race, Lease(layout.tape.size), table, np.array([how.seed], np.uint64), {})
        if how.random and stack.weight_dropout:
            kind = f"weight_{RECURRENT}"
            tape.dropped.update({n: np.empty_like(parameters[n]) for n, p in enumerate(self._listed) if p.kind == kind})
            self._drop(tape, threads, {n: (parameters[n], Destination(a, False)) for n, a in tape.dropped.items()})
        arrays = (*final, *(initial or self._no_states), *_as_used(tape, parameters), *history)
        job.run(tape.lease.memory, table, tape.seed, x, y, *arrays)
        return tape

    def _drop(self, tape: _Tape, threads: int, moves: Mapping[int, tuple[Array, Destination]]) -> None:
        """Through the masks of the parameters of these numbers."""
        matrices = tuple(
            Dropped(source.shape, mask_number(*self._listed[number][1:3], WEIGHT_MASK), _mode(destination))
            for number, (source, destination) in moves.items()
        )
        arrays = (array for source, destination in moves.values() for array in (source, destination.array))
        _weight_dropout_job(self._format, self._stack.weight_dropout, matrices, threads).run(tape.seed, *arrays)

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
        masked = {}
        for number in tape.dropped:
            if destination := gradients[number]:
                whole = np.empty_like(destination.array) if destination.add else destination.array
                masked[number], gradients[number] = (whole, destination), Destination(whole, False)

        dx = wanted.x.array if wanted.x else _UNUSED
        dy_strides, modes = None if dy is None else dy.strides, tuple(map(_mode, gradients))
        how = (dy_strides, bool(dfinal), dx.strides, _mode(wanted.x), bool(wanted.state), modes, context.threads)
        backward = self._backward(tape.layout, BackwardCall(part, *how, bool(context.history)), tape.race)
        cells, stack = tape.layout.network.cells, self._stack
        if deltas is None:
            shape = (len(cells[0].vectors), stack.layers, stack.directions, tape.layout.batch, stack.hidden_size)
            deltas = _Deltas(Lease(backward.deltas.size) if part == "data" else None, np.empty(shape, stack.dtype))
        backward.job.run(
            *(tape.lease.memory, tape.table, tape.seed, dx, _UNUSED if dy is None else dy),
            *(wanted.state or self._no_states),
            *(dfinal or self._no_states),
            deltas.gates.memory if deltas.gates else _UNUSED,
            *_as_used(tape, context.parameters),
            *(gradient.array if gradient else _UNUSED for gradient in gradients),
            deltas.vectors,
            *context.history,
        )
        if masked:
            self._drop(tape, context.threads, masked)
        if cells[0].vectors and wanted.parameters:
            self._deliver_vectors(cells, deltas.vectors, gradients)
        return deltas

    def _deliver_vectors(self, cells: Sequence[Cell], rows: Array, gradients: Sequence[Destination | None]) -> None:
        sums = np.zeros((len(rows) + 1, *rows.shape[1:3], rows.shape[4]))
        with np.errstate(all="ignore"):
            rows.sum(3, np.float64, out=sums[:-1])
        for (kind, layer, direction, shape, _), destination in zip(self._listed, gradients, strict=True):
            if destination and (numbers := _vector_numbers(cells[direction], kind, shape[0] // rows.shape[4])):
                destination.receive(sums[numbers, layer, direction].ravel())


@lru_cache(1024)
def _vector_numbers(cell: Cell, kind: str, gates: int) -> list[int]:
    """Of a parameter's gates among the cell's vectors, with -1 for one that is unused; none if it is no vector."""
    numbers = {part.gate: number for number, part in enumerate(cell.vectors.values()) if part.name == kind}
    return [numbers.get(gate, -1) for gate in range(gates) if numbers]


_weight_dropout_job = lru_cache(_JOBS_KEPT)(weight_dropout_job)


def _as_used(tape: _Tape, parameters: Sequence[Array]) -> Sequence[Array]:
    return [tape.dropped.get(number, array) for number, array in enumerate(parameters)] if tape.dropped else parameters


def _extent(x: Array, lengths: Lengths | None, resets: Array | None = None) -> tuple[int, int, Form, bool]:
    if x.ndim == 2 and lengths is not None:
        return int(lengths[0]), len(lengths), "packed", False
    steps, batch, _ = x.shape
    return steps, batch, "full" if lengths is None else "padded", resets is not None


def _mode(destination: Destination | None) -> int:
    return ABSENT if destination is None else ADD if destination.add else WRITE


def _plan_forward(
    network: Network,
    snapshot: Snapshot | None,
    extent: tuple[int, int, Form, bool],
    threads: int,
    training: Training | None,
    *call: Any,
) -> tuple[Layout, Job]:
    layout = Layout(network, *extent[:3], Machine(threads, system.l2_bytes()), training, extent[3])
    job = forward_job(layout, snapshot, ForwardCall(*call))
    if job.race and not training and extent[2:] == ("full", False):  # tapes and tables depend on the plan
        job.for_one_thread = cache(partial(_unsplit, layout, snapshot, ForwardCall(*call)))
    return layout, job


def _unsplit(split: Layout, snapshot: Snapshot | None, call: ForwardCall) -> Job | None:
    whole = Layout(split.network, split.steps, split.batch, "full", split.machine._replace(threads=1), None)
    same_sums = [plan.bands for plan in whole.plans] == [plan.bands for plan in split.plans]
    return forward_job(whole, snapshot, call) if same_sums else None
