"""Times one step of exported models on one thread, beside the Python stream, emx-onnx-cgen and onnxruntime-web.

python benchmarks/exported.py FOLDER [NAME...] [--peers PEERS]

Linux only; needs gcc and Node 20. The peers go in a folder of their own:

    python -m venv PEERS/venv && PEERS/venv/bin/pip install emx-onnx-cgen onnxruntime onnxscript onnxslim
    npm install --prefix PEERS onnxruntime-web

FOLDER has NAME.onnx for each entry of its calls.json. An entry gives the `shapes`, `constants` and `state` that
`fusedrnn.onnx.compile` takes, and the kind of `signals` in the other inputs. Each contender first makes 100 calls on
its own state, and its outputs are checked against ONNX Runtime's. A peer is timed in two ways, and the faster counts:
emx-onnx-cgen with GCC's choice of vectors and with the widest, and onnxruntime-web with and without folding the
model first. A ratio is a contender's time over that of our export, as the median of interleaved rounds.
"""

import argparse
import itertools
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import fusedrnn.onnx

_HELPERS = Path(__file__).resolve().with_suffix("")
_CALLS, _TOLERANCE = 100, 1e-4  # the tolerance is a fraction of an output's largest value
_ROUNDS, _TURN_SECONDS, _WARM_UP_SECONDS = 49, 0.02, 1.0
_COPIES = 7
_C, _STREAM, _EMX, _WASM, _WEB = "C export", "Python stream", "emx-onnx-cgen", "wasm export", "onnxruntime-web"
_BASELINES = {_STREAM: _C, _EMX: _C, _WEB: _WASM}

Timer = Callable[[int], float]  # runs that many steps, and returns the seconds that they took
Contender = tuple[np.ndarray, Timer]  # the array has a row of outputs for each of the first calls


