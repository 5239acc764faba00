"""The threads that run a call: our own workers, or PyTorch's OpenMP team. Both sides of the hand-over are here.

Each worker has a mailbox, which goes IDLE -> OFFERED -> WORKING -> IDLE, and to ASLEEP when nothing comes. The
caller starts work at once, and in the end takes back the offers that nobody accepted.

Where other programs hold the cores, a helper is often stopped in the middle of an item, and waiting for it costs
more than it saves. So the caller keeps an account: part of the time spent with helpers is credit, and long waits
are debit. When it is overdrawn the helpers are dismissed, and calls run alone for a while.

When no core is idle, Linux often wakes a helper on the caller's, where the two would only take turns. A helper that
finds itself there steps aside to another core, whose thread may well be another library's, spinning with no work.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit import python
from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.library import Unit
from fusedrnn.jit.processor import pause
from fusedrnn.jit.records import WORD, array_data
from fusedrnn.jit.targets import Target, host_target
from fusedrnn.jit.values import INT, INT32, PTR, Operand, Value
from fusedrnn.kernels.scheduler import DISMISSED, NOW, WAIT, WORK, Leg, define_scheduler, reset_counters
from fusedrnn.runtime import memory, system
from fusedrnn.runtime.threads import MOST_THREADS, may_borrow

LEG_SLOT, TEAM_SLOT = 0, 1  # where a call's arrays hold the leg's table and the team's memory

_SPIN_NS = 200_000  # then a waiting thread naps, and an idle one sleeps
_NAP_US = 50
_MOST_CREDIT_NS = 10_000_000
_SOLITUDE_PER_STALL, _LONGEST_SOLITUDE_NS = 16, 200_000_000
_LONGEST_AVOIDANCE_NS = 2_000_000_000

_WORKING, _OFFERED, _IDLE, _ASLEEP = range(-2, 2)  # in this order, so that the caller can wait for IDLE or more
_CLOCK_MONOTONIC = _OMP_PAUSE_SOFT = 1
_CPU_SET_WORDS = 16

_LIBC = [
    Signature("clock_gettime", (INT32, PTR), INT32),
    Signature("usleep", (INT32,), INT32),
    Signature("sem_init", (PTR, INT32, INT32), INT32),
    Signature("sem_post", (PTR,), INT32),
    Signature("sem_wait", (PTR,), INT32),
    Signature("sched_getcpu", (), INT32),
    Signature("sched_getaffinity", (INT32, INT, PTR), INT32),
    Signature("sched_setaffinity", (INT32, INT, PTR), INT32),
]
_OPENMP = [Signature("GOMP_parallel", (PTR, PTR, INT32, INT32)), Signature("omp_get_thread_num", (), INT32)]
_IMPORTS = {signature.name: signature for signature in _LIBC + _OPENMP + python.IMPORTS}

# The team's memory, in words. What helpers read is kept apart from what only the caller writes.
_LINE = memory.ALIGNMENT // WORD
_LINES = [
    [*_IMPORTS, "workers"],
    ["leg", "arrays", "dismissed", "callers_cpu"],
    ["taken", "credit", "settled_at", "alone_until"],
]
_WORDS = {name: line * _LINE + index for line, names in enumerate(_LINES) for index, name in enumerate(names)}
_MAILBOXES = len(_LINES) - 1  # a line for each thread from 1 on: its state, the team, its number, then a semaphore
_STATE, _TEAM, _NUMBER, _SEMAPHORE = range(4)

LAUNCH = python.BUILTIN._replace(name="launch")
_RUN_LEG = Signature("run_leg", (PTR,))  # the call's arrays
_SERVE = Signature("serve", (PTR,))
_JOIN = Signature("join_from_openmp", (PTR,))
_SETTLE = Signature("settle", (PTR, INT))
_STEP_ASIDE = Signature("step_aside", (PTR,))


class _TeamCode:
    """The team's memory, as generated code sees it."""

    def __init__(self, code: Code, address: Value) -> None:
        self.code, self.address = code, address

    def word(self, name: str) -> Value:
        return self.address + _WORDS[name] * WORD

    def __getitem__(self, name: str) -> Value:
        return self.code.acquire(self.word(name))

    def __setitem__(self, name: str, value: Operand) -> None:
        self.code.release(value, self.word(name))

    def call(self, name: str, *arguments: Operand) -> Value:
        return self.code.call(_IMPORTS[name], *arguments, at=self.code.load(PTR, self.word(name)))

    def now(self) -> Value:
        return self.code.call(NOW, self.address)

    def cpu(self) -> Value:
        return self.call("sched_getcpu").resize(INT)

    def mailbox(self, thread: Value) -> Value:
        return self.address + (thread + _MAILBOXES) * memory.ALIGNMENT

    def work(self, thread: Operand) -> None:
        leg, arrays = (self.code.load(PTR, self.word(name)) for name in ("leg", "arrays"))
        self.code.call(WORK, leg, arrays, thread, self.address, False)


