"""A layer's weights and biases."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from fusedrnn.backends.protocol import Array
from fusedrnn.backends.stack import Stack
from fusedrnn.cells.program import MOST_NODES
from fusedrnn.layers import checks


def empty_arrays(stack: Stack) -> dict[str, Array]:
    return {p.name: np.empty(checks.countable(p.shape, stack.dtype), stack.dtype) for p in stack.parameters()}


def initial_arrays(stack: Stack, generator: "np.random.Generator") -> dict[str, Array]:
    """Values are uniform in +-1/sqrt(hidden_size), as in PyTorch, unless the cell says otherwise."""
    arrays = empty_arrays(stack)
    bound = stack.hidden_size**-0.5
    for parameter in stack.parameters():
        array = arrays[parameter.name]
        if parameter.initial is not None:
            array[...] = parameter.initial
            continue
        generator.random(out=array, dtype=array.dtype)
        array -= 0.5
        array *= 2 * bound
    return arrays


def checked_arrays(stack: Stack, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Puts the arrays in the stack's order. Those that are C-contiguous and of its dtype are not copied."""
    check_shapes(stack, arrays)
    return {p.name: np.ascontiguousarray(arrays[p.name], stack.dtype) for p in stack.parameters()}


def check_shapes(stack: Stack, arrays: Mapping[str, Array]) -> None:
    # A short description can declare millions of parameters, so the listing stops a layer or so past `arrays`.
    names = {parameter.name for parameter in islice(stack.parameters(), len(arrays) + MOST_NODES)}
    if odd := names - arrays.keys() or arrays.keys() - names:
        raise ValueError(f"a parameter is missing or unexpected: {min(odd)!r:.200}")
    for parameter in stack.parameters():
        if (shape := arrays[parameter.name].shape) != parameter.shape:
            raise ValueError(f"{parameter.name} must have shape {parameter.shape}, got {shape}")


class Parameters(Mapping[str, Array]):
    """Live arrays, by PyTorch's names. Assigning to a name copies into its array.

    Users get views, so that nothing they do to one (reshaping, resizing) can take memory from under a kernel.
    """

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays
        self._views = {name: array.view() for name, array in arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameters, (self._arrays,)

    def __getitem__(self, name: str) -> Array:
        return self._views[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._arrays[name][...] = self._converted(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Parameters({', '.join(f'{name}: {array.shape}' for name, array in self._arrays.items())})"

    def _load(self, mapping: Mapping[str, Any]) -> None:
        """Loads every parameter, or on an error none."""
        if not isinstance(mapping, Mapping):
            raise TypeError(f"the state dict must be a mapping from names to arrays, got {type(mapping).__name__}")
        faults = {
            "lacks": [name for name in self._arrays if name not in mapping],
            "has the unexpected": [name for name in mapping if name not in self._arrays],
        }
        if any(faults.values()):
            found = " and ".join(f"{fault} {', '.join(map(repr, names))}" for fault, names in faults.items() if names)
            raise ValueError(f"the state dict must have exactly the layer's parameters, but {found}")
        values = [self._converted(name, mapping[name]) for name in self._arrays]
        list(map(np.copyto, self._arrays.values(), values))  # with no Python code between them for Ctrl-C to stop

    def _converted(self, name: str, value: Any) -> Array:
        """Always copies, since the value may be a view of a parameter that is about to be overwritten."""
        if name not in self._arrays:
            raise KeyError(f"the layer has no parameter {name!r}, only {', '.join(self._arrays)}")
        live = self._arrays[name]
        checks.unmasked(name, value)
        try:
            given = np.asarray(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be an array of real numbers: {error}") from None
        if given.dtype.kind not in "fiu":
            raise TypeError(f"{name} must be an array of real numbers, got {given.dtype}")
        if given.shape != live.shape:
            raise ValueError(f"{name} must have shape {live.shape}, got {given.shape}")
        try:
            with np.errstate(over="raise", under="ignore"):
                return given.astype(live.dtype)
        except FloatingPointError:
            raise ValueError(f"{name} must fit in {live.dtype}, got values up to {np.nanmax(np.abs(given))}") from None
