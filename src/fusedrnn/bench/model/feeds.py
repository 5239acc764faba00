"""Inputs for a whole model: guessed from its declarations, or given by the user."""

import math
import re
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from fusedrnn.bench.checking import Array
from fusedrnn.bench.model.node import MOST_ELEMENTS
from fusedrnn.onnx import nodes, ort
from fusedrnn.onnx.signature import BATCH

_STEPS = re.compile(r"^t$|seq|time|step|frame|len", re.IGNORECASE)


class CannotGuessError(Exception):
    """Its message says what the user must give."""


class FeedOptions(NamedTuple):
    steps: int
    batch: int
    shapes: Sequence[str] = ()  # NAME=1,576
    values: Sequence[str] = ()  # NAME=16000, or NAME=file.npy
    states: Sequence[str] = ()  # INPUT=OUTPUT


def make_feed(model: onnx.ModelProto, inputs: Sequence[Any], options: FeedOptions) -> dict[str, Array]:
    """`inputs` are as ONNX Runtime describes them."""
    names = [value.name for value in inputs]
    shapes, values = by_name("--shape", options.shapes, names), by_name("--value", options.values, names)
    recurrent = filter(nodes.is_recurrent, model.graph.node)
    lengths = {name for node in recurrent for name in nodes.inputs_of(node, ["sequence_lens"]).values()}
    values = dict.fromkeys(lengths, str(options.steps)) | values

    feed, wanted, generator = {}, [], np.random.default_rng(0)
    for value in inputs:
        name, text = value.name, values.get(value.name)
        if (element := ort.element_type(value.type)) in (None, onnx.TensorProto.STRING):
            raise CannotGuessError(f"its input {name!r} is a {value.type}, and only tensors of numbers can be given")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
        if text and text.endswith(".npy"):
            if name in shapes:
                raise ValueError(f"{name!r} has its shape from {text}, so it takes no --shape")
            feed[name] = _read(Path(text))
            continue
        shape = parsed_shape(name, shapes[name]) if name in shapes else [_guessed(n, options) for n in value.shape]
        sizes = [size for size in shape if size is not None]
        if len(sizes) < len(shape):
            wanted.append(f"--shape {name}={','.join('?' if size is None else str(size) for size in shape)}")
        if math.prod(sizes) > MOST_ELEMENTS:
            raise ValueError(f"the input {name!r} would have more than {MOST_ELEMENTS:,} elements")
        if text is not None:
            feed[name] = np.full(sizes, _number(name, text, dtype), dtype)
        elif dtype.kind == "f":
            feed[name] = np.asarray(generator.random(sizes, np.float32), dtype)  # positive, for roots and logarithms
        else:
            wanted.append(f"--value {name}=?")
    if wanted:
        raise CannotGuessError(f"give {' '.join(wanted)}")
    for name, array in feed.items():
        if not array.size:  # on which ONNX Runtime's recurrent kernels abort the process
            raise CannotGuessError(f"the input {name!r} must not be empty, got shape {array.shape}")
    return feed


def random_inputs(feed: Mapping[str, Array], options: FeedOptions) -> list[str]:
    given = by_name("--value", options.values, list(feed))
    return [name for name, array in feed.items() if array.dtype.kind == "f" and name not in given]


def by_name(flag: str, settings: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    found = {}
    for setting in settings:
        name, _, text = setting.partition("=")
        if name not in names or "=" not in setting:
            raise ValueError(f"{flag} must be NAME=..., with one of the inputs {', '.join(names)}; got {setting!r}")
        found[name] = text
    return found


def _guessed(size: int | str | None, options: FeedOptions) -> int | None:
    if not isinstance(size, str):
        return size
    return options.batch if BATCH.search(size) else options.steps if _STEPS.search(size) else None


def parsed_shape(name: str, text: str) -> list[int]:
    sizes = [size.strip() for size in re.split("[,x]", text)]
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"--shape must be like {name}=1,576, got {f'{name}={text}'!r}")
    return list(map(int, sizes))


def parsed_value(name: str, text: str) -> Array:
    """Reads the text of `--value`, for an input whose type is not known yet."""
    if text.endswith(".npy"):
        return _read(Path(text))
    return _number(name, text, np.dtype(int if re.fullmatch(r"[-+]?\d+", text) else float))


def _number(name: str, text: str, dtype: np.dtype[Any]) -> Array:
    try:
        return np.array(float(text) if dtype.kind == "f" else int(text), dtype)
    except (ValueError, OverflowError):
        raise ValueError(f"--value {name} must be a number that suits {dtype}, or a .npy file; got {text!r}") from None


def _read(path: Path) -> Array:
    with path.open("rb") as file:
        try:
            array: Array = np.lib.format.read_array(file)
        except (ValueError, TypeError, OverflowError, tokenize.TokenError) as error:  # all come of bad headers
            raise ValueError(f"{path} is not a NumPy array of numbers: {error}") from None
    return array
