"""The compiler's operators, against ONNX's own cases, ONNX Runtime, PyTorch's exporter, and their page in the docs."""

import io
import pkgutil
import random
import re
import warnings

import conformance
import numpy as np
import onnx.backend.test.case.node
import pytest
import torch
from compiled_support import model_from, runtime
from onnx.helper import make_node
from support import ROOT, assert_close

import fusedrnn.onnx
from fusedrnn.graph import compiler, functions, ir
from fusedrnn.onnx import importing


def test_a_conformance_case_of_each_operator():
    """onnx takes seconds to make MaxPool's cases, so only `make conformance` has those."""
    wanted = {name.lower() for name in importing.SUPPORTED - {"MaxPool"}} | {"rangeop"}
    modules = [module.name for module in pkgutil.iter_modules(onnx.backend.test.case.node.__path__)]
    cases = sorted(
        conformance.cases([name for name in modules if name.replace("_", "") in wanted]), key=lambda case: case.name
    )
    left = set(importing.SUPPORTED - {"MaxPool"})
    for case in random.Random(0).sample(cases, len(cases)):
        first, *others = case.model.graph.node
        sizes = [value.size for value in case.data_sets[0][0] if isinstance(value, np.ndarray)]
        if first.op_type in left and not others and sum(sizes) < 20_000 and "passed" in conformance.outcome(case):
            left.remove(first.op_type)
    assert not left


def test_the_table_in_the_docs():
    page = (ROOT / "docs" / "operators.md").read_text()
    rows = [line.split("|")[1:-1] for line in page.split("## Conformance")[0].splitlines() if line.startswith("| ")]
    listed = [(name, row[1].strip()) for row in rows if len(row) == 3 for name in re.findall(r"`(\w+)`", row[0])]
    assert sorted(name for name, _ in listed) == sorted(importing.SUPPORTED)
    assert {name for name, inputs in listed if inputs == "All"} == importing.CONSTANTS_ONLY
    limits = [importing.MOST_NODES, importing.MOST_TENSORS, importing.MOST_READ, ir.MOST_ELEMENTS, ir.MOST_OPERATIONS]
    stated = [int(row[1].replace(",", "")) for row in rows if len(row) == 2 and row[1].strip()[0].isdigit()]
    assert stated == [*limits, compiler.MOST_KERNELS]
    assert f"{functions.LARGEST_ANGLE:,.0f}" in page
    assert f"opset {importing.OLDEST_OPSET} " in page


def node_of(operator, *constants, shape=(2, 3, 7), opset=20, outputs=("y",), **attributes):
    constants = {f"c{number}": value for number, value in enumerate(constants)}
    feed = {"x": np.random.default_rng(0).standard_normal(shape, "f")}
    step = make_node(operator, ["x", *constants], outputs, **attributes)
    return model_from([step], feed, outputs, constants, opset), feed


@pytest.mark.parametrize(
    "case",
    [
        node_of("Softmax", opset=11),
        node_of("LogSoftmax", opset=9, axis=0),
        node_of("Clip", opset=9, max=0.5),
        node_of("Upsample", np.float32([1, 1, 2.5]), opset=9, mode="linear"),
        node_of("Resize", np.float32([1, 1, 0.6]), opset=10),
        node_of("Resize", np.float32([]), np.float32([1, 1, 1.1]), mode="linear"),
        node_of("MaxPool", kernel_shape=[3], strides=[3], pads=[1, 2], ceil_mode=1),
        node_of("Conv", np.ones((2, 3, 1), "f"), shape=(1, 3, 8), strides=[2], auto_pad="SAME_UPPER"),
        node_of("Resize", np.float32([]), np.float32([1, 1, 2, 1.1]), shape=(1, 1, 3, 7), mode="linear", antialias=1),
        node_of("Slice", [-2], [2**63 - 1], [2], [-1]),
        node_of("ReduceMean", [1], shape=(2, 0)),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_corners_in_which_onnx_runtime_is_followed(case):
    model, feed = case
    assert_close(fusedrnn.onnx.compile(model).run(None, feed)[0], runtime(model, feed)[0])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node_of("MaxPool", kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"), "runtimes differ"),
        (node_of("MaxPool", kernel_shape=[2], dilations=[8], pads=[1, 1]), "runtimes differ"),
        (node_of("Conv", np.ones((2, 3, 1), "f"), strides=[4], auto_pad="SAME_UPPER"), "runtimes differ"),
        (node_of("AveragePool", kernel_shape=[8], strides=[3]), "larger than its padded input"),
        (node_of("MaxPool", kernel_shape=[2], outputs=["y", "indices"]), "only 1 of its outputs"),
        (node_of("DFT", 4, shape=(1, 5, 2), inverse=1, onesided=1), "runtimes differ"),
        (node_of("Softmax", opset=8), "opset 8, and only 9 to"),
    ],
)
def test_corners_that_are_refused(case, message):
    with pytest.raises(ValueError, match=message):
        fusedrnn.onnx.compile(case[0])


class Exported(torch.nn.Module):
    """It has weight norm, a mask and positions that depend on a shape, attention, and a spectrum in polar form."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(9, 8, 3, padding=1))
        self.gru, self.attention = torch.nn.GRU(8, 4, bidirectional=True), torch.nn.MultiheadAttention(8, 2)

    def forward(self, x):
        real, imaginary = torch.stft(x, 16, 8, window=torch.hann_window(16), return_complex=False).unbind(-1)
        y = self.conv((real**2 + imaginary**2) ** 0.15 * torch.cos(torch.atan2(imaginary, real))).permute(2, 0, 1)
        y = self.gru(y + torch.sin(torch.arange(y.shape[0]).float())[:, None, None])[0]
        mask = torch.ones(y.shape[0], y.shape[0], dtype=torch.bool).triu(1)
        y = self.attention(y, y, y, attn_mask=mask)[0].permute(1, 2, 0)
        return torch.nn.functional.interpolate(y, scale_factor=2, mode="linear").cumsum(-1).nan_to_num()


def test_a_module_that_pytorch_exported():
    torch.manual_seed(0)
    module, x, file = Exported().eval(), torch.randn(1, 40), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
        want = module(x).detach().numpy()
    assert_close(fusedrnn.onnx.compile(file.getvalue(), {"x": (1, 40)}).run(None, {"x": x.numpy()})[0], want)