def _define_launch(module: Module) -> None:
    with module.function(LAUNCH) as code:
        _, arrays = code.arguments
        with python.without_the_gil(code, _TeamCode(code, array_data(code, arrays, TEAM_SLOT)).call):
            code.call(_RUN_LEG, arrays)

    with module.function(_RUN_LEG) as code:
        (arrays,) = code.arguments
        address = array_data(code, arrays, LEG_SLOT)
        leg, team = Leg(code, address, arrays), _TeamCode(code, array_data(code, arrays, TEAM_SLOT))
        reset_counters(code, leg)
        threads = leg.threads.at_most(team["workers"] + 1)
        with code.when(threads > 1):
            now = team.now()
            with code.when(now >= team["alone_until"]), code.when(code.replace(team.word("taken"), 0, 1)):
                code.store(address, team.word("leg"))
                code.store(arrays, team.word("arrays"))
                team["dismissed"], team["callers_cpu"], team["settled_at"] = 0, team.cpu(), now
                borrowed = team["GOMP_parallel"].differs(0)
                with code.when(borrowed):
                    # The whole team, since libgomp ends the threads that a smaller one leaves out.
                    team.call("GOMP_parallel", code.symbol(_JOIN.name), team.address, 0, 0)
                    with code.when(code.acquire(leg.counters).equals(0)):  # after breaking off, a wait is no stall
                        code.call(_SETTLE, team.address, (team.now() - team["settled_at"] - _SPIN_NS).at_least(0))
                with code.when(~borrowed):
                    _run_with_workers(code, team, threads)
                team["taken"] = 0
                code.leave()
        code.call(WORK, address, arrays, 0, team.address, True)

    with module.function(_JOIN) as code:
        team = _TeamCode(code, code.arguments[0])
        thread = team.call("omp_get_thread_num").resize(INT)
        with code.when(thread > 0):
            code.call(_STEP_ASIDE, team.address)
        with code.when(thread < Leg(code, code.load(PTR, team.word("leg")), team.address).threads):
            team.work(thread)
        with code.when(thread.equals(0)):
            code.call(_SETTLE, team.address, 0)


def _run_with_workers(code: Code, team: _TeamCode, threads: Value) -> None:
    for thread in code.range(1, threads):
        mailbox = team.mailbox(thread)
        with code.when(code.exchange(mailbox, _OFFERED).equals(_ASLEEP)):
            team.call("sem_post", mailbox + _SEMAPHORE * WORD)
    team.work(0)
    for thread in code.range(1, threads):
        mailbox = team.mailbox(thread)
        with code.when(~code.replace(mailbox, _OFFERED, _IDLE)):
            code.call(WAIT, mailbox, _IDLE, 0, team.address)
    code.call(_SETTLE, team.address, 0)


