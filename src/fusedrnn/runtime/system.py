"""Everything that depends on the operating system. Only Linux gets threads, huge pages and cache sizes."""

import ctypes
import math
import mmap
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

LINUX = sys.platform == "linux"
HUGE_PAGE = 2 << 20
_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of /proc/self/stat


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _cgroups(controller: str, root: str) -> Iterator[tuple[str, bool]]:
    """The folders of this process's cgroups and of their ancestors, each with whether it is v1 and not v2."""
    memberships = [line.split(":", 2)[1:] for line in _read(f"{root}/proc/self/cgroup").splitlines()]
    for fields in map(str.split, _read(f"{root}/proc/self/mountinfo").splitlines()):
        (top, folder), kind, options = fields[3:5], fields[-3], fields[-1].split(",")
        v1 = kind == "cgroup" and controller in options
        for controllers, group in memberships:
            if controller in controllers.split(",") if v1 else kind == "cgroup2" and not controllers:
                names = f"{group}/".removeprefix(f"{top}/").split("/")  # a container mounts only its own subtree
                for depth in range(len(names)):
                    yield "/".join([root + folder, *names[:depth]]), v1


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
    """The limits, in CPUs, of this process's cgroups."""
    for folder, v1 in _cgroups("cpu", root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if v1 else ["cpu.max"]
        with suppress(ValueError, ZeroDivisionError):  # absent, or "max"
            quota, period = map(int, " ".join(_read(f"{folder}/{name}") for name in files).split())
            if quota > 0:
                yield quota / period


def cpu_model() -> str | None:
    lines = _read("/proc/cpuinfo").splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)


def l2_bytes() -> int:
    """The size of one core's second-level cache."""
    return _cache_bytes(2) or 512 << 10


def l3_bytes() -> int:
    """The size of the third-level cache that a core shares with its neighbours."""
    return _cache_bytes(3) or 24 << 20


@cache
def _cache_bytes(level: int) -> int | None:
    size = _read(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").strip()
    return int(size[:-1]) << 10 if size[:-1].isdigit() and size.endswith("K") else None


# Memory


def available_memory(root: str = "") -> float:
    """The bytes that can still be had without swapping, or passing a container's limit. Infinite if unknown."""
    room = [_statistic(_read(f"{root}/proc/meminfo"), "MemAvailable:", math.inf) * 1024]
    for folder, v1 in _cgroups("memory", root):
        files = ["limit_in_bytes", "usage_in_bytes"] if v1 else ["max", "current"]
        cached = _statistic(_read(f"{folder}/memory.stat"), "total_inactive_file" if v1 else "inactive_file", 0)
        with suppress(ValueError):  # absent, or "max"
            limit, used = (int(_read(f"{folder}/memory.{name}")) for name in files)
            room.append(limit - used + cached)
    return min(room)


def _statistic(text: str, name: str, absent: float) -> float:
    return next((int(words[1]) for words in map(str.split, text.splitlines()) if words[:1] == [name]), absent)


def map_pages(size: int) -> mmap.mmap:
    """Private memory, on huge pages where the system allows."""
    if not LINUX:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def trim_huge_page(end: int) -> None:
    """Gives back the rest of the huge page in which a buffer ends.

    The part that stays is still contiguous in physical memory, which is what spreads it evenly over the L2 cache.
    """
    page, rest = end - end % HUGE_PAGE, end + -end % mmap.PAGESIZE
    ctypes.memset(page, 0, 1)
    _advise(page, HUGE_PAGE, "MADV_NOHUGEPAGE")  # or the system would fill the page again
    for advice in ("MADV_FREE", "MADV_DONTNEED"):  # the first splits the page, so that the second really frees it
        _advise(rest, page + HUGE_PAGE - rest, advice)


def offer_back(address: int, size: int) -> bool:
    """Lets the system take these pages whenever it wants them. Until then they can be reused at no cost."""
    return _advise(address, size, "MADV_FREE")


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks for huge pages under another allocator's memory that is about to be written: one fault replaces 512."""
    begin, end = address + -address % HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
    if begin < end:
        _advise(begin, end - begin, "MADV_HUGEPAGE")


def _advise(address: int, size: int, advice: str) -> bool:
    if not (LINUX and hasattr(mmap, advice)):
        return False
    return bool(_c_library().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), getattr(mmap, advice)) == 0)


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


# Threads


def function_address(name: str, library: ctypes.CDLL | None = None) -> int:
    """Looks the function up in `library`, or by default in the C library."""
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
    """The GNU OpenMP that PyTorch has loaded, unless this is a forked child, where its threads are gone."""
    flags = _read("/proc/self/stat").rpartition(")")[2].split()[6:7]
    if not flags or int(flags[0]) & _FORKED_WITHOUT_EXEC:
        return None
    try:  # a look-up in this library searches its own dependencies, and so never finds another package's copy
        library = ctypes.CDLL("libtorch_cpu.so", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None
    is_llvms_or_intels = hasattr(library, "__kmpc_fork_call")
    return library if hasattr(library, "omp_pause_resource_all") and not is_llvms_or_intels else None


# Processes


def started_by_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def become_expendable() -> None:
    """This process is to die with its parent, even while stopped, and to be the first to go when memory runs out."""
    if LINUX:
        _c_library().prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")


def on_fork(
    in_child: Callable[[], object],
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
