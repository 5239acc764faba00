"""Saved layers: safetensors files, with the options as JSON in their metadata."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fusedrnn.backends.protocol import Array, Stack
from fusedrnn.layers.options import checked_stack
from fusedrnn.runtime.files import write_atomically

_FORMAT, _VERSION = "fusedrnn layer", 1
_DTYPES = {"float32": "F32", "float64": "F64"}


class Saved(NamedTuple):
    stack: Stack
    batch_first: bool
    dropout: float
    arrays: Mapping[str, Array]


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    from safetensors.numpy import save

    options = saved.stack._asdict() | {"batch_first": saved.batch_first, "dropout": saved.dropout}
    metadata = {"format": _FORMAT, "version": str(_VERSION), "options": json.dumps(options)}
    write_atomically(Path(path), save(dict(saved.arrays), metadata))


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Saved]:
    """What the body finds wrong is reported as the file's fault too."""
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # for the usual errors
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError("it is a safetensors file, but layer.save did not write it")
            if int(metadata["version"]) > _VERSION:
                raise ValueError(f"it has format version {metadata['version']}, and needs a newer fusedrnn")
            options = dict(json.loads(metadata["options"]))
            batch_first, dropout, names = options.pop("batch_first"), options.pop("dropout"), file.keys()
            stack = checked_stack(**options)
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) != _DTYPES[stack.dtype]:
                    raise ValueError(f"{name} must be {stack.dtype}, got {dtype}")
            yield Saved(stack, batch_first, dropout, {name: file.get_tensor(name).copy() for name in names})
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, damaged, or not a safetensors file: {error}") from None
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as a saved layer: {error}") from None
