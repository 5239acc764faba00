"""The programs in examples/, run as a user runs them."""

import re
import runpy
import sys
import wave

import numpy as np
import pytest
from support import ROOT

from fusedrnn.onnx import ModelStream

MODELS = ROOT.parent / "shared" / "data" / "models"
SILERO, GTCRN, RATE = MODELS / "silero_vad.onnx", MODELS / "gtcrn_simple.onnx", 16000
needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="the models are not beside this checkout")


@pytest.fixture
def example(monkeypatch, capsys):
    """Returns what the program prints on stdout, once it has reported its check and both speeds."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        out, err = capsys.readouterr()
        assert re.search(r"Difference from (.+): at most .*\n.* fusedrnn [\d.]+ µs, \1 [\d.]+ µs", err)
        return out

    return run


def read_wav(path, frames=-1):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(frames), "i2")


def write_wav(path, samples, channels=1, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.asarray(samples, "i2").repeat(channels))
    return path


@needs_models
def test_silero_finds_the_speech(example, tmp_path):
    speech, silence = read_wav(MODELS / "speech.wav", 16 * RATE), np.zeros(3 * RATE)
    path = write_wav(tmp_path / "stereo.wav", np.concatenate([silence, speech, silence]), channels=2)
    printed = example("silero_vad.py", SILERO, path)
    assert printed == example("silero_vad.py", MODELS / "silero_vad_16k_sequence.onnx", path)
    starts, ends = np.array(printed.split(), float).reshape(-1, 2).T
    assert 3 <= starts[0] < ends[-1] < 19.3
    assert sum(ends - starts) > 8
    assert example("silero_vad.py", SILERO, write_wav(path, [])) == ""


@needs_models
def test_denoising_brings_a_recording_nearer_to_its_speech(example, tmp_path, monkeypatch):
    speech = read_wav(MODELS / "speech.wav", 2 * RATE + 1).astype(float)
    noise = np.random.default_rng(0).normal(0, speech.std(), len(speech))
    noisy, clean = write_wav(tmp_path / "noisy.wav", speech + noise), tmp_path / "clean.wav"
    example("denoise.py", GTCRN, noisy, clean)
    assert np.std(read_wav(clean) - speech) < noise.std() / 2

    before, step = clean.read_bytes(), ModelStream.step
    monkeypatch.setattr(ModelStream, "step", lambda self, x: (self.reset(), step(self, x))[1])
    with pytest.raises(SystemExit, match="the outputs differ from ONNX Runtime's"):
        example("denoise.py", GTCRN, write_wav(noisy, speech[:4000]), clean)
    assert (clean.read_bytes(), sorted(tmp_path.iterdir())) == (before, [clean, noisy])


@pytest.mark.parametrize("name", ["silero_vad.py", "denoise.py"])
@pytest.mark.parametrize(
    ("model", "wav", "message"),
    [
        ("absent.onnx", "absent.wav", "No such file or directory: 'absent.wav'"),
        ("absent.onnx", "cd.wav", "must have 16 bits at 16000 Hz, and has 16 at 44100"),
        ("absent.onnx", "text", "text is not a plain PCM WAV file"),
        ("absent.onnx", "right.wav", "there is no file absent.onnx"),
        ("text", "right.wav", "text is not a model"),
        pytest.param(MODELS / "amplifier.onnx", "right.wav", "its inputs are", marks=needs_models),
    ],
)
def test_a_mistake_gets_a_message(example, name, model, wav, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav("cd.wav", [0], rate=44100), write_wav("right.wav", [0]), (tmp_path / "text").write_text("not a model")
    with pytest.raises(SystemExit, match=message):
        example(name, model, wav, *["clean.wav"] * (name == "denoise.py"))


@pytest.mark.parametrize("output", [".", "absent/clean.wav"])
def test_denoising_checks_its_output_first(example, output, tmp_path):
    with pytest.raises(SystemExit, match="the output must be a regular file in a folder that exists"):
        example("denoise.py", "absent.onnx", "absent.wav", tmp_path / output)


def test_a_pytorch_module_becomes_a_stream(example):
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    try:
        example("pytorch_to_stream.py")
    finally:
        torch.set_num_threads(threads)
