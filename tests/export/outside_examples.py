"""Runs examples/c under Valgrind, and examples/web in Chromium. The tests fail if either program is missing.

pytest collects this file only when it is named: `pytest tests/export/outside_examples.py`.
"""

import functools
import http.server
import itertools
import json
import re
import shutil
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
from test_export_examples import (
    GTCRN,
    LAYOUTS,
    MISTAKES,
    MODELS,
    RATE,
    data,
    fmt,
    make,
    needs_models,
    python_example,
    riff,
    samples_of,
    speech,
)

pytestmark = needs_models
SILERO, PATIENCE = MODELS / "silero_vad.onnx", 60  # seconds


def installed(program):
    return shutil.which(program) or pytest.fail(f"{program} is not installed")


def test_the_c_example_is_clean_under_valgrind(tmp_path):
    valgrind, noisy, build = installed("valgrind"), tmp_path / "noisy.wav", tmp_path / "memcheck"
    noisy.write_bytes(riff(fmt(), data(speech(RATE + 1))))  # long enough for the reader's buffer to grow
    assert "ERROR SUMMARY: 0 errors" in make("c", tmp_path, "memcheck", MODEL=GTCRN, WAV=noisy).stderr
    assert len(samples_of((build / "clean.wav").read_bytes())) == RATE + 1

    command = [valgrind, "--leak-check=full", "--errors-for-leak-kinds=all", "--error-exitcode=99", build / "denoise"]
    for contents, output, status in [
        (LAYOUTS["six channels"], "clean.wav", 0),
        (LAYOUTS["streamed up to half a sample"], "clean.wav", 0),
        (LAYOUTS["tags"], "absent/clean.wav", 1),
        (MISTAKES["cut in the samples"][0], "clean.wav", 1),
        (MISTAKES["empty"][0], "clean.wav", 1),
    ]:
        noisy.write_bytes(contents)
        result = subprocess.run([*command, noisy, tmp_path / output], capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr


class Browser:
    """One tab of headless Chromium, driven by the DevTools protocol: JSON messages that each end in a zero byte."""

    def __init__(self, profile):
        command = [installed("chromium"), "--headless", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        command += ["--no-sandbox"]  # it refuses to start as root otherwise
        command += ["--disable-background-networking", "--no-proxy-server"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "about:blank"]
        self.connection, theirs = socket.socketpair()
        self.connection.settimeout(PATIENCE)
        with theirs:  # Chromium reads from descriptor 3 and writes to 4
            self.process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", *command], stdin=theirs
            )
        self.ids, self.received, self.session = itertools.count(), b"", {}

    def call(self, method, **params):
        request = {"id": next(self.ids), "method": method, "params": params, **self.session}
        self.connection.sendall(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self.received:
                self.received += self.connection.recv(1 << 16) or pytest.fail("Chromium has quit")
            message, self.received = self.received.split(b"\0", 1)
            if (reply := json.loads(message)).get("id") == request["id"]:
                assert "error" not in reply, reply
                return reply["result"]

    def evaluate(self, expression, by_value=True):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=by_value)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value" if by_value else "objectId")

    def status(self, pattern):
        """Waits until the page's status matches, and returns it."""
        deadline = time.monotonic() + PATIENCE
        while not re.search(pattern, text := self.evaluate("document.getElementById('status')?.textContent ?? ''")):
            assert time.monotonic() < deadline, text
            time.sleep(0.05)
        return text

    def open(self, url):
        """Returns the status of a new tab, once it has tried to load the model."""
        self.session = {}
        tab = self.call("Target.createTarget", url=url)
        self.session = self.call("Target.attachToTarget", **tab, flatten=True)
        return self.status("^(Choose|Cannot)")

    def choose(self, path):
        """Picks a file as a user does. Returns the status, and the start and end of each segment on view."""
        picker = self.evaluate("document.getElementById('file')", by_value=False)
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=picker)
        status = self.status(f"^(Cannot read )?{re.escape(path.name)}")
        cells = "[...document.querySelectorAll('td')].filter(td => td.checkVisibility()).map(td => td.textContent)"
        return status, self.evaluate(cells)

    def close(self):
        self.connection.close()  # this asks Chromium to quit
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The address of the built page. The folder `incomplete` under it lacks the model."""
    build = tmp_path_factory.mktemp("web")
    make("web", build, MODEL=SILERO)
    shutil.copytree(build, build / "incomplete", ignore=shutil.ignore_patterns("*.wasm"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=build)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page(browser, site):
    assert browser.open(site) == "Choose an audio file."
    return browser


def segments_in_python(path):
    python = python_example("silero_vad.py")
    audio = python["read_wav"](path)
    segments = python["segments_of"](python["speech_probabilities"](SILERO, audio, "float32"), len(audio) / RATE)
    return [f"{seconds:.2f}" for segment in segments for seconds in segment]


def test_the_page_finds_the_segments_that_python_does(page, tmp_path):
    # The second file shows that the state is reset. It has speech on one side, and ends within a frame.
    samples = speech(10 * RATE + 77)
    (stereo := tmp_path / "stereo.wav").write_bytes(riff(fmt(2), data(samples[:, None] * [0, 1])))
    for path in (MODELS / "speech.wav", stereo):
        status, segments = page.choose(path)
        assert segments == segments_in_python(path) != []
        assert re.search(rf"has {len(segments) // 2} segments of speech .* took \d+ ms", status)
    assert page.evaluate("plot.getContext('2d').getImageData(0, 0, plot.width, plot.height).data.some(Boolean)")


def test_the_page_resamples(page, tmp_path):
    samples = speech(10 * RATE)
    (original := tmp_path / "16.wav").write_bytes(riff(fmt(), data(samples)))
    tripled = 3 * np.fft.irfft(np.fft.rfft(samples), 3 * len(samples))
    (faster := tmp_path / "48.wav").write_bytes(riff(fmt(rate=3 * RATE), data(tripled.clip(-(2**15), 2**15 - 1))))
    expected, found = (np.array(page.choose(path)[1], float) for path in (original, faster))
    assert len(found) == len(expected) > 0
    assert np.abs(found - expected).max() < 0.07  # two frames


@pytest.mark.parametrize("contents", [b"This is not audio.", b"", riff(fmt(), data([]))], ids=["text", "empty", "bare"])
def test_the_page_explains_a_file_that_it_cannot_decode(page, contents, tmp_path):
    (good := tmp_path / "<i>good.wav").write_bytes(riff(fmt(), data(speech(3 * RATE))))
    (bad := tmp_path / "<b>bad.wav").write_bytes(contents)
    before = page.choose(good)[1]
    status, segments = page.choose(bad)
    assert status.startswith("Cannot read <b>bad.wav: this browser finds no audio in it")
    assert segments == []
    assert page.evaluate("document.querySelector('b, i') === null")
    assert page.choose(good)[1] == before != []


def test_the_page_takes_one_sample_of_silence(page, tmp_path):
    (path := tmp_path / "short.wav").write_bytes(riff(fmt(), data([0])))
    status, segments = page.choose(path)
    assert status.startswith("short.wav has 0 segments")
    assert segments == []


def test_the_page_explains_a_missing_model(browser, site):
    assert browser.open(f"{site}incomplete/") == "Cannot load the model: the server answered 404 for vad.wasm"
