"""A median filter whose cost grows with a face of its window, and not with all of it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ...._core.compiled import kernel
from ...._core.threads import map_in_threads

_TILE_LINES = 64  # fewer are sorted more often, and with more the median is further from one step to the next
_ONE = np.uint64(1)


def median(block: np.ndarray, rank: int, out: np.ndarray) -> None:
    """Fill the volume `out` with the value of this `rank` in each window that fits into the larger `block`."""
    x, y, _ = (outer - inner for outer, inner in zip(block.shape, out.shape))
    planes = min(len(out), 8)
    lines = _TILE_LINES // planes

    def work(first: tuple[int, int]) -> None:
        plane, line = first
        tile = np.ascontiguousarray(block[plane : plane + planes + x, line : line + lines + y])
        places = np.empty(out[plane : plane + planes, line : line + lines].shape, np.int64)
        _slide(np.argsort(tile, None), tile.shape, rank, places)
        out[plane : plane + planes, line : line + lines] = tile.reshape(-1)[places]

    map_in_threads(work, list(itertools.product(range(0, len(out), planes), range(0, out.shape[1], lines))))


@kernel(inline="always")
def _count(word: Any) -> int:
    """The set bits. LLVM makes one instruction of this loop."""
    count = 0
    while word:
        word, count = word & (word - _ONE), count + 1
    return count


@kernel()
def _slide(order: Any, shape: Any, rank: int, places: Any) -> None:
    """The window is a set of positions in the sorted tile, as bits. `below` counts those before the word `current`."""
    planes, lines, length = shape
    depth, height, width = planes - places.shape[0] + 1, lines - places.shape[1] + 1, length - places.shape[2] + 1
    positions = np.empty(len(order), np.uint32)
    positions[order] = np.arange(len(order))
    face = np.array([(a * lines + b) * length for a in range(depth) for b in range(height)], np.uint32)
    bits = np.empty(len(order) // 64 + 1, np.uint64)
    for plane in range(places.shape[0]):
        for line in range(places.shape[1]):
            bits[:], current, below = 0, 0, 0
            for at in range(length):
                column = positions[(plane * lines + line) * length + at :]
                for offset in face:
                    position = column[offset]
                    bits[np.uint64(position >> 6)] ^= _ONE << np.uint64(position & 63)
                    below += position >> 6 < current
                if at < width - 1:
                    continue
                while below > rank:
                    current -= 1
                    below -= _count(bits[current])
                while below + _count(bits[current]) <= rank:
                    below += _count(bits[current])
                    current += 1
                word = bits[current]
                for _ in range(rank - below):
                    word &= word - _ONE
                places[plane, line, at - width + 1] = order[64 * current + _count(~word & (word - _ONE))]
                column = positions[(plane * lines + line) * length + at - width + 1 :]
                for offset in face:
                    position = column[offset]
                    bits[np.uint64(position >> 6)] ^= _ONE << np.uint64(position & 63)
                    below -= position >> 6 < current
