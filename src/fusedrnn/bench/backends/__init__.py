"""The back ends by name. Each is imported only in the process that times it."""

import importlib
import runpy
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fusedrnn.bench.backends.base import Backend, Unsupported


class Entry(NamedTuple):
    name: str
    location: str  # module:class
    usual_for: Sequence[str] = ()  # the kinds of problem for which it is chosen without being named
    needs: Sequence[str] = ()  # modules
    extra: str = "peers"  # which installs them
    device: str = "cpu"
    variants: Sequence[str] = ()
    variant: str = ""

    @property
    def missing(self) -> list[str]:
        return [module for module in self.needs if not find_spec(module)]

    def with_variant(self, variant: str) -> "Entry":
        return self._replace(name=f"{self.name}-{variant}", variant=variant, variants=(), usual_for=())

    def twins(self, variant: str) -> list["Entry"]:
        if (self.name, variant) == ("native", "unfused"):
            return [ENTRIES["reference"]]
        return [self.with_variant(variant)] * (variant in self.variants)

    def start(self, threads: int) -> Backend:
        if self.missing:
            raise Unsupported(f"it needs {' and '.join(self.missing)}: pip install '.[{self.extra}]'")
        module, name = self.location.split(":")
        backend: Backend = getattr(importlib.import_module(module), name)(self.variant, threads)
        return backend


_HERE = f"{__name__}."
_DENSE = ("gemm", "conv", "rnn", "network")
_ALL, _BOTH = (*_DENSE, "sparse"), ("unfused", "dense")
_ENTRIES = [
    Entry("native", _HERE + "native:Native", _DENSE, variants=["winograd"]),
    Entry("native-torch", _HERE + "native_torch:NativeTorch", (), ["torch"], "torch", variants=["unfused"]),
    Entry("reference", _HERE + "recurrent:Reference"),
    Entry("numpy", _HERE + "numpy:NumPy", ["gemm"]),
    Entry("scipy", _HERE + "scipy:SciPy", ["sparse"], ["scipy"], variants=["dense"]),
    Entry("torch", _HERE + "torch:Torch", _ALL, ["torch"], "torch", variants=_BOTH),
    Entry("onednn", _HERE + "onednn:OneDnn", ["gemm", "conv", "rnn"]),
    Entry("onnxruntime", _HERE + "onnxruntime:OnnxRuntime", _DENSE, ["onnx", "onnxruntime"], "onnx"),
    Entry("openvino", _HERE + "openvino:OpenVino", _DENSE, ["onnx", "openvino"]),
    Entry("cuda", _HERE + "cuda:Cuda", _ALL, ["torch"], "nvidia", "gpu", (*_BOTH, "profiled")),
    Entry("rocm", _HERE + "rocm:Rocm", _ALL, ["torch"], "torch", "gpu", (*_BOTH, "profiled")),
]
ENTRIES = {e.name: e for entry in _ENTRIES for e in (entry, *map(entry.with_variant, entry.variants))}


def usual(kinds: set[str]) -> list[Entry]:
    """Some of them may turn out to be missing."""
    able = [entry for entry in ENTRIES.values() if kinds & set(entry.usual_for)]
    return [entry for entry in able if entry.device == "cpu" or entry.name == _torchs_gpu()]


def _torchs_gpu() -> str | None:
    """What PyTorch was built for, found without the seconds that importing it takes."""
    spec = find_spec("torch")
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return "rocm" if build.get("hip") else "cuda" if build.get("cuda") else None