def _define_worker(module: Module) -> None:
    with module.function(_SERVE) as code:
        (mailbox,) = code.arguments
        team, thread = _TeamCode(code, code.load(PTR, mailbox + _TEAM * WORD)), code.load(INT, mailbox + _NUMBER * WORD)
        semaphore = mailbox + _SEMAPHORE * WORD
        team.call("sem_init", semaphore, 0, 0)
        idle_since = code.variable(team.now())
        with code.loop():
            pause(code)
            state = code.acquire(mailbox)
            with code.when(state.equals(_OFFERED)):
                code.call(_STEP_ASIDE, team.address)  # before accepting, so that nobody waits for the move
            with code.when(state.equals(_OFFERED)), code.when(code.replace(mailbox, _OFFERED, _WORKING)):
                team.work(thread)
                idle_since.value = team["dismissed"].equals(0).select(team.now(), 0)
                code.release(_IDLE, mailbox)
            with code.when(state.equals(_IDLE) & (team.now() - idle_since.value > _SPIN_NS)):
                code.replace(mailbox, _IDLE, _ASLEEP)
            with code.when(state.equals(_ASLEEP)):
                team.call("sem_wait", semaphore)
                idle_since.value = team.now()


def _define_stepping_aside(module: Module) -> None:
    with module.function(_STEP_ASIDE) as code:
        team = _TeamCode(code, code.arguments[0])
        cpu, allowed, size = team.cpu(), code.stack(INT, _CPU_SET_WORDS), _CPU_SET_WORDS * WORD
        with (
            code.when(cpu.equals(team["callers_cpu"]) & (cpu >= 0) & (cpu < 8 * size)),
            code.when(team.call("sched_getaffinity", 0, size, allowed).equals(0)),
        ):
            address = allowed + (cpu >> 6) * WORD
            word = code.load(INT, address)
            narrowed = word - (word & (code.constant(1) << (cpu & 63)))
            code.store(narrowed, address)
            with code.when(team.call("sched_setaffinity", 0, size, allowed).equals(0)):  # which moves the thread
                team.call("sched_getaffinity", 0, size, allowed)
                with code.when(code.load(INT, address).equals(narrowed)):  # unless someone has set it meanwhile
                    code.store(word, address)
                    team.call("sched_setaffinity", 0, size, allowed)


def _define_waiting(module: Module) -> None:
    with module.function(NOW) as code:
        time = code.stack(INT, 2)
        _TeamCode(code, code.arguments[0]).call("clock_gettime", _CLOCK_MONOTONIC, time)
        code.leave(code.load(INT, time) * 1_000_000_000 + code.load(INT, time + WORD))

    with module.function(DISMISSED) as code:
        thread, address = code.arguments
        code.leave(thread.equals(0).select(0, _TeamCode(code, address)["dismissed"]))

    with module.function(WAIT) as code:
        counter, goal, thread, address = code.arguments
        team = _TeamCode(code, address)
        for _ in code.walk(0, 64, 1):  # most waits end before the clock is worth reading
            with code.when(code.acquire(counter) >= goal):
                code.leave()
            pause(code)
        nap_from = team.now() + _SPIN_NS
        with code.loop() as leave_if:
            leave_if((code.acquire(counter) >= goal) | code.call(DISMISSED, thread, address).differs(0))
            pause(code)
            with code.when(team.now() > nap_from):
                team.call("usleep", _NAP_US)
        stall = team.now() - nap_from
        with code.when(thread.equals(0) & (stall > 0)):
            code.call(_SETTLE, address, stall)

    with module.function(_SETTLE) as code:
        address, stall = code.arguments
        team = _TeamCode(code, address)
        now = team.now()
        # OpenMP's threads never slept, so the system is slower to give them a core that another thread holds.
        earned = (now - team["settled_at"]) // team["GOMP_parallel"].differs(0).select(6, 2)
        credit = team["credit"] + earned - stall
        team["credit"], team["settled_at"] = credit.at_least(0).at_most(_MOST_CREDIT_NS), now
        with code.when(credit < 0):
            team["dismissed"] = 1
            team["alone_until"] = now + (stall * _SOLITUDE_PER_STALL).at_most(_LONGEST_SOLITUDE_NS)


def _define(module: Module) -> None:
    for define in (define_scheduler, _define_launch, _define_worker, _define_stepping_aside, _define_waiting):
        define(module)


def team_unit(target: Target) -> Unit:
    return Unit("team", target, _define)


