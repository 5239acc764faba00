"""What the examples share: WAV files, and running a compiled stream beside another implementation."""

import sys
import tempfile
import time
import wave
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Step = Callable[[Floats], Floats]  # from one frame to its output, keeping the state

RATE = 16_000
TOLERANCE = 1e-3  # as a share of the largest output
FRAMES_PER_TURN = 50  # the two sides take turns, since a machine's speed drifts


def read_wav(path: Path) -> Floats:
    """Returns the mean of the file's channels, from -1 to 1."""
    advice = f"convert it with `ffmpeg -i {path} -ar {RATE} -ac 1 out.wav`"
    try:
        with wave.open(str(path)) as file:
            channels, width, rate = file.getparams()[:3]
            data = file.readframes(file.getnframes())
    except (wave.Error, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is not a plain PCM WAV file ({str(error) or 'it is cut off'}): {advice}") from None
    if (width, rate) != (2, RATE):
        raise ValueError(f"{path} must have 16 bits at {RATE} Hz, and has {8 * width} at {rate}: {advice}")
    samples = np.frombuffer(data, np.int16, len(data) // (width * channels) * channels)
    return np.asarray(samples.reshape(-1, channels).mean(axis=1) / 2**15, np.float32)


def write_wav(path: Path, audio: Floats) -> None:
    """Writes one channel of 16 bits. The file gets its name only once it is whole."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "partial.wav")
        with wave.open(str(partial), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(np.rint(audio * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16).tobytes())
        partial.replace(path)


def onnxruntime_session(path: Path) -> Any:
    """Opens a model in ONNX Runtime, on one thread like a compiled stream."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no base of their own
        raise ValueError(f"{path} is not a model that ONNX Runtime can open: {error}") from None


def onnxruntime_step(session: Any, state: Mapping[str, str], start: Mapping[str, Any]) -> Step:
    """Does by hand what a stream does. The frame and its output come first, and `start` has the other inputs."""
    feed, frame_name = dict(start), session.get_inputs()[0].name
    names = [session.get_outputs()[0].name, *state.values()]

    def step(frame: Floats) -> Any:
        feed[frame_name] = frame
        output, *new_state = session.run(names, feed)
        feed.update(zip(state, new_state, strict=True))
        return output

    return step


def run_beside(ours: Step, theirs: Step, their_name: str, frames: Floats, exact: bool = True) -> Floats:
    """Returns our outputs, and prints both speeds to stderr. If `exact`, the outputs must agree with theirs."""
    outputs: list[list[Floats]] = [[], []]
    seconds: list[list[float]] = [[], []]
    for first in range(0, len(frames), FRAMES_PER_TURN):
        for side, step in enumerate((ours, theirs)):
            for frame in frames[first : first + FRAMES_PER_TURN]:
                start = time.perf_counter()
                output = step(frame)
                seconds[side].append(time.perf_counter() - start)
                outputs[side].append(output)

    found, expected = np.array(outputs)
    error = np.abs(found - expected).max() / (np.abs(expected).max() or 1)
    if exact and not error <= TOLERANCE:
        raise ValueError(f"the outputs differ from {their_name}'s by {error:.0e} of the largest, which is too much")
    our_time, their_time = 1e6 * np.median(seconds, axis=1)
    times = f"fusedrnn {our_time:.1f} µs, {their_name} {their_time:.1f} µs, a speed-up of {their_time / our_time:.1f}x"
    print(f"Difference from {their_name}: at most {error:.0e} of the largest output", file=sys.stderr)
    print(f"Median time of a frame: {times}", file=sys.stderr)
    return np.asarray(found)
