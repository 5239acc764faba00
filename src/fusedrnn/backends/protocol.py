"""What a layer asks of a back end. Arguments are checked before they get here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusedrnn.cells.program import Program, is_program, parsed
from fusedrnn.cells.variants import Variant, program_for
from fusedrnn.kernels.snapshot import Stored as Stored

Array: TypeAlias = NDArray[Any]
Lengths: TypeAlias = NDArray[np.int64]

_GATES = {"gru": 3, "lstm": 4, "rnn": 1}


class Parameter(NamedTuple):
    kind: str  # "weight_ih", "bias_hh" and so on
    layer: int
    direction: int
    shape: tuple[int, ...]
    initial: float | None = None  # None for random values

    @property
    def name(self) -> str:
        return f"{self.kind}_l{self.layer}{'_reverse' * self.direction}"


class Stack(NamedTuple):
    """A stack of recurrent layers, without its weights."""

    cell: str  # gru, gru_reset_before, lstm, lstm_projected, rnn_tanh, rnn_relu, or a `Program`'s text
    input_size: int
    hidden_size: int
    output_size: int  # of one direction
    layers: int
    directions: int
    bias: bool
    dtype: str
    reverse: bool = False  # of a single direction
    activations: tuple[tuple[Any, ...], ...] = ()  # a name and its parameters, for each role; perhaps by direction
    clip: float | None = None
    peepholes: bool = False
    coupled: bool = False
    state_clip: tuple[float, float] | None = None
    state_clip_nan: bool = False
    skip_input: bool = False  # layer 0 has no input weights, and adds x to every gate
    recurrent_dropout: float = 0.0
    weight_dropout: float = 0.0
    zoneout: tuple[float, ...] = ()  # for each state, or none

    @property
    def kind(self) -> str:
        return "custom" if is_program(self.cell) else self.cell.split("_")[0]

    def fields(self) -> dict[str, Any]:
        """For storing. Those at their defaults are left out, so that a release without them can still read it."""
        defaults = self._field_defaults
        return {
            name: value for name, value in self._asdict().items() if name not in defaults or value != defaults[name]
        }

    def program(self, direction: int = 0) -> Program:
        if is_program(self.cell):
            return parsed(self.cell)
        options = (getattr(self, name) for name in Variant._fields[1:])
        return program_for(self.cell, Variant(self.activations_of(direction), *options))

    @property
    def is_random(self) -> bool:
        """In training, beside the dropout between layers."""
        return bool(self.recurrent_dropout or self.weight_dropout or self.zoneout)

    @property
    def gates(self) -> int:
        return _GATES[self.kind]

    @property
    def usual_activations(self) -> tuple[tuple[Any, ...], ...]:
        """Of the gates, the candidate, and an LSTM's cell state, as far as the cell has them."""
        names = {"gru": "sigmoid tanh", "lstm": "sigmoid tanh tanh"}.get(self.kind, self.cell.removeprefix("rnn_"))
        return tuple((name,) for name in names.split())

    def activations_of(self, direction: int) -> tuple[tuple[Any, ...], ...]:
        usual = self.usual_activations
        return (self.activations[-len(usual) :] if direction else self.activations[: len(usual)]) or usual

    @property
    def changes(self) -> list[str]:
        """The options in which its equations differ from the usual ones."""
        names: tuple[str, ...] = ("activations", "clip", "peepholes", "coupled", "state_clip", "skip_input")
        names += ("recurrent_dropout", "weight_dropout", "zoneout")
        return ["a cell of its own"] * is_program(self.cell) + [name for name in names if getattr(self, name)]

    @property
    def state_widths(self) -> tuple[int, ...]:
        count = len(self.program().results) if is_program(self.cell) else 1 + self.cell.startswith("lstm")
        return (self.output_size, *[self.hidden_size] * (count - 1))

    def parameters(self) -> Iterator[Parameter]:
        """In PyTorch's order."""
        return self._declared_parameters() if is_program(self.cell) else self._usual_parameters()

    def _declared_parameters(self) -> Iterator[Parameter]:
        declared, sizes = self.program().parameters(), {"hidden": self.hidden_size, "output": self.output_size}
        for layer in range(self.layers):
            sizes["input"] = self.directions * self.output_size if layer else self.input_size
            for direction in range(self.directions):
                for kind, gates, units, depth, initial in declared:
                    shape = (gates * sizes[units], *([sizes[depth]] if depth else []))
                    yield Parameter(kind, layer, direction, shape, initial)

    def _usual_parameters(self) -> Iterator[Parameter]:
        """Written out, so that the reference back end does not depend on the traced equations."""
        rows = self.gates * self.hidden_size
        for layer in range(self.layers):
            width = self.directions * self.output_size if layer else self.input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, width), "weight_hh": (rows, self.output_size)}
            if self.skip_input and layer == 0:
                del shapes["weight_ih"]
            if self.bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            if self.cell == "lstm_projected":
                shapes["weight_hr"] = (self.output_size, self.hidden_size)
            if self.peepholes:
                shapes |= {f"peephole_{gate}": (self.hidden_size,) for gate in ("io" if self.coupled else "ifo")}
            for direction in range(self.directions):
                yield from (Parameter(kind, layer, direction, shape) for kind, shape in shapes.items())


