"""Limits the work of computing a model's weights, since a few bytes of a file can ask for any amount."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import onnx

from fusedrnn.backends.protocol import Array

MOST_ELEMENTS, PER_STORED_ELEMENT = 1 << 28, 16
_MULTIPLY_ADDS_PER_ELEMENT = 32
BROADCASTING = frozenset(
    """Add And Clip Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum Where
    Xor""".split()  # noqa: SIM905
)


class Budget:
    """The number of elements that may still be computed for one model."""

    def __init__(self) -> None:
        self._left: float = MOST_ELEMENTS

    def earn(self, stored: Array) -> None:
        self._left += PER_STORED_ELEMENT * stored.size

    def spend(self, elements: float) -> None:
        if not elements <= self._left:
            raise ValueError(
                f"the model's weights would take more than {MOST_ELEMENTS:,} elements, "
                f"beyond {PER_STORED_ELEMENT} for each that it stores"
            )
        self._left -= elements


def cost(node: onnx.NodeProto, inputs: Sequence[Array]) -> float:
    """An upper bound on the number of elements in the node's results."""
    options: dict[str, int] = {attribute.name: attribute.i for attribute in node.attribute}
    shapes = [array.shape for array in inputs]
    if options.get("to") == onnx.TensorProto.STRING or any(array.dtype.kind in "OSU" for array in inputs):
        raise ValueError("it works on text")  # whose elements may have any size
    match node.op_type:
        case "ConstantOfShape" | "Expand":
            return _spanned(*shapes[:-1], inputs[-1].ravel().tolist())
        case "Tile":
            return _spanned(shapes[0]) * _spanned(inputs[1].ravel().tolist())
        case "Range":
            start, end, step = (float(array.item()) for array in inputs)
            return abs((end - start) / step)
        case "Gather":
            return _spanned(shapes[0]) / max(shapes[0][options.get("axis", 0)], 1) * _spanned(shapes[1])
        case "Gemm" | "MatMul":
            a, b = (s[::-1] if options.get(f"trans{name}") else s for name, s in zip("AB", shapes, strict=False))
            result = _spanned((*a[:-1], 1), (*b[:-2], 1, b[-1] if b[1:] else 1), *shapes[2:])
            return result * max(1, int(a[-1]) / _MULTIPLY_ADDS_PER_ELEMENT)
        case "QuantizeLinear" | "DequantizeLinear":
            stretched = (_along(shapes[0], s, options.get("axis", 1), options.get("block_size", 0)) for s in shapes[1:])
            return _spanned(shapes[0], *stretched)
        case "HannWindow" | "HammingWindow" | "BlackmanWindow":
            return abs(float(inputs[0].item()))
        case "NonZero":
            return _spanned(shapes[0]) * len(shapes[0])
        case name if name in BROADCASTING:
            return _spanned(*shapes) * max(1, len(shapes) - 2)
    return sum(map(_spanned, shapes)) + abs(options.get("num_outputs", 0))


def _spanned(*shapes: Sequence[int]) -> float:
    """The size of these shapes' broadcast. An empty axis counts as 1, since a sum along it is not empty."""
    return math.prod(float(max(1, *sizes)) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))


def _along(x: Sequence[int], scales: Sequence[int], axis: int, block: int) -> Sequence[int]:
    """The shape to which scales or zero points are expanded before they are broadcast with x."""
    if math.prod(scales) == 1 and not block:
        return ()
    shape = list(scales) if block else [1] * len(x)
    shape[axis] = shape[axis] * block if block else math.prod(scales)
    return shape
