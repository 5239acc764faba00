"""The example in examples/c, built by its Makefile. outside_examples.py has the checks that need other programs."""

import io
import os
import runpy
import shlex
import shutil
import struct
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

EXAMPLES, MODELS = ROOT / "examples", ROOT.parent / "shared" / "data" / "models"
GTCRN, RATE = MODELS / "gtcrn_simple.onnx", 16000
PYTHON = shlex.quote(sys.executable)
STRICT = "-O2 -g -Wall -Wextra -pedantic -Werror"

needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="the models are not beside this checkout")
pytestmark = [
    needs_models,
    pytest.mark.skipif(not (shutil.which("make") and shutil.which("cc")), reason="needs make and a C compiler"),
]


def make(example, build, *goals, check=True, **variables):
    variables = {"FUSEDRNN": f"{PYTHON} -m fusedrnn", "PYTHON": PYTHON, "BUILD": build, "CFLAGS": STRICT} | variables
    command = ["make", "-C", EXAMPLES / example, *goals, *(f"{name}={value}" for name, value in variables.items())]
    environment = os.environ | {"MAKEFLAGS": ""}  # the tests may themselves run under make
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python_example(name):
    """Returns the functions and constants of a Python example."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return runpy.run_path(str(EXAMPLES / name))


def samples_of(contents):
    with wave.open(io.BytesIO(contents)) as file:
        assert file.getparams()[:3] == (1, 2, RATE)
        samples = np.frombuffer(file.readframes(-1), "<i2")
        assert len(samples) == file.getnframes()
    return samples


def speech(length=None):
    return samples_of((MODELS / "speech.wav").read_bytes())[:length]


def chunk(name, contents, size=None):
    padding = b"\0" * (len(contents) % 2)
    return name + struct.pack("<I", len(contents) if size is None else size) + contents + padding


def fmt(channels=1, rate=RATE, bits=16, format=1, extensible=False, extra=b""):
    block = channels * bits // 8
    if extensible:
        guid = struct.pack("<H", format) + bytes.fromhex("000000001000800000aa00389b71")
        format, extra = 0xFFFE, struct.pack("<HHI", 22, bits, 0) + guid
    return chunk(b"fmt ", struct.pack("<HHIIHH", format, channels, rate, rate * block, block, bits) + extra)


def data(samples, size=None):
    return chunk(b"data", np.asarray(samples, "<i2").tobytes(), size)


def riff(*chunks, size=None):
    return chunk(b"RIFF", b"WAVE" + b"".join(chunks), size)


SAMPLES = np.rint(8000 * np.sin(np.arange(1001) ** 1.3 / 20))
PLAIN, TAGS = riff(fmt(), data(SAMPLES)), chunk(b"LIST", b"INFO" + chunk(b"ISFT", b"an editor\0"))
# Each of these files holds the same audio as PLAIN.
LAYOUTS = {
    "tags": riff(fmt(), TAGS, data(SAMPLES), TAGS),
    "odd sizes": riff(chunk(b"JUNK", b"odd"), fmt(extra=b"\1\0\0"), chunk(b"note", b"x"), data(SAMPLES)),
    "long format": riff(fmt(extra=b"\0\0"), data(SAMPLES)),
    "extensible": riff(fmt(extensible=True), chunk(b"fact", b"\0" * 4), data(SAMPLES)),
    "stereo": riff(fmt(2), data(SAMPLES[:, None] + [-300, 300])),
    "six channels": riff(fmt(6, extensible=True), data(SAMPLES.repeat(6))),
    "streamed": riff(fmt(), TAGS, data(SAMPLES, 0xFFFFFFFF), size=0xFFFFFFFF),
    "streamed with a large size": riff(fmt(), data(SAMPLES, 0x7FFFF000), size=0x7FFFF024),
    "streamed with sizes of 0": riff(fmt(), data(SAMPLES, 0), size=0),
    "streamed after an empty header": riff(fmt(), data(SAMPLES, 0), size=36),
    "streamed up to half a sample": riff(fmt(), data(SAMPLES, 0xFFFFFFFF), size=0xFFFFFFFF) + b"\1",
}
MISTAKES = {
    "44.1 kHz": (riff(fmt(rate=44100), data(SAMPLES)), "must have 16 bits at 16000 Hz, and has 16 at 44100"),
    "24 bits": (riff(fmt(bits=24, extensible=True), data(SAMPLES)), "and has 24 at 16000"),
    "floats": (riff(fmt(bits=32, format=3), data(SAMPLES)), "must be integer PCM"),
    "extensible floats": (riff(fmt(bits=32, format=3, extensible=True), data(SAMPLES)), "must be integer PCM"),
    "no channels": (riff(fmt(0), data(SAMPLES)), "has a damaged format chunk"),
    "short format": (riff(chunk(b"fmt ", b"\1\0"), data(SAMPLES)), "has a damaged format chunk"),
    "no format": (riff(data(SAMPLES)), "has no format chunk"),
    "endless chunk": (riff(fmt(), chunk(b"JUNK", b"", 0xFFFFFFFF), data(SAMPLES)), "is cut off"),
    "cut in the samples": (PLAIN[:-1], "is cut off"),
    "text": (b"This is not audio at all.", "is not a WAV file"),
    "empty": (b"", "is not a WAV file"),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    build = tmp_path_factory.mktemp("c")
    make("c", build, MODEL=GTCRN)
    return build / "denoise"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def denoised(program, contents):
    Path("noisy.wav").write_bytes(contents)
    result = subprocess.run([program, "noisy.wav", "clean.wav"], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
    assert sorted(os.listdir()) == ["clean.wav", "noisy.wav"]
    return samples_of(Path("clean.wav").read_bytes())


def assert_refused(command, message):
    """The command fails with one line, and no file in the current folder appears or changes."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}

    before, result = files(), subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    assert message in result.stderr
    assert files() == before


