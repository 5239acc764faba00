"""Prints where there is speech in a WAV file, by Silero VAD (https://github.com/snakers4/silero-vad).

    python examples/silero_vad.py silero_vad_16k_sequence.onnx speech.wav

That model takes many frames in a call. Its LSTM runs on fusedrnn's kernels, and its convolutions on ONNX Runtime.
silero_vad.onnx works too, but its LSTMs are in the branches of an If, so they stay on ONNX Runtime.
"""

import argparse
import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import fusedrnn.onnx

Floats = NDArray[np.float32]

RATE, FRAME, CONTEXT, HIDDEN = 16_000, 512, 64, 128  # the model sees each frame after the end of the one before
FRAMES_PER_CALL = 512
STARTS_ABOVE, ENDS_BELOW = 0.5, 0.35  # probabilities
SHORTEST_PAUSE, SHORTEST_SPEECH = 0.1, 0.25  # seconds


def read_wav(path: Path) -> Floats:
    """Its channels' mean, from -1 to 1."""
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


def frames_of(audio: Floats) -> Floats:
    padded = np.pad(audio, (CONTEXT, -len(audio) % FRAME if len(audio) else FRAME))
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + FRAME)[::FRAME]


def speech_probabilities(session: fusedrnn.onnx.InferenceSession, frames: Floats) -> Iterator[float]:
    names = sorted(value.name for value in session.get_inputs())
    if names == ["c", "h", "input"]:
        h = c = np.zeros((1, 1, HIDDEN), np.float32)
        for start in range(0, len(frames), FRAMES_PER_CALL):
            found, h, c = session.run(None, {"input": frames[start : start + FRAMES_PER_CALL], "h": h, "c": c})
            yield from found
    elif names == ["input", "sr", "state"]:
        state = np.zeros((2, 1, HIDDEN), np.float32)
        for frame in frames:
            found, state = session.run(None, {"input": frame[None], "state": state, "sr": np.array(RATE, np.int64)})
            yield found.item()
    else:
        raise ValueError(f"the model is not Silero VAD: its inputs are {names}")


def segments_of(probabilities: Iterator[float], duration: float) -> list[tuple[float, float]]:
    """The start and end of each, in seconds."""
    segments: list[tuple[float, float]] = []
    speaking = False
    for index, probability in enumerate(probabilities):
        if speaking := probability >= (ENDS_BELOW if speaking else STARTS_ABOVE):
            start, end = index * FRAME / RATE, min((index + 1) * FRAME / RATE, duration)
            if segments and start - segments[-1][1] < SHORTEST_PAUSE:
                start = segments.pop()[0]
            segments.append((start, end))
    return [(start, end) for start, end in segments if end - start >= SHORTEST_SPEECH]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the start and end of each stretch of speech, in seconds.")
    parser.add_argument("model", type=Path, help="silero_vad_16k_sequence.onnx or silero_vad.onnx")
    parser.add_argument("wav", type=Path, help="16-bit PCM at 16 kHz")
    parser.add_argument("--precision", choices=["float32", "float16", "int8"], default="float32")
    arguments = parser.parse_args()
    try:
        audio = read_wav(arguments.wav)
        # The LSTM is only a tenth of this model's time, so by default it would stay where it is.
        session = fusedrnn.onnx.InferenceSession(arguments.model, precision=arguments.precision, move="all")
        segments = segments_of(speech_probabilities(session, frames_of(audio)), len(audio) / RATE)
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    for start, end in segments:
        print(f"{start:.2f} {end:.2f}")


if __name__ == "__main__":
    main()
