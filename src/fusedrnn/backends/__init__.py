"""Implementations of the layers' arithmetic, chosen by name."""

import os

from fusedrnn.backends.native import NativeEngine
from fusedrnn.backends.protocol import Backend
from fusedrnn.backends.reference.engine import ReferenceEngine

BACKENDS: dict[str, Backend] = {"native": NativeEngine, "reference": ReferenceEngine}


def backend_name(argument: str | None) -> str:
    """The argument wins over the environment."""
    source, name = "backend", argument
    if name is None:
        source, name = "FUSEDRNN_BACKEND", os.environ.get("FUSEDRNN_BACKEND", "").strip() or "native"
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    return name