class Recording(NamedTuple):
    """How a training pass runs."""

    dropout: float
    seed: int  # below 2**64
    recompute: bool
    random: bool = True  # if not, the stack's dropouts are off, and zoneout is as in inference


class Destination(NamedTuple):
    array: Array
    add: bool

    def receive(self, result: Array) -> None:
        if self.add:
            with np.errstate(all="ignore"):
                np.add(self.array, result, out=self.array)
        else:
            self.array[...] = result


class Requests(NamedTuple):
    """The gradients that are wanted."""

    x: Destination | None  # with any strides
    state: Sequence[Array]  # all of them, to be written, or none
    parameters: Mapping[str, Destination]  # C-contiguous


class Context(NamedTuple):
    """What every call is given afresh."""

    parameters: Sequence[Array]  # C-contiguous, in the order of `Stack.parameters`; none for a frozen engine
    threads: int  # the most that it may use
    resets: NDArray[np.bool_] | None = None  # (T, N), for a forward pass that is not packed
    # For each state, C-contiguous (T, L * D, N, width): for a forward pass to write, but not in the padding, or the
    # gradients for a backward pass to read. Not for packed sequences.
    history: Sequence[Array] = ()

    def refuse_extras(self, backend: str) -> None:
        if self.resets is not None or self.history:
            raise ValueError(f"{backend} cannot take resets or keep a history: use the native back end")


class Stepper(NamedTuple):
    """Single steps, for one caller at a time. Way 0 goes from the old states to the new, and way 1 back."""

    run: Callable[[int, Array, Array], None]  # the way, x and y
    # For each way: given any x and y, it either takes the step or returns something true. `run` may replace them.
    refuses: Sequence[Callable[[Any, Any], object]]


ALWAYS_REFUSING: Sequence[Callable[[Any, Any], object]] = (lambda x, y: True,) * 2


class Engine(Protocol):
    """The arithmetic of one stack.

    `x` is (T, N, I) and `y` is (T, N, D * output_size), with any strides and with T and N at least 1. States are
    C-contiguous, (L * D, N, width), and an empty list of them stands for zeros. Lengths lie in 0..T. If they are
    in descending order, from T to at least 1, `x` and `y` may be *packed*: (tokens, width), by step and then by
    row. Gradients are shaped likewise. A tape and deltas are the engine's own, and no later call changes them.
    """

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
        """Write the output to `y`, or add it, and write the last states to `final`."""

    def forward(
        self,
        context: Context,
        x: Array,
        initial: Sequence[Array],
        lengths: Lengths | None,
        y: Array,
        final: Sequence[Array],
        how: Recording,
    ) -> Any:
        """Write `y` and `final`, and return a tape."""

    def backward(
        self, context: Context, tape: Any, dy: Array | None, dfinal: Sequence[Array], requests: Requests
    ) -> None:
        """At least one gradient is wanted."""

    def backward_data(
        self, context: Context, tape: Any, dy: Array | None, dfinal: Sequence[Array], requests: Requests
    ) -> Any:
        """No parameter's gradient is wanted. Returns the deltas: the gradients of every gate."""

    def backward_weights(self, context: Context, tape: Any, deltas: Any, requests: Requests) -> None:
        """Only parameters' gradients are wanted, and at least one."""

    def fingerprint(self, context: Context) -> bytes:
        """A checksum of the parameters."""

    def frozen_parameters(self) -> Sequence[Stored]:
        """What a frozen engine was made from. The caller may not change them."""

    def stepper(self, threads: int, x: Array, y: Array, old: Sequence[Array], new: Sequence[Array]) -> Stepper:
        """For a frozen engine of one forward direction, and an x and y of one step, with these shapes and strides."""


class Backend(Protocol):
    def __call__(self, stack: Stack, frozen: Sequence[Stored] | None = None) -> Engine:
        """A frozen engine copies the parameters now, and only infers. It may refuse a lower precision."""


def steps_by_inference(engine: Engine, threads: int, old: Sequence[Array], new: Sequence[Array]) -> Stepper:
    """For an engine that has nothing quicker."""

    def run(way: int, x: Array, y: Array) -> None:
        before, after = (new, old) if way else (old, new)
        engine.infer(Context((), threads), x[None], before, None, y[None], after, False)

    return Stepper(run, ALWAYS_REFUSING)


def full_copies(stack: Stack, frozen: Sequence[Stored], backend: str) -> list[Array]:
    """For an engine that has no lower precision."""
    arrays = [value.copy() for value in frozen if isinstance(value, np.ndarray) and value.dtype == stack.dtype]
    if len(arrays) < len(frozen):
        raise ValueError(f"the {backend} back end keeps weights only in {stack.dtype}: use the native one")
    return arrays
