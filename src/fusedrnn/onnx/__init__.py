"""Loads ONNX's RNN, GRU and LSTM nodes as layers, runs them alone or in their model, and exports layers."""

from typing import TYPE_CHECKING, Any

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fusedrnn.onnx needs onnx, which the extra `onnx` installs: pip install '.[onnx]'", name=error.name
    ) from error

from fusedrnn.onnx.backend import Backend
from fusedrnn.onnx.compiled import CompiledModel, compile
from fusedrnn.onnx.exporting import export
from fusedrnn.onnx.loading import load
from fusedrnn.onnx.model_stream import ModelStream

if TYPE_CHECKING:
    from fusedrnn.onnx.session import InferenceSession

__all__ = ["Backend", "CompiledModel", "InferenceSession", "ModelStream", "compile", "export", "load"]


def __getattr__(name: str) -> Any:
    """The session is imported late, since the rest of the package works without ONNX Runtime."""
    if name != "InferenceSession":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusedrnn.onnx.session import InferenceSession

    return InferenceSession


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
