"""Everything that depends on the operating system. Only Linux gets threads, huge pages and cache sizes."""

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

LINUX = sys.platform == "linux"
HUGE_PAGE = 2 << 20
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of /proc/self/stat


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


# CPUs


def usable_cpus() -> int:
    """How many threads can run at once, given this process's affinity and its container's quota."""
    if not LINUX:
        return 1
    cpus = len(os.sched_getaffinity(0))
    if "torch" in sys.modules and (openmp := pytorch_openmp()) and openmp.omp_get_proc_bind():
        cpus = openmp.omp_get_num_procs()  # it has pinned this thread to one of the process's CPUs
    return max(1, int(min([cpus, *cpu_quotas()])))


def cpu_quotas(root: str = "") -> Iterator[float]:
    """The limits, in CPUs, of this process's cgroups (v1 and v2) and of their ancestors."""
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = group.rstrip("/").split("/")
        for depth in range(len(names)):
            folder = f"{root}/sys/fs/cgroup/{controllers}{'/'.join(names[: depth + 1])}"
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            with suppress(ValueError, ZeroDivisionError):  # absent, or "max"
                quota, period = map(int, " ".join(_read(f"{folder}/{name}") for name in files).split())
                if quota > 0:
                    yield quota / period


def cpu_model() -> str | None:
    lines = _read("/proc/cpuinfo").splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)


@cache
def l2_bytes() -> int:
    """One core's second-level cache."""
    size = _read("/sys/devices/system/cpu/cpu0/cache/index2/size").strip()
    return int(size[:-1]) << 10 if size[:-1].isdigit() and size.endswith("K") else 512 << 10


# Memory


def map_pages(size: int) -> mmap.mmap:
    """Private memory, on huge pages where the system allows."""
    if not LINUX:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def offer_back(address: int, size: int) -> bool:
    """Lets the system take these pages whenever it wants them. Until then they can be reused at no cost."""
    if not (LINUX and hasattr(mmap, "MADV_FREE")):
        return False
    return bool(ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_FREE) == 0)


# Threads


def function_address(name: str, library: ctypes.CDLL | None = None) -> int:
    """Of a function in `library`, or else in the C library."""
    return ctypes.cast(getattr(library or ctypes.CDLL(None), name), ctypes.c_void_p).value or 0


def start_native_thread(entry: int, argument: int) -> bool:
    """Run `entry(argument)` on a thread that Python does not know of, and that never takes its signals."""
    create = ctypes.CDLL(None).pthread_create
    create.argtypes = [ctypes.c_void_p] * 4
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        return bool(create(ctypes.byref(ctypes.c_void_p()), None, entry, argument) == 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def pytorch_openmp() -> ctypes.CDLL | None:
    """The GNU OpenMP that PyTorch has loaded, unless this is a forked child, where its team would hang."""
    flags = _read("/proc/self/stat").rpartition(")")[2].split()[6:7]
    if not flags or int(flags[0]) & _FORKED_WITHOUT_EXEC:
        return None
    paths = (line.split(maxsplit=5)[-1] for line in _read("/proc/self/maps").splitlines() if "/libgomp" in line)
    for path in sorted(set(paths), key=lambda path: "torch" not in path):
        with suppress(OSError):
            library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
            return library if hasattr(library, "omp_pause_resource_all") else None
    return None


def on_fork(
    in_child: Callable[[], object],
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
