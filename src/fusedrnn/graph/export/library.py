"""Makes the two files of a C library, and writes them."""

import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from fusedrnn.graph.codegen.kernel import ConstantData
from fusedrnn.graph.compiler import define_kernels
from fusedrnn.graph.export.entry_points import CONSTANTS, EntryPoints
from fusedrnn.graph.export.header import Facts, header
from fusedrnn.graph.export.interface import Blocks, Step, prefix_of
from fusedrnn.graph.passes.narrowing import Narrowing
from fusedrnn.jit import compiler
from fusedrnn.jit.builder import Module
from fusedrnn.jit.export.cpu_check import define_cpu_check, hwcap_bit
from fusedrnn.jit.export.stack_use import stack_bytes
from fusedrnn.jit.export.targets import EXPORT_TARGETS, host_export_target
from fusedrnn.jit.processor import PAGE
from fusedrnn.runtime.files import write_together

# Windows unwinds a stack by tables. Its stack probe is in a library, so the entry points do the probing.
_ON_WINDOWS = ' uwtable "no-stack-arg-probe"'


class Files(NamedTuple):
    """Where a library goes, and what it is for."""

    header: Path
    object: Path
    target: str


def checked_files(path: str, target: object) -> Files:
    """`path` has no suffix, or that of either file. Nothing is written yet."""
    if target is not None and (not isinstance(target, str) or target not in EXPORT_TARGETS):
        raise ValueError(f"target must be one of {', '.join(EXPORT_TARGETS)}; got {target!r:.80}")
    if (stem := re.sub(r"\.[ho]$", "", os.path.basename(path))) in ("", ".", ".."):
        raise ValueError(f"path must end in the library's name, as build/vad does, got {path!r}")
    files = Files(
        Path(path).with_name(f"{stem}.h"), Path(path).with_name(f"{stem}.o"), str(target or host_export_target())
    )
    for file in (file for file in files[:2] if file.is_dir()):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(file))
    for folder in (folder for folder in files.header.parents if folder.is_file()):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
    return files


def export(files: Files, step: Step, blocks: Blocks | None, narrowing: Narrowing | None, description: str) -> None:
    """Runs the passes, which change the graphs. If there are `blocks`, `step` is one of their two."""
    target, prefix = EXPORT_TARGETS[files.target], prefix_of(files.header.stem)
    module, data = Module(target, _ON_WINDOWS * (target.system == "windows")), ConstantData()
    graphs = [blocks.long.graph, blocks.single.graph] if blocks else [step.graph]
    kernels = {graph: define_kernels(module, data, graph, narrowing) for graph in graphs}
    if hwcap_bit(target) is None:
        define_cpu_check(module, f"{prefix}_supported")
    entry_points = EntryPoints(module, prefix, step, blocks, kernels)

    def stack_use(touched: int) -> int:
        entry_points.define(touched)
        functions = module.definitions.keys() - {CONSTANTS}
        return stack_bytes(compiler.assembly(str(module), target, for_linker=True), target, functions)

    module.data(CONSTANTS, b"\0")  # the weights would only slow the assembly
    if (stack := stack_use(0)) > PAGE and target.system == "windows":
        stack = stack_use(stack) + PAGE
    module.data(CONSTANTS, data.bytes or b"\0")
    code = compiler.object_code(str(module), target, for_linker=True)
    facts = Facts(prefix, description, files.target, hwcap_bit(target), entry_points.state_bytes, stack)
    files.header.parent.mkdir(parents=True, exist_ok=True)
    write_together({files.object: code, files.header: header(facts, step, blocks).encode()})
