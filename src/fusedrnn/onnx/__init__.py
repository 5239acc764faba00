"""ONNX's RNN, GRU and LSTM nodes: loaded as layers, run alone or in their model, and written."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fusedrnn.onnx needs onnx, which the extra `onnx` installs: pip install '.[onnx]'", name=error.name
    ) from error

from fusedrnn.onnx.backend import Backend
from fusedrnn.onnx.exporting import export
from fusedrnn.onnx.loading import load
from fusedrnn.onnx.session import InferenceSession

__all__ = ["Backend", "InferenceSession", "export", "load"]
