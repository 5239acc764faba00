"""Rearranges vectors within registers."""

from fusedrnn.jit.values import Value


def transposed(rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors. Shuffles are cheapest within 16 bytes, so those squares are done first."""
    lanes = len(rows)
    side = min(lanes, 16 // rows[0].type.scalar.size)
    rows = [row for first in range(0, lanes, side) for row in _zipped(rows[first : first + side], 1)]
    for first in range(side):
        rows[first::side] = _zipped(rows[first::side], side)
    return rows


def _zipped(rows: list[Value], width: int) -> list[Value]:
    """Transposes each square of pieces of `width` lanes. A round interleaves row i with row i + half."""
    lanes, count, half = rows[0].type.lanes, len(rows), len(rows) // 2

    def source(lane: int, start: int) -> int:
        square, piece = divmod(lane // width, count)
        return (square * count + start + piece // 2) * width + lane % width + piece % 2 * lanes

    zips = [[source(lane, start) for lane in range(lanes)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [rows[row].shuffle(rows[row + half], picks) for row in range(half) for picks in zips]
    return rows


def horizontal_sums(vectors: list[Value]) -> Value:
    """Lane i is the sum of vector i. Each round halves both the vectors and the lanes that belong to one sum."""
    lanes = len(vectors)
    for width in (lanes >> round for round in range(1, lanes.bit_length())):
        half = len(vectors) // 2
        picks = [lane // width % 2 * lanes + lane // (2 * width) * 2 * width + lane % width for lane in range(lanes)]
        vectors = [
            one.shuffle(other, picks) + one.shuffle(other, [pick + width for pick in picks])
            for one, other in zip(vectors[:half], vectors[half:], strict=True)
        ]
    return vectors[0]
