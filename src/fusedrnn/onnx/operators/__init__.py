"""ONNX's operators, each as a function that adds its arithmetic to a graph. Importing this registers them all."""

from fusedrnn.onnx.operators import movement, neural, pointwise, reductions, resizing  # noqa: F401
from fusedrnn.onnx.operators.context import OPERATORS

__all__ = ["OPERATORS"]
