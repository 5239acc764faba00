"""Links an exported library with driver.c, for any target, and runs it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusedrnn.jit.export.targets import EXPORT_TARGETS, host_export_target

HERE, HOST = Path(__file__).parent, host_export_target()
ZIG = [sys.executable, "-m", "ziglang"]
ONE_STEP, UNSUPPORTED = 0xFFFFFFFF, 77


def run(*command, cwd=None, allowed=(0,)):
    environment = os.environ | {"WINEDEBUG": "-all"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode in allowed, f"{result.returncode}: {result.stdout}{result.stderr}"
    return result


def is_native(name):
    target, host = EXPORT_TARGETS[name], EXPORT_TARGETS[HOST]
    return (target.architecture, target.system) == (host.architecture, host.system)


def compiler(name):
    """Linux programs for other CPUs are static, so that QEMU needs no libraries."""
    if is_native(name):
        return ["cc", *["-Wl,-z,now"] * (sys.platform == "linux")]  # lazy binding would use much stack
    target = EXPORT_TARGETS[name]
    system = {"linux": "linux-musl", "windows": "windows-gnu", "macos": "macos", "": "wasi"}[target.system]
    triple = "arm-linux-musleabihf" if target.architecture == "armv7" else f"{target.architecture}-{system}"
    return [*ZIG, "cc", "-target", triple]


def runner(name):
    target = EXPORT_TARGETS[name]
    if is_native(name):
        return []
    if target.system == "linux":  # the oldest cores that should do
        cpu = "cortex-a8" if name == "armv7-linux" else "neoverse-n1" if target.has("dotprod") else "cortex-a53"
        return [f"qemu-{target.architecture.removesuffix('v7')}", "-cpu", cpu]
    return {"windows": ["wine"], "": ["node", "--no-warnings", HERE / "wasi.mjs"]}[target.system]


def linked(folder, target, inputs, outputs):
    """The folder has model.h and model.o. Returns the program's path."""
    arguments = "".join(f", a[{n}]" for n in range(inputs + outputs))
    call = f"model_step(state{arguments})"
    if "model_step_block" in (folder / "model.h").read_text():
        call = f"steps == ONE_STEP ? {call} : model_step_block(state, steps{arguments})"
    macros = [f"-DINPUTS={inputs}", f"-DARGUMENTS={inputs + outputs}", f"-DCALL={call}"]
    sources = [f"-I{folder}", HERE / "driver.c", folder / "model.o"]  # zig caches by these paths
    run(*compiler(target), "-O1", *macros, *sources, "-lm", "-o", "driver.exe", cwd=folder)
    return folder / "driver.exe"


def called(folder, target, feeds, like, steps=None, in_place=False):
    """Returns each call's outputs. `feeds` has each call's inputs, and `like` has arrays shaped as its outputs.

    `steps` has each call's length, or None where it is no block.
    """
    program = linked(folder, target, len(feeds[0]), len(like[0]))
    with (folder / "calls").open("wb") as file:
        for inputs, outputs, length in zip(feeds, like, steps or [None] * len(feeds), strict=True):
            words = [ONE_STEP if length is None else length, in_place, *(a.nbytes for a in (*inputs, *outputs))]
            file.writelines(array.tobytes() for array in (np.array(words, "u4"), *inputs))
    if run(*runner(target), program, "calls", "results", cwd=folder, allowed=(0, UNSUPPORTED)).returncode:
        assert target != HOST
        assert EXPORT_TARGETS[target].architecture == "x86_64"
        pytest.skip(f"this CPU cannot run {target}")
    with (folder / "results").open("rb") as file:
        return [[np.frombuffer(file.read(y.nbytes), y.dtype).reshape(y.shape) for y in outputs] for outputs in like]
