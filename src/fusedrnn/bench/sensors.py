"""Temperatures, fans, clocks and power, as far as the hardware offers them."""

import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from glob import glob
from pathlib import Path
from typing import Any, TypeAlias

from fusedrnn.bench.results.records import Sensors

KEYS = ("temperature_c", "fan_percent", "fan_rpm", "clock_mhz", "memory_clock_mhz", "power_w")

_ROOT = Path("/")
_CPU_CHIPS = ("coretemp", "k10temp", "zenpower")
_CPU_LABELS = ("Package", "Tdie", "Tctl")  # best first: some CPUs add an offset to Tctl
_GPU_CHIPS = ("amdgpu", "radeon", "nouveau", "i915", "xe")
_SLOW_CHIPS = ("dell_smm",)  # asks the firmware, which can halt every core for half a second
_AMD_VENDOR = "0x1002"
_MHZ_IN_CPUINFO = re.compile(r"^cpu MHz\s*:\s*([\d.]+)", re.MULTILINE)
_STARRED_MHZ = re.compile(r"(\d+) *mhz *\*", re.IGNORECASE)

_Probes: TypeAlias = dict[str, Callable[[], float]]  # by key; a probe raises if it has no reading


def read() -> Sensors:
    """Reads every sensor, and never raises. The first call also finds them."""
    sensors: Sensors = {}
    for device, probes in (_sysfs_devices() | _nvidia()[0]).items():
        for key, probe in probes.items():
            with suppress(Exception):  # a sensor that is unsupported, asleep or unplugged must not fail a run
                reading = round(float(probe()), 1)
                sensors.setdefault(device, {})[key] = reading
    return sensors


def nvidia_trouble() -> str:
    """Returns why NVIDIA GPUs cannot be read although their driver is installed, or an empty string."""
    _, trouble = _nvidia()
    return trouble if trouble and (_text(_ROOT / "proc/driver/nvidia/version") or shutil.which("nvidia-smi")) else ""


# The CPU and AMD GPUs, through Linux's files


@cache
def _sysfs_devices() -> dict[str, _Probes]:
    cards = [card / "device" for card in _files(_ROOT / "sys/class/drm", "card*") if card.name[4:].isdigit()]
    amd = [card.resolve() for card in cards if _text(card / "vendor") == _AMD_VENDOR]
    devices = {"cpu": _cpu_probes()}
    for index, card in enumerate(sorted(amd)):  # by PCI address, as cards' numbers change between boots
        name = _text(card / "product_name") or f"AMD GPU {_text(card / 'device')}".strip()
        devices[f"amd{index} {name}"] = _amd_probes(card)
    return devices


def _cpu_probes() -> _Probes:
    """The probes read the hottest package, the fastest fan, and the fastest core, which is the one at work."""
    chips = [(_text(chip / "name"), chip) for chip in _files(_ROOT / "sys/class/hwmon", "hwmon*")]
    temperatures = [
        file
        for name, chip in chips
        if name in _CPU_CHIPS
        for file in _preferred(_files(chip, "temp*_input"), _CPU_LABELS)
    ]
    fans = [file for name, chip in chips if name not in _GPU_CHIPS + _SLOW_CHIPS for file in _files(chip, "fan*_input")]
    clocks = _files(_ROOT / "sys/devices/system/cpu", "cpu[0-9]*/cpufreq/scaling_cur_freq")
    return {
        "temperature_c": partial(_highest, temperatures, 1e3),
        "fan_rpm": partial(_highest, _preferred(fans, ["CPU"])),
        "clock_mhz": partial(_cpu_mhz, clocks),
    }


def _cpu_mhz(clocks: Sequence[Path]) -> float:
    try:
        return _highest(clocks, 1e3)
    except ValueError:
        return max(map(float, _MHZ_IN_CPUINFO.findall(_text(_ROOT / "proc/cpuinfo"))))


def _amd_probes(card: Path) -> _Probes:
    def files(name: str) -> list[Path]:
        return _files(card, f"hwmon/hwmon*/{name}")

    return {
        "temperature_c": partial(_highest, files("temp1_input") or files("temp2_input"), 1e3),  # edge, or junction
        "fan_percent": partial(_highest, files("pwm1"), 255 / 100),
        "fan_rpm": partial(_highest, files("fan1_input")),
        "clock_mhz": partial(_starred_mhz, card / "pp_dpm_sclk"),
        "memory_clock_mhz": partial(_starred_mhz, card / "pp_dpm_mclk"),
        "power_w": partial(_highest, files("power1_average") or files("power1_input"), 1e6),
    }


def _starred_mhz(levels: Path) -> float:
    """The level in use has a star, as in `1: 1269Mhz *`."""
    return float(_STARRED_MHZ.findall(_text(levels))[0])


def _preferred(inputs: list[Path], labels: Iterable[str]) -> list[Path]:
    """Returns the inputs that have the first label that occurs, or all of them if none does."""
    label_of = {file: _text(file.with_name(file.name.replace("_input", "_label"))).lower() for file in inputs}
    for label in labels:
        if chosen := [file for file in inputs if label.lower() in label_of[file]]:
            return chosen
    return inputs


def _highest(files: Iterable[Path], per_unit: float = 1) -> float:
    return max(int(text) for text in map(_text, files) if text.removeprefix("-").isdigit()) / per_unit


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder / name for name in glob(pattern, root_dir=folder))  # unlike Path.glob, it never raises


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="ascii", errors="ignore").strip()
    except OSError:
        return ""


# NVIDIA GPUs, through NVML


@cache
def _nvidia() -> tuple[dict[str, _Probes], str]:
    """Returns the probes of each GPU, and the reason if any cannot be read."""
    try:
        import pynvml

        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except ModuleNotFoundError:
        return {}, "NVIDIA's sensors need nvidia-ml-py, which the extra `nvidia` installs: pip install '.[nvidia]'"
    except Exception as error:
        return {}, f"NVIDIA's sensors cannot be read, since NVML did not start: {error}"
    gpus, trouble = {}, ""
    for index in range(count):
        try:
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus[f"nvidia{index} {pynvml.nvmlDeviceGetName(gpu)}"] = _nvidia_probes(pynvml, gpu)
        except Exception as error:
            trouble = f"the sensors of nvidia{index} cannot be read: {error}"
    return gpus, trouble


def _nvidia_probes(nvml: Any, gpu: object) -> _Probes:
    return {
        "temperature_c": lambda: _nvidia_temperature(nvml, gpu),
        "fan_percent": lambda: nvml.nvmlDeviceGetFanSpeed(gpu),
        "clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "memory_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
        "power_w": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1e3,
    }


def _nvidia_temperature(nvml: Any, gpu: object) -> float:
    try:
        return float(nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU))
    except Exception:  # CUDA 14 is to drop that call, and older drivers lack this one
        return float(nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU))
