import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from fusedrnn.bench import sensors
from fusedrnn.cli import top

HWMON, CPUS, DRM = "sys/class/hwmon", "sys/devices/system/cpu", "sys/class/drm"
CPUINFO = {"proc/cpuinfo": "processor\t: 0\ncpu MHz\t\t: 1500.000\n\nprocessor\t: 1\ncpu MHz\t\t: 2445.414"}
NVIDIA_DRIVER = {"proc/driver/nvidia/version": "NVRM version: 580"}
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals, pipes and terminals")


@pytest.fixture(autouse=True)
def _find_sensors_afresh():
    for finder in (finders := (sensors._sysfs_devices, sensors._nvidia)):
        finder.cache_clear()
    yield
    for finder in finders:
        finder.cache_clear()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has only the files that it is given, and no NVML."""
    monkeypatch.setattr(sensors, "_ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pynvml", None)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def folder(path, **files):
    return {f"{path}/{name}": text for name, text in files.items()}


def unsupported(*_):
    raise RuntimeError("Not Supported")


def fake_nvml(monkeypatch, **changes):
    names = {
        "NVML_TEMPERATURE_GPU": 0,
        "NVML_CLOCK_SM": 1,
        "NVML_CLOCK_MEM": 2,
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: "ab"[index],
        "nvmlDeviceGetName": {"a": "NVIDIA H100", "b": "NVIDIA RTX"}.get,
        "nvmlDeviceGetTemperature": lambda gpu, sensor: 41 if (gpu, sensor) == ("a", 0) else unsupported(),
        "nvmlDeviceGetTemperatureV": lambda gpu, sensor: 70 if (gpu, sensor) == ("b", 0) else unsupported(),
        "nvmlDeviceGetFanSpeed": lambda gpu: 55 if gpu == "b" else unsupported(),
        "nvmlDeviceGetClockInfo": lambda gpu, clock: {1: 1980, 2: 2619}[clock],
        "nvmlDeviceGetPowerUsage": lambda gpu: 71_500,
    }
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**names | changes))


def run_top(*arguments):
    app = typer.Typer()
    app.command()(top.top)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_an_intel_cpu(machine):
    machine(
        CPUINFO
        | folder(f"{HWMON}/hwmon0", name="nvme", temp1_input=90_000)
        | folder(f"{HWMON}/hwmon1", name="coretemp", temp1_input=50_000, temp1_label="Package id 0")
        | folder(f"{HWMON}/hwmon2", name="coretemp", temp1_input=61_500, temp1_label="Package id 1")
        | folder(f"{HWMON}/hwmon3", name="nct6775", fan1_input=0, fan2_input=1200)
        | folder(f"{HWMON}/hwmon4", name="amdgpu", fan1_input=3000)
        | {f"{CPUS}/cpu{i}/cpufreq/scaling_cur_freq": khz for i, khz in enumerate([800_000, 4_200_000, "<unknown>"])}
    )
    assert sensors.read() == {"cpu": {"temperature_c": 61.5, "fan_rpm": 1200, "clock_mhz": 4200}}


@pytest.mark.parametrize("chip", ["k10temp", "zenpower"])
def test_an_amd_cpu(machine, chip):
    machine(
        CPUINFO
        | folder(f"{HWMON}/hwmon0", name=chip, temp1_input=77_000, temp1_label="Tctl")
        | folder(f"{HWMON}/hwmon0", temp2_input=50_000, temp2_label="Tdie")
        | folder(f"{HWMON}/hwmon1", name="asus", fan1_input=900, fan1_label="cpu_fan", fan2_input=2000)
    )
    assert sensors.read() == {"cpu": {"temperature_c": 50, "fan_rpm": 900, "clock_mhz": 2445.4}}


def test_amd_gpus(machine):
    machine(
        folder(f"{DRM}/card0/device", vendor="0x8086", pp_dpm_sclk="0: 1Mhz *")
        | folder(f"{DRM}/card1/device", vendor="0x1002", product_name="Radeon VII", pp_dpm_mclk="0: 350Mhz *")
        | folder(f"{DRM}/card1/device", pp_dpm_sclk="0: 852Mhz\n1: 1269Mhz *\n2: 1500Mhz")
        | folder(f"{DRM}/card1/device/hwmon/hwmon4", temp1_input=45_000, pwm1=51, fan1_input=800)
        | folder(f"{DRM}/card1/device/hwmon/hwmon4", temp2_input=60_000, power1_average=35_000_000)
        | folder(f"{DRM}/card1-DP-1/device", vendor="0x1002", pp_dpm_sclk="0: 1Mhz *")
        | folder(f"{DRM}/card2/device", vendor="0x1002", device="0x74a1", pp_dpm_sclk="0: 500Mhz\n1: 2100Mhz")
        | folder(f"{DRM}/card2/device/hwmon/hwmon5", temp2_input=38_000, power1_input=140_000_000)
    )
    assert sensors.read() == {
        "amd0 Radeon VII": dict(zip(sensors.KEYS, [45, 20, 800, 1269, 350, 35], strict=True)),
        "amd1 AMD GPU 0x74a1": {"temperature_c": 38, "power_w": 140},
    }


def test_readings_are_fresh_and_may_come_and_go(machine, tmp_path):
    file = f"{HWMON}/hwmon0/temp1_input"
    machine({f"{HWMON}/hwmon0/name": "k10temp"})
    for text, expected in [("", None), (40_000, 40), ("N/A", None), (-5000, -5)]:
        machine({file: text})
        assert sensors.read() == ({"cpu": {"temperature_c": expected}} if expected else {})
    (tmp_path / file).unlink()
    assert sensors.read() == {}


def test_nvidia_gpus(machine, monkeypatch):
    machine(NVIDIA_DRIVER)
    fake_nvml(monkeypatch)
    both = {"clock_mhz": 1980, "memory_clock_mhz": 2619, "power_w": 71.5}
    assert sensors.read() == {
        "nvidia0 NVIDIA H100": {"temperature_c": 41} | both,
        "nvidia1 NVIDIA RTX": {"temperature_c": 70, "fan_percent": 55} | both,
    }
    assert sensors.nvidia_trouble() == ""


@pytest.mark.parametrize(
    ("broken", "devices", "trouble"),
    [
        ({"nvmlInit": unsupported}, [], "NVML did not start: Not Supported"),
        ({"nvmlDeviceGetHandleByIndex": lambda i: "b" if i else unsupported()}, ["nvidia1 NVIDIA RTX"], "of nvidia0"),
    ],
)
def test_nvml_failing_costs_only_its_own_readings(machine, monkeypatch, broken, devices, trouble):
    machine(CPUINFO | NVIDIA_DRIVER)
    fake_nvml(monkeypatch, **broken)
    assert list(sensors.read()) == ["cpu", *devices]
    assert trouble in sensors.nvidia_trouble()


def test_a_real_nvidia_gpu():
    pytest.importorskip("pynvml")
    query = ["nvidia-smi", "--query-gpu=name,temperature.gpu", "--format=csv,noheader"]
    if not shutil.which(query[0]) or (listed := subprocess.run(query, capture_output=True, text=True)).returncode:
        pytest.skip("there is no NVIDIA GPU")
    name, temperature = listed.stdout.splitlines()[0].split(", ")
    readings = sensors.read()[f"nvidia0 {name}"]
    assert readings["temperature_c"] == pytest.approx(float(temperature), abs=10)
    assert 50 < readings["clock_mhz"] < 5000
    assert 1 < readings.get("power_w", 100) < 2000


def test_top_prints_a_line_for_each_device_and_reading(machine, monkeypatch):
    machine(CPUINFO)
    fake_nvml(monkeypatch, nvmlDeviceGetCount=lambda: 1)
    result = run_top("--count", "3", "--interval", "0.02")
    header, *rows = [line.split("\t") for line in result.stdout.splitlines()]
    assert (result.exit_code, result.stderr, header) == (0, "", ["seconds", "device", *sensors.KEYS])
    assert [row[1:] for row in rows] == 3 * [
        ["cpu", "", "", "", "2445.4", "", ""],
        ["nvidia0 NVIDIA H100", "41.0", "", "", "1980.0", "2619.0", "71.5"],
    ]
    assert float(rows[-1][0]) >= 0.035


def test_top_says_what_is_missing(machine):
    result = run_top()
    assert (result.exit_code, result.stdout) == (1, "")
    assert "no sensors were found" in result.stderr
    assert "nvidia-ml-py" not in result.stderr
    machine(CPUINFO | NVIDIA_DRIVER)
    result = run_top("--count", "1")
    assert result.exit_code == 0
    assert "need nvidia-ml-py" in result.stderr


@pytest.mark.parametrize("option", ["--interval=0", "--interval=nan", "--interval=inf", "--count=0"])
def test_top_refuses_a_bad_option(machine, option):
    assert run_top(option).exit_code == 2


def start_top(stdout, *arguments):
    program = (
        "import signal, typer; from fusedrnn.cli import top;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"  # a background job inherits it ignored
        "top.sensors.nvidia_trouble = str; top.sensors.read = lambda: {'amd0 [x]': {'power_w': 35.2}};"
        "typer.run(top.top)"
    )
    command = [sys.executable, "-c", program, "--interval=0.01", *arguments]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    return subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, env=environment)


@needs_posix
@pytest.mark.parametrize("end", ["ctrl-c", "closed pipe"])
def test_top_ends_quietly(end):
    with start_top(subprocess.PIPE, "--count=1000") as process:
        assert process.stdout.readline().startswith(b"seconds\t")
        if end == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert (process.wait(5), process.stderr.read()) == (0, b"")


@needs_posix
def test_top_draws_a_table_in_a_terminal():
    screen, terminal = os.openpty()
    with start_top(terminal, "--count=2") as process:
        assert (process.wait(30), process.stderr.read()) == (0, b"")
    drawn = os.read(screen, 4096).decode()
    os.close(terminal)
    os.close(screen)
    assert all(text in drawn for text in ("Power W", "amd0 [x]", " 35 "))
    assert "Fan" not in drawn
