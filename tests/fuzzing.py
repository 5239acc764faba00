"""Seeded damage to valid inputs, and what counts as a proper refusal. FUZZ_TIMES=50 tries fifty times as many."""

import copy
import math
import os
import random
import traceback
from contextlib import contextmanager
from pathlib import Path

import fusedrnn

ODD_JSON = [
    *[None, True, False, 0, 1, 2, 3, -1, 4096, 2**31, 2**63, 10**29, 10**400],
    *[0.0, 0.5, 1.0, -2.5, 1e-320, 1e-12, 1e7, 1e30, 1e308, math.inf, -math.inf, math.nan],
    *["", "1", "abc", "nan", "a\0b", "\ud800", "\x1b[2J", "$\\x{", "é" * 300, [], {}, [[]], [None], {"a": 1}],
]
_ODD_BYTES = [*(bytes([byte]) for byte in b"\0\xff\x80\n\r\t\"',;[{-.e09 \\"), b"\xef\xbb\xbf", b"9" * 30, b"e999"]


def seeded(count):
    return (random.Random(seed) for seed in range(count * int(os.environ.get("FUZZ_TIMES", "1"))))


def damaged_bytes(rng, contents):
    data = bytearray(contents)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other, length = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice([1, 2, 8, 60])
        odd = rng.choice([rng.choice(_ODD_BYTES), rng.randbytes(1), data[other : other + length]])
        data[at : at + rng.choice([0, len(odd), len(odd), length])] = odd
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def damaged_json(rng, document):
    """One to three values are replaced, removed, repeated, or taken from elsewhere in it."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        parent, key = rng.choice(places)
        alike = [other[name] for other, name in places if type(other[name]) is type(parent[key])]
        action = rng.random()
        if action < 0.1 and parent is not root:
            del parent[key]
        elif action < 0.15 and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        else:
            parent[key] = copy.deepcopy(rng.choice(alike if action < 0.45 else ODD_JSON))
    return root[0]


def _places(parent):
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        yield parent, key
        if isinstance(value, dict | list):
            yield from _places(value)


class Trials:
    """Keeps one example of each fault. A refusal must be worded by us, since NumPy's or Python's names no cause."""

    def __init__(self, *refusals):
        self._refusals, self._faults, self.accepted, self.refused = refusals, {}, 0, 0

    @contextmanager
    def of(self, example):
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if Path(fusedrnn.__file__).parent in Path(frame.filename).parents]
            if isinstance(error, self._refusals) and frames[-1] in ours and frames[-1].line.startswith("raise "):
                self.refused += 1
            else:
                place = (ours or frames)[-1]
                where = f"{Path(place.filename).name}:{place.lineno}"
                self._faults.setdefault((type(error), where), f"{where}: {error!r:.200} from {example!r:.200}")
        else:
            self.accepted += 1

    def check(self):
        print(f"{self.accepted} accepted, {self.refused} refused")
        assert not self._faults, "\n".join(self._faults.values())
        assert self.accepted, "the damage never got past the first checks"
        assert self.refused
