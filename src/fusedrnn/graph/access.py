"""Works out how a kernel reaches its operands in memory, and what that costs."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.graph.ir import CONSTANTS, External, Graph, Ids

MOST_PATTERNS = 12  # of one kernel, each of which has its own copy of the loop
_CYCLES_PER_PATTERN, _CYCLES_PER_SHUFFLE = 15, 1.5
_GATHER_CYCLES, _GATHER_CYCLES_PER_VALUE = 40, 1.2
_MOST_STREAMS, _MOST_SEGMENTS = 32, 8


class Stream(NamedTuple):
    """The lanes of an operand's vectors that come from one node."""

    owner: int
    bases: Ids  # the lowest offset that each vector reads
    lanes: Ids  # by vector and lane, the distance from that base; or -1 for a lane that comes from elsewhere
    room: Ids  # how many elements may be read from the base, or 0 if every vector load is safe


class Access(NamedTuple):
    """How one operand is read, vector by vector. A *pattern* is all of that but the base offsets."""

    streams: list[Stream] | None  # None if there would be so many that the operand must be gathered
    constant_lanes: NDArray[np.bool_]
    patterns: Ids  # a number for each vector, which is equal where the same instructions will do
    values: int

    def cycles_by_vectors(self) -> float:
        _, examples, counts = np.unique(self.patterns, return_index=True, return_counts=True)
        if self.streams is None or len(examples) > MOST_PATTERNS:
            return np.inf
        total = _CYCLES_PER_PATTERN * (len(examples) - 1.0)
        for vector, count in zip(examples, counts, strict=True):
            total += count * sum(_load_cycles(tuple(stream.lanes[vector].tolist())) for stream in self.streams)
        return total

    def cycles_by_gather(self) -> float:
        return gather_cycles(self.values)

    def cycles(self) -> float:
        return min(self.cycles_by_vectors(), self.cycles_by_gather())


def gather_cycles(values: int) -> float:
    return _GATHER_CYCLES + _GATHER_CYCLES_PER_VALUE * values


def access(graph: Graph, ids: Ids, points: Ids) -> Access:
    """`ids` has an id for each point, and `points` is as in `Vectors`."""
    is_used, own_lane = points >= 0, np.arange(points.shape[1])
    owners, offsets = np.where(is_used, graph.owners(ids[points]), -1), graph.offsets(ids[points])
    streams, sources = [], np.unique(owners[owners > CONSTANTS]).tolist()
    if len(sources) > _MOST_STREAMS:
        return Access(None, owners == CONSTANTS, np.zeros(len(points), np.int64), int(is_used.sum()))
    for owner in sources:
        is_own = owners == owner
        bases = np.where(is_own, offsets, 1 << 40).min(1) * is_own.any(1)
        lanes, is_whole = np.where(is_own, offsets - bases[:, None], -1), (is_own == is_used).all(1)
        # Unused lanes may read anything, so a short vector can share the pattern of the full ones.
        choices = [
            (is_whole & (lanes <= 0).all(1), 0 * own_lane),
            (is_whole & ((lanes == own_lane) | ~is_used).all(1), own_lane),
        ]
        for fits, pattern in sorted(choices, key=lambda choice: choice[0].sum()):
            lanes[fits] = pattern
        node, room = graph.numbered[owner], np.zeros_like(bases)
        if isinstance(node, External) and not node.padded:
            reach = np.where((lanes == own_lane).all(1), len(own_lane), lanes.max(1) + len(own_lane))
            room = np.where((lanes.max(1) > 0) & (bases + reach > node.size), node.size - bases, 0)
        streams.append(Stream(owner, bases, lanes, room))
    constant_lanes = owners == CONSTANTS
    constant_lanes[(constant_lanes == is_used).all(1)] = True
    parts = [constant_lanes, *(part for stream in streams for part in (stream.lanes, stream.room[:, None]))]
    return Access(streams, constant_lanes, row_numbers(np.hstack(parts)), int(is_used.sum()))


def row_numbers(matrix: NDArray[np.integer]) -> Ids:
    """Numbers the rows, with the same number for equal ones."""
    if (matrix == matrix[0]).all():
        return np.zeros(len(matrix), np.int64)
    rows = np.ascontiguousarray(matrix).view(np.dtype((np.void, matrix.shape[1] * matrix.itemsize)))
    return np.unique(rows.ravel(), return_inverse=True)[1]


@lru_cache(4096)
def loads_for(lanes: tuple[int, ...]) -> list[int]:
    """The distances at which to load whole vectors, so as to cover these with the fewest."""
    starts: list[int] = []
    for distance in sorted(set(lanes) - {-1}):
        if not starts or distance >= starts[-1] + len(lanes):
            starts.append(distance)
    return starts


def _load_cycles(lanes: tuple[int, ...]) -> float:
    if lanes == tuple(range(len(lanes))) or not any(lanes):
        return 0.5
    return _CYCLES_PER_SHUFFLE * len(loads_for(lanes))


class Segment(NamedTuple):
    """Some of a matmul's k, for which the offset of an element of A is that of its row plus that of its k."""

    owner: int
    ks: Ids  # in the order of their offsets
    k_offsets: Ids
    row_offsets: Ids  # (batch, M)


def segments_of(graph: Graph, a: Ids) -> list[Segment] | None:
    """Divides K into segments, or returns None if A would have to be copied first."""
    owners, offsets = graph.owners(a).reshape(-1, a.shape[2]), graph.offsets(a).reshape(-1, a.shape[2])
    if (owners != owners[0]).any():
        return None
    is_constant = owners[0] == CONSTANTS  # such columns are laid out afresh, in row-major order
    offsets[:, is_constant] = np.arange(len(offsets) * is_constant.sum()).reshape(len(offsets), -1)
    numbers = row_numbers(np.vstack([owners[0], offsets - offsets[0]]).T)
    if numbers.max() >= _MOST_SEGMENTS:
        return None
    found = []
    for number in range(numbers.max() + 1):
        ks = np.flatnonzero(numbers == number)
        ks = ks[offsets[0, ks].argsort(kind="stable")]
        rows = offsets[:, ks[0]] - offsets[0, ks[0]]
        found.append(Segment(int(owners[0, ks[0]]), ks, offsets[0, ks], rows.reshape(a.shape[:2])))
    return found