@pytest.mark.parametrize(("length", "gain"), [(2 * RATE + 1, 1), (RATE, 50), (512, 1), (255, 1), (1, 1)])
def test_c_computes_what_python_does(program, length, gain):
    """Python's transforms run around ONNX Runtime here. The large gain makes the output clip."""
    noise = np.random.default_rng(0).normal(0, 500, length)
    noisy = np.rint(gain * (speech(length) + noise)).clip(-(2**15), 2**15 - 1)
    python = python_example("denoise.py")
    session = python["onnxruntime_session"](GTCRN)
    start = {value.name: np.zeros(value.shape, np.float32) for value in session.get_inputs()}
    step = python["onnxruntime_step"](session, python["STATE"], start)
    expected = python["inverse_stft"](np.array([step(frame) for frame in python["stft"](noisy / 2**15)]))[:length]

    found = denoised(program, riff(fmt(), data(noisy)))
    assert len(found) == length
    assert np.abs(found - (expected * 2**15).clip(-(2**15), 2**15 - 1)).max() < 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_audio(program, layout):
    expected = denoised(program, PLAIN)
    assert expected.any()
    assert np.array_equal(denoised(program, LAYOUTS[layout]), expected)


@pytest.mark.parametrize("after", [b"", TAGS], ids=["alone", "with tags"])
def test_no_samples_give_no_samples(program, after):
    assert len(denoised(program, riff(fmt(), data([]), after))) == 0


def test_the_input_may_be_a_pipe(program):
    expected = denoised(program, PLAIN)
    subprocess.run([program, "/dev/stdin", "piped.wav"], input=LAYOUTS["streamed"], check=True, timeout=60)
    assert np.array_equal(samples_of(Path("piped.wav").read_bytes()), expected)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_file_gets_a_message(program, mistake):
    contents, message = MISTAKES[mistake]
    Path("noisy.wav").write_bytes(contents)
    assert_refused([program, "noisy.wav", "clean.wav"], message)