@cache
def launcher() -> Callable[..., None]:
    """Runs a leg, given the call's arrays."""
    return python.builtin(LAUNCH.name, team_unit(host_target()).address(LAUNCH.name))


class Team:
    def __init__(self, openmp: ctypes.CDLL | None = None) -> None:
        self.words: NDArray[np.int64] = memory.allocate((MOST_THREADS + _MAILBOXES) * memory.ALIGNMENT).view(np.int64)
        self.words[:] = 0
        self.openmp, self.workers, self._lock = openmp, 0, threading.RLock()
        self.words[_WORDS["credit"]] = _MOST_CREDIT_NS
        for signature in python.IMPORTS:
            self.words[_WORDS[signature.name]] = system.function_address(signature.name, ctypes.pythonapi)
        for signature in _LIBC if system.LINUX else []:
            self.words[_WORDS[signature.name]] = system.function_address(signature.name)
        for signature in _OPENMP if openmp else []:
            self.words[_WORDS[signature.name]] = system.function_address(signature.name, openmp)
        self.words[_WORDS["workers"]] = MOST_THREADS if openmp else 0

    def grow(self, workers: int) -> None:
        """As far as the system allows: calls make do with the workers that there are."""
        serve = team_unit(host_target()).address(_SERVE.name)
        with self._lock:
            if not self.workers:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.words))  # workers outlive the interpreter
            while self.workers < workers:
                mailbox = self.words[(self.workers + 1 + _MAILBOXES) * _LINE :]
                mailbox[_TEAM], mailbox[_NUMBER] = self.words.ctypes.data, self.workers + 1
                if not system.start_native_thread(serve, mailbox.ctypes.data):
                    break
                self.words[_WORDS["workers"]] = self.workers = self.workers + 1


@cache
def no_helpers() -> Team:
    return Team()


@cache
def _own_team() -> Team:
    return Team()


class _Borrowed:
    """PyTorch's idle threads spin for milliseconds, so where it is loaded we run on them and not against them."""

    def __init__(self) -> None:
        self._team: Team | None = None
        self._looked, self._cpus = False, 0
        self._alone_until = self._avoid_until = self._avoid_for = 0

    def team(self, threads: int) -> Team | None:
        # Any other Python thread would get a whole new OpenMP team of its own.
        if "torch" not in sys.modules or threading.get_ident() != threading.main_thread().ident:
            return None
        if not self._looked:
            openmp = system.pytorch_openmp()
            self._team, self._looked, self._cpus = Team(openmp) if openmp else None, True, system.usable_cpus()
        team = self._team
        if not (team and team.openmp and threads <= team.openmp.omp_get_max_threads() <= self._cpus):
            return None
        # Where OpenMP has pinned this thread, our own workers would all inherit its one CPU.
        return None if self._keeps_stalling(team) and not team.openmp.omp_get_proc_bind() else team

    def _keeps_stalling(self, team: Team) -> bool:
        """OpenMP waits for every thread, even one that never gets a core. Then our own workers do better."""
        if (alone_until := team.words.item(_WORDS["alone_until"])) != self._alone_until:
            again = alone_until < max(self._alone_until, self._avoid_until) + 2 * _LONGEST_SOLITUDE_NS
            self._avoid_for = min(2 * self._avoid_for + _LONGEST_SOLITUDE_NS, _LONGEST_AVOIDANCE_NS) if again else 0
            self._alone_until, self._avoid_until = alone_until, time.monotonic_ns() + self._avoid_for
        return time.monotonic_ns() < self._avoid_until

    def disband(self) -> None:
        """A team that exists at a fork hangs the child's next use of OpenMP, and it may exist only because of us."""
        if self._team and self._team.openmp:
            self._team.openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)

    def forget(self) -> None:
        self._team, self._looked = None, True


_borrowed = _Borrowed()


def team_for(threads: int) -> Team:
    """For two or more."""
    team = (may_borrow.get() and _borrowed.team(threads)) or _own_team()
    if not team.openmp and team.workers < threads - 1:
        team.grow(threads - 1)
    return team


system.on_fork(in_child=_own_team.cache_clear)
system.on_fork(before=_borrowed.disband, in_child=_borrowed.forget)
