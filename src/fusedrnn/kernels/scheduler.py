"""Shares a call's work among whichever threads turn up.

A call is a list of *waves*, each of which waits for the one before. A wave is a set of independent *chains*: one
direction of one layer for a slice of the batch, say. A chain is a row of *phases*, such as steps, and a phase is
a set of independent *items*. Items are dealt into *shares*, one for each thread that the plan expects.

A thread claims the items of its own share, whose weights are in its cache, and then any that are still free. So
it only ever waits for work that a running thread has begun, and one thread alone finishes everything. An item's
result does not depend on who computes it, nor on how many items there are: a thread that knows that it is alone
runs each chain as one.

All progress is in the counters. So where even one phase would keep Python from seeing Ctrl-C, threads can *break
off* between items, and a later native call resumes from there.
"""

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.processor import denormals_flushed, pause
from fusedrnn.jit.records import Int, Many, Pointer, RawPointer, Record
from fusedrnn.jit.values import BOOL, INT, PTR, Operand, Value
from fusedrnn.runtime.memory import ALIGNMENT

# The chain's arguments, the call's arrays, first and last phase (exclusive), item, items, the thread's own workspace,
# and whether that is still as another item of the same phase left it
TASK = Signature("task", (PTR, PTR, INT, INT, INT, INT, PTR, BOOL))
# The leg, the call's arrays, the thread's number, its team, whether no other thread can come
WORK = Signature("work", (PTR, PTR, INT, PTR, BOOL))
# A counter, the value to wait for, the thread's number, its team. Defined with the team, as are the next two.
WAIT = Signature("wait", (PTR, INT, INT, PTR))
DISMISSED = Signature("dismissed", (INT, PTR), INT)
NOW = Signature("now", (PTR,), INT)  # in nanoseconds

# Returns whether it broke off, which it does after the time in its last argument, unless that is 0
_TAKE_PART = Signature("take_part", (PTR, PTR, INT, PTR, PTR, BOOL, INT), BOOL)
_LINGERING_SPINS = 24


class Chain(Record):
    task = RawPointer()
    arguments = RawPointer()
    begin = Int()  # the phases to run
    end = Int()
    items = Int()
    shares = Int()
    period = Int()  # items are taken in reverse in every other run of this many phases
    counters = Pointer()  # on separate cache lines: the items done, and then each share's items claimed

    @property
    def total(self) -> Value:
        return (self.end - self.begin) * self.items


class Wave(Record):
    first_chain = Int()
    chains = Int()


class Leg(Record):
    """One native call. A long computation has several, and Python sees Ctrl-C between them."""

    threads = Int()
    wave_count = Int()
    break_after = Int()  # nanoseconds, or 0 for never
    counters = Pointer()  # the first is set if a thread broke off; the chains' follow
    counter_count = Int()  # to be reset
    workspaces = Pointer()
    workspace_bytes = Int()
    waves = Many(Wave)
    chains = Many(Chain)


def goes_backwards(phase: Value, period: Value | int) -> Value:
    """A step starts with the weights that the last one ended with, which are the likeliest to be in cache."""
    return (phase // period & 1).differs(0)


def reset_counters(code: Code, leg: Leg) -> None:
    counters = leg.counters
    for offset in code.range(0, leg.counter_count * ALIGNMENT, ALIGNMENT):
        code.store(code.constant(0), counters + offset)


def _linger(code: Code, done: Value, goal: Value) -> None:
    """The others are probably about to finish, and a look at their claims would take that cache line from them."""
    spins = code.variable(0)
    with code.loop() as leave_if:
        leave_if((code.acquire(done) >= goal) | (spins.value >= _LINGERING_SPINS))
        pause(code)
        spins.value += 1


def define_scheduler(module: Module) -> None:
    with module.function(WORK) as code, denormals_flushed(code):
        address, arrays, thread, team, solo = code.arguments
        leg = Leg(code, address, arrays)
        workspace = leg.workspaces + thread * leg.workspace_bytes
        limit = code.variable(0)
        with code.when(leg.break_after > 0):
            limit.value = code.call(NOW, team) + leg.break_after
        deadline = limit.value
        whole = solo & deadline.equals(0)
        for number in code.walk(0, leg.wave_count, 1):
            wave = leg.waves[number]
            home = thread * wave.chains // leg.threads
            for turn in code.walk(0, wave.chains, 1):
                chain = leg.chains[wave.first_chain + (home + turn) % wave.chains]
                with code.when(code.call(_TAKE_PART, chain.address, arrays, thread, team, workspace, whole, deadline)):
                    code.release(1, leg.counters)
                    code.leave()
            with code.when(number + 1 < leg.wave_count):
                for index in code.walk(wave.first_chain, wave.first_chain + wave.chains, 1):
                    chain = leg.chains[index]
                    code.call(WAIT, chain.counters, chain.total, thread, team)

    with module.function(_TAKE_PART) as code:
        address, arrays, thread, team, workspace, whole, deadline = code.arguments
        chain = Chain(code, address, arrays)
        done, items, shares = chain.counters, chain.items, chain.shares

        def run(begin: Value, end: Value, item: Value | int, items: Value | int, again: Operand) -> None:
            code.call(TASK, chain.arguments, arrays, begin, end, item, items, workspace, again, at=chain.task)

        with code.when(whole | items.equals(1)):  # nothing to share: the first to come runs it all
            with (
                code.when(code.call(DISMISSED, thread, team).equals(0)),
                code.when(code.replace(done + ALIGNMENT, 0, 1)),
            ):
                run(chain.begin, chain.end, 0, 1, False)
                code.release(chain.total, done)
            code.leave(False)

        taken = code.variable(0)  # of the last phase's items, by this thread
        with code.loop() as leave_if:
            phases_done = code.acquire(done) // items
            phase = chain.begin + phases_done
            leave_if((phase >= chain.end) | code.call(DISMISSED, thread, team).differs(0))
            goal, backwards = (phases_done + 1) * items, goes_backwards(phase, chain.period)

            alone = taken.value.equals(items)
            visited, from_the_end = code.variable(0), backwards & alone
            taken.value = code.constant(0)
            with code.loop() as stop_looking_if:
                share = from_the_end.select(shares - 1 - visited.value, (thread + visited.value) % shares)
                first, last = share * items // shares, (share + 1) * items // shares
                claims, size, finished = done + (share + 1) * ALIGNMENT, last - first, code.variable(0)
                with code.loop() as stop_claiming_if:
                    ticket = code.acquire(claims)
                    index = ticket - phases_done * size
                    stop_claiming_if(index >= size)
                    with code.when(code.replace(claims, ticket, ticket + 1)):
                        item = backwards.select(last - 1 - index, first + index)
                        run(phase, phase + 1, item, items, taken.value + finished.value > 0)
                        finished.value += 1
                        with code.when(deadline > 0), code.when(code.call(NOW, team) > deadline):
                            code.fetch_add(done, finished.value)
                            code.leave(True)
                with code.when(finished.value > 0):
                    code.fetch_add(done, finished.value)
                taken.value += finished.value
                visited.value += 1
                with code.when(visited.value.equals(1) & ~alone):
                    _linger(code, done, goal)
                stop_looking_if((visited.value >= shares) | (code.acquire(done) >= goal))
            code.call(WAIT, done, goal, thread, team)
        code.leave(False)
