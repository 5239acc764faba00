"""Removes the noise from speech in a WAV file, by GTCRN (https://github.com/Xiaobin-Rong/gtcrn).

    python examples/denoise.py gtcrn_simple.onnx noisy.wav clean.wav

The model takes the spectrum of one window every 16 ms, and a stream keeps its three caches from step to step.
ONNX Runtime runs beside it, to check the result and to compare the speed.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import Floats, onnxruntime_session, onnxruntime_step, read_wav, run_beside, write_wav

import fusedrnn.onnx

STATE = {"conv_cache": "conv_cache_out", "tra_cache": "tra_cache_out", "inter_cache": "inter_cache_out"}
HOP = 256
WINDOW = np.sqrt(np.hanning(2 * HOP + 1)[:-1])  # applied twice, its overlapping halves add up to 1


def stft(audio: Floats) -> Floats:
    """Returns each window's spectrum in the model's shape: (1, frequencies, 1, real and imaginary)."""
    padded = np.pad(audio, (HOP, HOP + -len(audio) % HOP))
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(padded, 2 * HOP)[::HOP] * WINDOW)
    return np.stack([spectra.real, spectra.imag], axis=-1, dtype=np.float32)[:, None, :, None]


def inverse_stft(frames: Floats) -> Floats:
    windows = np.fft.irfft(frames[:, 0, :, 0, 0] + 1j * frames[:, 0, :, 0, 1]) * WINDOW
    return np.asarray(windows[:-1, HOP:] + windows[1:, :HOP], np.float32).ravel()


def denoise(path: Path, audio: Floats) -> Floats:
    session = onnxruntime_session(path)
    if (names := [value.name for value in session.get_inputs()]) != ["mix", *STATE]:
        raise ValueError(f"{path} is not the streaming GTCRN: its inputs are {names}")

    stream = fusedrnn.onnx.compile(path, state=STATE).stream()  # the model fixes all of its shapes

    theirs = onnxruntime_step(session, STATE, stream.get_state())
    return inverse_stft(run_beside(stream.step, theirs, "ONNX Runtime", stft(audio)))[: len(audio)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Remove the noise from a recording of speech.")
    parser.add_argument("model", type=Path, help="gtcrn_simple.onnx")
    parser.add_argument("noisy", type=Path, help="16-bit PCM at 16 kHz")
    parser.add_argument("clean", type=Path, help="the WAV file to write, which has one channel")
    arguments = parser.parse_args()
    clean: Path = arguments.clean
    try:
        if not clean.parent.is_dir() or (clean.exists() and not clean.is_file()):
            raise ValueError(f"the output must be a regular file in a folder that exists, got {clean}")
        write_wav(clean, denoise(arguments.model, read_wav(arguments.noisy)))
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
