"""Checks a run's arguments against the inputs and outputs that ONNX Runtime reports."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from fusedrnn.onnx import ort


class Interface:
    def __init__(self, inputs: Sequence[Any], overridable: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.optional = [value.name for value in inputs if value.type.startswith("optional")]
        self.required = [value.name for value in inputs if value.name not in self.optional]
        self._shapes = {value.name: value.shape for value in (*inputs, *overridable)}
        elements = {value.name: ort.element_type(value.type) for value in (*inputs, *overridable)}
        self.dtypes = {
            name: onnx.helper.tensor_dtype_to_np_dtype(element)
            for name, element in elements.items()
            if element not in (None, onnx.TensorProto.STRING)
        }
        self.outputs = [value.name for value in outputs]
        self._numbers = {name: number for number, name in enumerate(self.outputs)}
        # The model may fix an input's shape, and so may the options, by overriding its free dimensions.
        self.fixed_shapes = {v.name: (*v.shape,) for v in inputs if v.shape and {*map(type, v.shape)} == {int}}

    def checked_outputs(self, names: Any) -> list[str]:
        """None or an empty list stands for all outputs."""
        if names is not None and (not isinstance(names, Iterable) or (isinstance(names, str | bytes) and names)):
            raise TypeError(f"output_names must be a list of names or None, got {names!r}")
        names = [name.decode() if isinstance(name, bytes) else name for name in (() if names is None else names)]
        for name in names:
            if name not in self.outputs:
                raise ValueError(f"output_names must be among {self.outputs}, got {name!r}")
        return names or self.outputs

    def chosen(self, names: Any, results: list[Any]) -> list[Any]:
        """The outputs of these names, from all of them."""
        try:
            if type(names) is list and names:
                return [results[self._numbers[name]] for name in names]
        except (KeyError, TypeError):
            pass
        return [results[self._numbers[name]] for name in self.checked_outputs(names)]

    def checked(self, feed: Any) -> dict[str, Any]:
        """Lists and OrtValues become arrays. Inputs that are not numeric are left for ONNX Runtime to check."""
        if not isinstance(feed, Mapping):
            raise TypeError(f"input_feed must be a dict of arrays by name, got {type(feed).__name__}")
        for name in feed:
            if name not in self._shapes:
                raise ValueError(f"input_feed's names must be among {list(self._shapes)}, got {name!r}")
        for name in self.required:
            if name not in feed:
                raise ValueError(f"input_feed must have {name!r}, got {list(feed)}")
        return {name: self._array(name, value) if name in self.dtypes else value for name, value in feed.items()}

    def _array(self, name: str, value: Any) -> Any:
        label, dtype, shape = f"input_feed[{name!r}]", self.dtypes[name], self._shapes[name]
        if isinstance(value, ort.module().OrtValue):
            value = value.numpy()
        elif isinstance(value, list):
            try:
                value = np.array(value, dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(f"{label} must make an array of {dtype}: {error}") from None
        if not isinstance(value, np.ndarray):
            kind = "a NumPy scalar" if isinstance(value, np.generic) else type(value).__name__
            raise TypeError(f"{label} must be a NumPy array of {dtype}, got {kind}")
        if value.dtype != dtype:
            raise TypeError(f"{label} must be of {dtype}, got {value.dtype}")
        sizes = zip(shape, value.shape, strict=False)
        if shape and (value.ndim != len(shape) or any(isinstance(want, int) and want != got for want, got in sizes)):
            raise ValueError(f"{label} must have shape {tuple(shape)}, got {value.shape}")
        return np.asarray(value)