def signal(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal(shape, dtype="float32")
    return {"abs_normal": abs(noise), "audio": noise / 10}.get(kind, noise)


def row(arrays: Any) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def offsets(shapes: dict[str, Any]) -> dict[str, int]:
    """Where each array starts in a row of them all."""
    return dict(zip(shapes, itertools.accumulate(map(math.prod, shapes.values()), initial=0), strict=False))


def length(shapes: dict[str, Any]) -> int:
    return sum(map(math.prod, shapes.values()))


def taking_turns(copies: list[Contender]) -> Contender:
    """Where its pages fall changes the time of a native model that nearly fills the L2 cache by a tenth or more."""
    timers = itertools.cycle(timer for _, timer in copies)
    return copies[0][0], lambda steps: next(timers)(steps)


class Contenders:
    """Builds the contenders for one model. All but the stream are processes, since -ffast-math affects a whole one."""

    def __init__(self, path: Path, spec: dict[str, Any], peers: Path, stack: ExitStack) -> None:
        self.path, self.spec, self.peers, self.stack, self.state = path, spec, peers, stack, spec["state"]
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.compile = partial(fusedrnn.onnx.compile, path, spec["shapes"], spec.get("constants"), self.state)
        self.model = self.compile()
        self.states = {name: self.model.inputs[name] for name in self.state}
        self.inputs = {name: shape for name, shape in self.model.inputs.items() if name not in self.state}
        self.outputs = {name: shape for name, shape in self.model.outputs.items() if name not in self.state.values()}
        rng = np.random.default_rng(0)
        self.feeds = [
            [signal(spec["signals"][k], shape, rng) for k, shape in self.inputs.items()] for _ in range(_CALLS)
        ]
        np.stack([row(feed) for feed in self.feeds]).tofile(self.folder / "inputs.bin")
        (self.folder / "call.json").write_text(json.dumps(spec | {"inputs": self.inputs, "outputs": self.outputs}))

    def expected(self) -> np.ndarray:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session, rows = onnxruntime.InferenceSession(self.path, options), []
        constants = {name: np.array(value) for name, value in self.spec.get("constants", {}).items()}
        state = {name: np.zeros(shape, "float32") for name, shape in self.states.items()}
        for feed in self.feeds:
            results = session.run(None, dict(zip(self.inputs, feed, strict=True)) | state | constants)
            named = dict(zip(self.model.outputs, results, strict=True))
            state = {name: named[self.state[name]].reshape(shape) for name, shape in self.states.items()}
            rows.append(row(named[name] for name in self.outputs))
        return np.stack(rows)

    def python_stream(self) -> Contender:
        return taking_turns([self._python_loop(self.compile().stream().step) for _ in range(_COPIES)])

    def _python_loop(self, step: Callable[..., object]) -> Contender:
        arrays = tuple(np.empty(shape, "float32") for shape in self.outputs.values())
        out, feeds, rows = arrays if len(arrays) > 1 else arrays[0], itertools.cycle(self.feeds), []

        def timer(steps: int) -> float:
            start = time.perf_counter()
            for feed in itertools.islice(feeds, steps):
                step(*feed, out=out)
            return time.perf_counter() - start

        for _ in range(_CALLS):
            timer(1)
            rows.append(row(arrays))
        return np.stack(rows), timer

    def c_export(self) -> Contender:
        self.model.export_c(self.folder / "model")
        arguments = ", ".join(["state", *self._c_arguments().values()])
        declarations = '#include "model.h"\nstatic char state[MODEL_STATE_BYTES];'
        return self._c_loop("ours", declarations, "model_reset(state)", f"model_step({arguments})", "-O2", "model.o")

    def emx(self, *more_flags: str) -> Contender:
        self._prepare("generate", "emx.c")
        arguments = self._c_arguments()
        for number, (name, source) in enumerate(self.state.items()):
            arguments |= {name: f"state{number}[turn]", source: f"state{number}[!turn]"}
        ordered = [arguments[name] for name in [*self.model.inputs, *self.model.outputs]]
        sizes = [-(-math.prod(shape) // 16) * 16 for shape in self.states.values()]
        lines = [f"static _Alignas(64) float state{number}[2][{size}];" for number, size in enumerate(sizes)]
        lines += ["static int turn;", f"void model({', '.join(['const void *'] * len(ordered))});"]
        step, flags = f"model({', '.join(ordered)}), turn ^= 1", ["-O3", "-march=native", "-ffast-math", *more_flags]
        return self._c_loop(f"emx{len(more_flags)}", "\n".join(lines), "", step, *flags, "emx.c", "-lm")

    def wasm_export(self) -> Contender:
        self.model.export_c(self.folder / "wasm" / "model", "wasm32")
        exports = [f"--export={name}" for name in ("model_state_size", "model_reset", "model_step")]
        self._run(
            sys.executable, "-m", "ziglang", "wasm-ld", "--no-entry", *exports, "wasm/model.o", "-o", "model.wasm"
        )
        return self._node_loop()

    def onnxruntime_web(self, file: str) -> Contender:
        self._prepare("fold", file)
        return self._node_loop(self.peers / "node_modules/onnxruntime-web", self.folder / file)

    def _prepare(self, action: str, result: str) -> None:
        if not (self.folder / result).exists():
            self._run(self.peers / "venv/bin/python", _HELPERS / "prepare.py", action, self.path)

    def _c_arguments(self) -> dict[str, str]:
        sides = {"inputs": self.inputs, "outputs": self.outputs}
        return {name: f"{side} + {at}" for side, shapes in sides.items() for name, at in offsets(shapes).items()}

    def _c_loop(self, program: str, declarations: str, reset: str, step: str, *gcc_arguments: str) -> Contender:
        sizes = {"CALLS": _CALLS, "INPUT_LENGTH": length(self.inputs), "OUTPUT_LENGTH": length(self.outputs)}
        macros = [f"#define {name} {text}\n" for name, text in (sizes | {"RESET": reset, "STEP": step}).items()]
        (self.folder / "step.h").write_text("".join([declarations, "\n", *macros]))
        self._run("gcc", "-I.", _HELPERS / "loop.c", *gcc_arguments, "-o", program)
        copies = (shutil.copy(self.folder / program, self.folder / f"{program}_{n}") for n in range(_COPIES))
        return taking_turns([self._start(copy) for copy in copies])

    def _node_loop(self, *arguments: Path) -> Contender:
        """V8 skips its baseline compiler, so that the warm-up cannot leave any function in slow code."""
        return self._start("node", "--no-liftoff", _HELPERS / "loop.cjs", *arguments)

    def _run(self, *command: str | Path) -> None:
        done = subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            lines = done.stdout.strip().splitlines() or [f"{command[0]} exited with status {done.returncode}"]
            raise RuntimeError(f"{lines[-1]:.300}")

    def _start(self, *command: str | Path) -> Contender:
        """The program writes outputs.bin and prints "ready". Then it answers each number of steps with seconds."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=self.folder, bufsize=0, **pipes)
        self.stack.enter_context(process)

        def timer(steps: int) -> float:
            process.stdin.write(b"%d\n" % steps)
            return float(process.stdout.readline())

        said = b""
        while (line := process.stdout.readline()) != b"ready\n":
            if not line:
                raise RuntimeError(f"it exited with status {process.wait()}. {said.decode():.300}")
            said = line.strip() or said
        return np.fromfile(self.folder / "outputs.bin", "float32").reshape(_CALLS, -1), timer


def check(got: np.ndarray, expected: np.ndarray, outputs: dict[str, Any]) -> None:
    for name, start in offsets(outputs).items():
        columns = np.s_[:, start : start + math.prod(outputs[name])]
        if not (error := abs(got - expected)[columns].max() / abs(expected[columns]).max()) < _TOLERANCE:
            raise RuntimeError(f"its {name!r} differs from ONNX Runtime's by {error:.1e} of the largest value")


def steps_per_turn(timer: Timer) -> int:
    """Also warms the contender up."""
    steps, end = 1, time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < end:
        steps = math.ceil(steps * _TURN_SECONDS / timer(steps))
    return steps


def measure(contenders: Contenders, missing: set[str]) -> None:
    builders = {
        (_C, ""): contenders.c_export,
        (_STREAM, ""): contenders.python_stream,
        (_EMX, "GCC's vectors"): contenders.emx,
        (_WASM, ""): contenders.wasm_export,
        (_WEB, "folded"): partial(contenders.onnxruntime_web, "folded.onnx"),
        (_WEB, "not folded"): partial(contenders.onnxruntime_web, "pinned.onnx"),
    }
    if platform.machine() == "x86_64":
        builders[_EMX, "widest vectors"] = partial(contenders.emx, "-mprefer-vector-width=512")
    expected, turns = contenders.expected(), dict[tuple[str, str], tuple[Timer, int]]()
    for name, way in (key for key in builders if key[0] not in missing):
        try:
            outputs, timer = builders[name, way]()
            check(outputs, expected, contenders.outputs)
            turns[name, way] = timer, steps_per_turn(timer)
        except RuntimeError as error:
            if not way:
                raise SystemExit(f"the {name} failed: {error}") from None
            print(f"    {name} ({way}) cannot take it: {error}")
    rounds = np.array([[timer(steps) / steps for timer, steps in turns.values()] for _ in range(_ROUNDS)])
    report(dict(zip(turns, rounds.T, strict=True)))


def report(seconds: dict[tuple[str, str], np.ndarray]) -> None:
    for name in (name for name in (_C, _STREAM, _EMX, _WASM, _WEB) if name in dict(seconds.keys())):
        ours = seconds[_BASELINES.get(name, name), ""]
        ratios = {way: times / ours for (own, way), times in seconds.items() if own == name}
        way = min(ratios, key=lambda way: np.median(ratios[way]))
        line = f"    {name:17}{way:15}{np.median(seconds[name, way]) * 1e6:9.2f} us"
        if name in _BASELINES:
            low, median, high = np.percentile(ratios[way], [25, 50, 75])
            line += f"{median:8.2f}x the {_BASELINES[name]} (quartiles {low:.2f}, {high:.2f})"
        print(line)


def missing_contenders(peers: Path) -> set[str]:
    emx, web = peers / "venv/bin/emx-onnx-cgen", peers / "node_modules/onnxruntime-web"
    needs = {_EMX: [emx], _WASM: ["node"], _WEB: ["node", web, peers / "venv/bin/onnxslim"]}
    missing = set()
    for name, paths in needs.items():
        if absent := [path for path in paths if not (path.exists() if isinstance(path, Path) else shutil.which(path))]:
            print(f"{name} is left out, since {absent[0]} is missing")
            missing.add(name)
    return missing


def main(folder: Path, names: list[str], peers: Path) -> None:
    specs = json.loads((folder / "calls.json").read_text())
    if unknown := [name for name in names if name not in specs]:
        raise SystemExit(f"names must be among {', '.join(specs)}; got {', '.join(unknown)}")
    missing = missing_contenders(peers)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # every contender inherits this core
    for name in names or specs:
        print(name, flush=True)
        with ExitStack() as stack:
            measure(Contenders(folder.resolve() / f"{name}.onnx", specs[name], peers.resolve(), stack), missing)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--peers", type=Path, default=Path("peers"))
    main(**vars(parser.parse_args()))