def test_a_header_may_be_cut_off_anywhere(program):
    whole = riff(fmt(extensible=True), TAGS, data([1, 2]))
    Path("clean.wav").write_text("an earlier result")
    for length in range(len(whole)):
        Path("noisy.wav").write_bytes(whole[:length])
        assert_refused([program, "noisy.wav", "clean.wav"], "is not a WAV file" if length < 12 else "is cut off")


@pytest.mark.parametrize(
    ("noisy", "clean", "message"),
    [
        ("absent.wav", "clean.wav", "cannot read absent.wav: No such file"),
        (".", "clean.wav", "cannot read .: Is a directory"),
        ("noisy.wav", "absent/clean.wav", "cannot write absent/clean.wav: No such file"),
        ("noisy.wav", ".", "must be a regular file"),
        ("noisy.wav", "pipe", "must be a regular file"),
        ("noisy.wav", "./noisy.wav", "is the input"),
        ("noisy.wav", "link.wav", "is the input"),
        ("link.wav", "noisy.wav", "is the input"),
    ],
)
def test_a_wrong_path_gets_a_message(program, noisy, clean, message):
    Path("noisy.wav").write_bytes(PLAIN)
    os.symlink("noisy.wav", "link.wav")
    os.mkfifo("pipe")
    assert_refused([program, noisy, clean], message)


def test_a_failed_write_keeps_the_earlier_output(program):
    Path("noisy.wav").write_bytes(PLAIN)
    Path("clean.wav").write_text("an earlier result")
    small_disk = 'trap "" XFSZ; ulimit -f 1; exec "$@"'
    assert_refused(["sh", "-c", small_disk, "sh", program, "noisy.wav", "clean.wav"], "cannot write clean.wav")


def test_an_output_that_is_a_link_stays_one(program):
    expected = denoised(program, PLAIN)
    Path("clean.wav").write_text("an earlier result")
    os.symlink("clean.wav", "link.wav")
    subprocess.run([program, "noisy.wav", "link.wav"], check=True, timeout=60)
    assert Path("link.wav").is_symlink()
    assert np.array_equal(samples_of(Path("clean.wav").read_bytes()), expected)


def test_a_cpu_that_cannot_run_the_model_gets_a_message(program, tmp_path):
    build = shutil.copytree(program.parent, tmp_path / "build", ignore=shutil.ignore_patterns("denoise"))
    (never := tmp_path / "never.c").write_text("int never(void) { return 0; }\n")
    make("c", build, MODEL=GTCRN, CFLAGS=f"-Dgtcrn_supported=never {never}")
    assert_refused([build / "denoise", "noisy.wav", "clean.wav"], "this CPU lacks instructions")


def test_another_model_or_target_is_exported_again(program, tmp_path):
    build = shutil.copytree(program.parent, tmp_path / "build")
    (other := tmp_path / "an older model.onnx").write_text("other weights")
    os.utime(other, (0, 0))

    def exports(**variables):
        """The command only changes the date of the object, which keeps the test short."""
        result = make("c", build, build / "gtcrn.o", FUSEDRNN=f"touch {build}/gtcrn.o; : stand-in", **variables)
        for name, seconds in [("settings", 1), ("gtcrn.o", 2)]:  # so that the clock's resolution does not matter
            os.utime(build / name, (seconds, seconds))
        return "stand-in export" in result.stdout

    assert not exports(MODEL=GTCRN)
    assert exports(MODEL=GTCRN, TARGET="x86_64-linux")
    assert not exports(MODEL=GTCRN, TARGET="x86_64-linux")
    assert exports(MODEL=GTCRN)
    assert exports(MODEL=other)


@pytest.mark.parametrize("example", ["c", "web"])
def test_make_asks_for_the_model(example, tmp_path):
    result = make(example, tmp_path / "build", check=False, MODEL="")
    assert result.returncode != 0
    assert "MODEL must be the path of" in result.stderr
