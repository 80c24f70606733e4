"""The compact encoding of a list of flat positions.

The list is cut into segments. A solid segment is a run of consecutive positions; a mixed one is a row of 2,048 bits.
Each has its start and the number of positions before it, so the k-th position is one binary search away.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import to_numpy
from ..kernels.scans import ROW_BITS as ROW_BITS
from ..kernels.scans import ROW_BYTES as ROW_BYTES
from ..kernels.scans import BitRows as BitRows

BITS_PER_RUN = 96  # what a solid segment costs to store

_NO_ROWS = np.empty((0, ROW_BYTES), np.uint8)
_ZERO_ROW = np.zeros(ROW_BYTES, np.uint8)
_NO_SLOTS = np.empty(0, np.int32)
FEW = 8  # up to this many lookups are quicker one by one
_LOOKUP_CHUNK = 1 << 14
_HALVES = [(ROW_BITS >> step, (1 << (ROW_BITS >> step)) - 1) for step in range(1, ROW_BITS.bit_length())]


class Piece(NamedTuple):
    """The segments that one block of a scan yields."""

    starts: np.ndarray
    counts: np.ndarray
    mixed: np.ndarray
    rows: np.ndarray


def in_rows(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """The packed bits of `blocks`, each filled up to whole rows."""
    if len(blocks) == 1 and not len(blocks[0]) % ROW_BYTES:
        return blocks[0].reshape(-1, ROW_BYTES)
    parts = [part for packed in blocks for part in (packed, _ZERO_ROW[: -len(packed) % ROW_BYTES])]
    return np.concatenate(parts).reshape(-1, ROW_BYTES)


def row_starts(starts: Sequence[int], blocks: Sequence[np.ndarray]) -> np.ndarray:
    """The flat position at which each row of bits begins, for `blocks` of packed bits that begin at `starts`."""
    each = [np.arange(start, start + 8 * len(packed), ROW_BITS) for start, packed in zip(starts, blocks)]
    return each[0] if len(each) == 1 else np.concatenate(each)


def piece_from_rows(rows: BitRows) -> Piece:
    """Encode `rows`, dropping the bits of those that are empty or full."""
    kept = rows.counts.nonzero()[0]
    counts = rows.counts[kept]
    mixed = counts != ROW_BITS
    return Piece(rows.starts[kept], counts, mixed, rows.bits.take(kept[mixed], axis=0))


def piece_from_bits(start: int, packed: np.ndarray) -> Piece:
    """Encode the `packed` bits of one block, which begins at the flat position `start`."""
    bits = in_rows([packed])
    return piece_from_rows(BitRows(row_starts([start], [packed]), bits, row_counts(bits)))


def piece_from_runs(starts: np.ndarray, lengths: np.ndarray) -> Piece:
    """Encode runs of voxels, which need no bits."""
    return Piece(starts, lengths, np.zeros(len(starts), bool), _NO_ROWS)


class Segments:
    """Read-only arrays of segments. `slots` gives each one's row, or -1; it is empty when all are solid."""

    __slots__ = ("__weakref__", "count", "ranks", "rows", "slots", "starts")

    def __init__(self, starts: np.ndarray, ranks: np.ndarray, slots: np.ndarray, rows: np.ndarray) -> None:
        self.starts, self.ranks, self.slots, self.rows = starts, ranks, slots, rows
        self.count = int(ranks[-1])
        for array in (starts, ranks, slots, rows):
            array.setflags(write=False)

    @classmethod
    def from_runs(cls, starts: np.ndarray, lengths: np.ndarray, voxels: int) -> Segments:
        """Solid runs, kept in the given order."""
        return cls(*_narrowed(starts, lengths, voxels), _NO_SLOTS, _NO_ROWS)

    @classmethod
    def join(cls, pieces: Sequence[Piece], voxels: int) -> Segments:
        """The pieces of a scan, in order, with touching runs merged."""
        if not pieces:
            return NO_SEGMENTS
        starts, counts, mixed, rows = pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces))
        if len(starts) - len(rows) > 1:
            opens = np.ones(len(starts), bool)
            opens[1:] = mixed[1:] | mixed[:-1] | (starts[:-1] + counts[:-1] != starts[1:])
            first = opens.nonzero()[0]
            if len(first) < len(starts):
                starts, counts, mixed = starts[first], np.add.reduceat(counts, first, dtype=np.int64), mixed[first]
        slots = _NO_SLOTS
        if len(rows):
            slots = mixed.cumsum(dtype=np.int32) * mixed - 1
        return cls(*_narrowed(starts, counts, voxels), slots, rows)

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.ranks.nbytes + self.slots.nbytes + self.rows.nbytes

    def take(self, ranks: np.ndarray) -> np.ndarray:
        """The positions at `ranks`, a flat integer array within range."""
        if len(ranks) <= FEW:
            return np.array([self.at(rank) for rank in ranks.tolist()], np.int64)
        if len(ranks) > _LOOKUP_CHUNK:
            chunks = np.array_split(ranks, -(-len(ranks) // _LOOKUP_CHUNK))
            return np.concatenate([self.take(chunk) for chunk in chunks])
        ranks = ranks.astype(self.ranks.dtype)  # or searchsorted would convert the whole table
        segments = self.ranks.searchsorted(ranks, "right") - 1
        offsets = (ranks - self.ranks[segments]).astype(np.int64)
        if len(self.slots):
            slots = self.slots[segments]
            mixed = slots >= 0
            offsets[mixed] = _nth_set_bit(self.rows[slots[mixed]], offsets[mixed])
        return offsets + self.starts[segments]

    def at(self, rank: int) -> int:
        segment = bisect.bisect_right(self.ranks.data, rank) - 1
        offset = rank - self.ranks.item(segment)
        if len(self.slots) and (slot := self.slots.item(segment)) >= 0:
            offset = _nth_bit(int.from_bytes(self.rows[slot].data, "big"), offset)
        return self.starts.item(segment) + offset

    def count_before(self, position: int) -> int:
        """How many of the positions, which must be ascending, lie before `position`."""
        segment = bisect.bisect_right(self.starts.data, position) - 1
        if segment < 0:
            return 0
        first, last = self.ranks.item(segment), self.ranks.item(segment + 1)
        offset = position - self.starts.item(segment)
        if len(self.slots) and (slot := self.slots.item(segment)) >= 0:
            offset = (int.from_bytes(self.rows[slot].data, "big") >> max(ROW_BITS - offset, 0)).bit_count()
        return min(first + offset, last)

    def expand(self) -> np.ndarray:
        """All positions, as int64."""
        positions = np.ones(self.count, np.int64)
        if not self.count:
            return positions
        # Every segment is first written as if solid: steps of one, with a jump where each begins.
        starts, counts = self.starts.astype(np.int64), np.diff(self.ranks)
        positions[self.ranks[:-1]] = starts - np.concatenate([[0], starts[:-1] + counts[:-1] - 1])
        np.cumsum(positions, out=positions)
        if len(self.slots):
            mixed = self.slots >= 0
            bits = np.unpackbits(self.rows).view(bool).nonzero()[0]
            bits += np.repeat(starts[mixed] - np.arange(len(self.rows)) * ROW_BITS, counts[mixed])
            positions[np.repeat(mixed, counts)] = bits
        return positions

    def state(self) -> dict[str, np.ndarray]:
        return {"starts": self.starts, "ranks": self.ranks, "slots": self.slots, "rows": self.rows}

    @classmethod
    def from_state(cls, state: dict[str, Any], voxels: int, ascending: bool = True) -> Segments:
        """Check stored segments against each other and against a grid of `voxels`."""
        if state.get("trusted"):  # a checksum has shown that they are as they were written
            return cls(state["starts"], state["ranks"], state["slots"], state["rows"])
        starts, ranks, slots = (stored_integers(state, name) for name in ("starts", "ranks", "slots"))
        rows = np.ascontiguousarray(_stored_array(state, "rows"))
        if rows.dtype != np.uint8 or rows.shape[1:] != (ROW_BYTES,):
            raise ValueError("its bit rows have the wrong dtype or width")
        if len(ranks) != len(starts) + 1 or len(slots) != (len(starts) if len(rows) else 0):
            raise ValueError("its tables differ in length")
        counts = np.diff(ranks).astype(np.int64)
        if ranks[0] != 0 or (counts <= 0).any():
            raise ValueError("its running counts do not rise from zero")
        ends = starts + counts
        if len(rows):
            mixed = slots >= 0
            if not np.array_equal(slots[mixed], np.arange(len(rows))):
                raise ValueError("its segments do not match its bit rows")
            if not np.array_equal(row_counts(rows), counts[mixed]):
                raise ValueError("its counts do not match its bits")
            ends[np.flatnonzero(mixed)[-1]] += np.unpackbits(rows[-1]).nonzero()[0][-1] + 1 - counts[mixed][-1]
        if len(starts) and (starts.min() < 0 or ends.max() > voxels):
            raise ValueError("it points outside its grid")
        if ascending and (starts[1:] < ends[:-1]).any():
            raise ValueError("its positions are out of order")
        return cls(starts, ranks, slots, rows)


NO_SEGMENTS = Segments(np.empty(0, np.int32), np.zeros(1, np.int32), _NO_SLOTS, _NO_ROWS)


def stored_integers(state: dict[str, Any], name: str) -> np.ndarray:
    """The array `name` in the stored `state` of an index, checked to be a list of integers."""
    array = _stored_array(state, name)
    if array.ndim != 1 or array.dtype.kind != "i":
        raise ValueError(f"its {name} are not a list of integers")
    return np.require(array, np.int32 if array.itemsize <= 4 else np.int64, ("C", "A")).view()


def _stored_array(state: dict[str, Any], name: str) -> np.ndarray:
    if not hasattr(state[name], "dtype"):
        raise TypeError(f"its {name} are not an array")
    return to_numpy(state[name])


def _narrowed(starts: np.ndarray, counts: np.ndarray, voxels: int) -> tuple[np.ndarray, np.ndarray]:
    dtype = np.int32 if voxels < 2**31 else np.int64
    ranks = np.zeros(len(counts) + 1, dtype)
    counts.cumsum(dtype=dtype, out=ranks[1:])
    return starts.astype(dtype), ranks


def _bits_per_word(rows: np.ndarray) -> np.ndarray:
    """The number of set bits in each 64-bit word of `rows`."""
    words = rows.view(np.uint64)
    if hasattr(np, "bitwise_count"):  # since NumPy 2
        return np.bitwise_count(words)
    counts = np.zeros(words.shape, np.uint8)
    for quarters in np.moveaxis(rows.view(np.uint16).reshape(*words.shape, 4), -1, 0):
        counts += _bits_per_uint16()[quarters]
    return counts


@cache
def _bits_per_uint16() -> np.ndarray:
    return np.unpackbits(np.arange(1 << 16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1, dtype=np.uint8)


def row_counts(rows: np.ndarray) -> np.ndarray:
    """How many bits are set in each of `rows`."""
    return _bits_per_word(rows).sum(axis=1, dtype=np.int16)


def _nth_bit(row: int, nth: int) -> int:
    """Where the `nth` set bit of one row is, by halving it."""
    position = 0
    for width, second_half in _HALVES:
        first_half = row >> width
        if nth < (count := first_half.bit_count()):
            row = first_half
        else:
            row &= second_half
            nth -= count
            position += width
    return position


def _nth_set_bit(rows: np.ndarray, nth: np.ndarray) -> np.ndarray:
    """Where the `nth` set bit of each row is: first its 64-bit word, then the bit."""
    each = np.arange(len(rows))
    counts = _bits_per_word(rows)
    running = counts.cumsum(axis=1, dtype=np.int16)
    words = (running > nth[:, None]).argmax(axis=1)
    nth = nth - running[each, words] + counts[each, words]
    bits = np.unpackbits(rows.reshape(-1, ROW_BYTES // 8, 8)[each, words], axis=1)
    return words * 64 + (bits.cumsum(axis=1, dtype=np.uint8) > nth[:, None]).argmax(axis=1)
