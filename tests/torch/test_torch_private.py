"""PyTorch's private names are all in one module, and the package works without them."""

import ast
import re
from pathlib import Path

import pytest
import torch
from support import run_python

from fusedrnn.torch import private

FOLDER = Path(private.__file__).parent
# Those of namedtuple and of fusedrnn's own layers, and the documented suffixes of pruned weights
NOT_PYTORCHS = {"_asdict", "_fields", "_replace", "_engine", "_saved", "_stack", "_mask", "_orig"}
NOT_PYTORCHS |= {"_infer", "_forward", "_backward", "_snapshot"}  # our operators, and our key in pickles


def private_names(source):
    """Those that it reads or imports, spells in a string, or defines. Also those that it defines, alone."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.alias(asname=str(name)):
                defined.add(name)
        match node:
            case ast.Attribute(attr=path) | ast.alias(name=path) | ast.ImportFrom(module=str(path)):
                used.update(path.split("."))
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]{4,}", text):
                used.update(text.split("."))
    return [{name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)} for names in (used, defined)]


def foreign_names(sources):
    """A private name is PyTorch's unless these sources define it and none of its classes that we derive from has it."""
    used, defined = (set().union(*each) for each in zip(*map(private_names, sources), strict=True))
    inherited = {
        name for base in (torch.nn.LSTM(1, 1), torch.nn.GRUCell(1, 1), torch.autograd.Function) for name in dir(base)
    }
    return (used - defined - NOT_PYTORCHS) | ((used | defined) & inherited)


def test_no_other_file_uses_a_private_name():
    assert foreign_names(path.read_text() for path in FOLDER.glob("*.py") if path.name != "private.py") == set()


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "from torch.utils._python_dispatch import anything",
        "from torch.overrides import _pop_mode",
        "getattr(tensor, '_version')",
        "self._flat_weights = []",
        "class Ours(nn.Module):\n def _apply(self): ...",
    ],
)
def test_that_check_finds_each_form(source):
    assert len(foreign_names([source])) == 1


def test_everything_works_without_them():
    source = f"""
        import sys
        sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}
        import torch_without_private_names
    """
    run_python(source)
