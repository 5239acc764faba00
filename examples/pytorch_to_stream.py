"""Goes from a PyTorch module to a compiled stream: export one step, compile it, and check it against the module.

    python examples/pytorch_to_stream.py

Put your own module in `Masker`'s place. Its `forward` must take its state as arguments, and return the new state.
PyTorch's exporter needs onnxscript: pip install onnxscript
"""

import argparse
import logging
import sys
import warnings
from importlib.util import find_spec

import numpy as np
import torch
from common import Floats, run_beside
from torch import Tensor, nn

import fusedrnn.onnx

BANDS, HIDDEN, LAYERS, FRAMES = 64, 96, 2, 500


class Masker(nn.Module):
    """Scales each band of a spectrum by a gain from 0 to 1, as a noise suppressor does. Its weights are random."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(BANDS, HIDDEN), nn.LayerNorm(HIDDEN), nn.ReLU())
        self.gru = nn.GRU(HIDDEN, HIDDEN, LAYERS)
        self.gains = nn.Sequential(nn.Linear(HIDDEN, BANDS), nn.Sigmoid())

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        y, h = self.gru(self.encoder(x), h)
        return x * self.gains(y), h


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile a PyTorch module to a stream, and compare the two.")
    parser.parse_args()
    if not find_spec("onnxscript"):
        sys.exit(f"{parser.prog}: PyTorch's exporter needs onnxscript: pip install onnxscript")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # like a compiled stream
    module = Masker().eval()
    x, h = torch.zeros(1, 1, BANDS), torch.zeros(LAYERS, 1, HIDDEN)  # one step of one sequence

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter warns of its own internals
        program = torch.onnx.export(
            module, (x, h), input_names=["x", "h"], output_names=["y", "new_h"], dynamo=True, verbose=False
        )
    assert program is not None

    def their_step(frame: Floats) -> Floats:
        nonlocal h
        y, h = module(torch.from_numpy(frame), h)
        return np.asarray(y.numpy())

    try:
        stream = fusedrnn.onnx.compile(program.model_proto, state={"h": "new_h"}).stream()
        with torch.inference_mode():
            run_beside(stream.step, their_step, "PyTorch", torch.rand(FRAMES, *x.shape).numpy())
    except ValueError as error:  # which names any operator that cannot be compiled
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
