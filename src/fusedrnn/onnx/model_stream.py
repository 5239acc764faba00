"""A compiled model that keeps its own state from one call to the next."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import empty

from fusedrnn.backends.protocol import Array
from fusedrnn.kernels.parallel.fast_path import FastPath
from fusedrnn.layers import checks
from fusedrnn.layers.turns import REENTERED, TakesTurns
from fusedrnn.onnx.signature import FLOAT32, Shapes, by_name, checked_input, float32_array, made_contiguous

States: TypeAlias = dict[str, Array]  # by input


class ModelStream(TakesTurns):
    """What `model.stream()` returns. Calls from several threads take turns. Each changes the whole state or none."""

    __slots__ = ("_count", "_dtypes", "_fast_path", "_inputs", "_outputs", "_shapes", "_states", "_try_step")

    def __init__(
        self, inputs: Shapes, outputs: Shapes, states: Shapes, bind: Callable[[Sequence[States]], FastPath]
    ) -> None:
        """`bind` takes the two sets of states. Each variant of its result reads that set, and writes the other."""
        self._inputs, self._count = inputs, len(inputs)
        self._outputs, self._shapes, self._dtypes = outputs, list(outputs.values()), [FLOAT32] * len(outputs)
        self._states = [{name: np.zeros(shape, FLOAT32) for name, shape in states.items()} for _ in range(2)]
        self._fast_path = bind(self._states)
        self._try_step = self._fast_path.try_run
        super().__init__()

    def step(self, *inputs: Array, out: Array | Sequence[Array] | None = None) -> Any:
        """Takes the inputs that are not state, in the model's order, and returns the outputs that are not.

        One output comes as an array, and several as a tuple. With `out`, which has that form, nothing is allocated.
        """
        results: tuple[Any, ...]
        is_single = len(self._shapes) == 1
        if out is None:
            results = tuple(map(empty, self._shapes, self._dtypes))
        else:
            results = (out,) if is_single or not isinstance(out, (tuple, list)) else tuple(out)
        with self._lock:  # as `_held` does, without its calls
            if self._busy:
                raise RuntimeError(REENTERED)
            try:
                self._busy = True
                arguments = (self._turn,) + inputs + results  # noqa: RUF005, since unpacking would allocate a list
                if len(inputs) != self._count or not self._try_step(*arguments):
                    self._checked_step(inputs, results)
                self._turn ^= 1
            finally:
                self._busy = False
        return results[0] if is_single else results

    def _checked_step(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if len(inputs) != self._count:
            raise TypeError(f"step takes the {self._count} inputs {list(self._inputs)}, got {len(inputs)}")
        if self._try_step(self._turn, *map(made_contiguous, inputs, self._inputs.values()), *results):
            return
        if len(results) != len(self._outputs):
            raise TypeError(f"out must be a tuple with an array for each of {list(self._outputs)}, got {len(results)}")
        read, written = dict[str, Array](), dict[str, Array]()
        for (name, shape), x in zip(self._inputs.items(), inputs, strict=True):
            read[name] = checked_input(f"the input {name!r}", x, shape)
        for (name, shape), y in zip(self._outputs.items(), results, strict=True):
            label = f"out for {name!r}"
            written[label] = checks.destination(label, float32_array(label, y), FLOAT32, shape)
        checks.apart(list(written.items()), ((f"the input {name!r}", x) for name, x in read.items()))
        dense = [y if y.flags.c_contiguous else empty(y.shape, FLOAT32) for y in written.values()]
        self._fast_path.run(self._turn, *read.values(), *dense)
        for y, result in zip(written.values(), dense, strict=True):
            y[...] = result

    def get_state(self) -> dict[str, Array]:
        """Returns a copy of each state, by the name of its input."""
        with self._held():
            return {name: array.copy() for name, array in self._states[self._turn].items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Copies in some or all of the states, shaped as `get_state` returns them."""
        if state is None:
            raise TypeError("state must be a dict by input name, got None: for zeros, use reset")
        own = self._states[0]
        given = by_name("state", state, list(own))
        self._replace(
            {name: checked_input(f"state[{name!r}]", value, own[name].shape) for name, value in given.items()}
        )

    def reset(self) -> None:
        """Sets every state to zero."""
        self._replace(dict.fromkeys(self._states[0], 0))

    def _replace(self, values: Mapping[str, Any]) -> None:
        """Goes by way of the spare set, so that an interrupt cannot come between two states."""
        with self._held():
            for name, spare in self._states[self._turn ^ 1].items():
                spare[...] = values.get(name, self._states[self._turn][name])
            self._turn ^= 1

    def __repr__(self) -> str:
        return f"<ModelStream from {self._inputs} to {self._outputs}, which keeps {list(self._states[0])}>"

    def __reduce__(self) -> Any:
        raise TypeError("a model's stream cannot be copied or pickled: give get_state's result to another stream")
