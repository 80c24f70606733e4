"""Arrays that are stored in tiles: which of them a window touches, and a bounded cache of decoded ones."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar, cast

from ...geometry.plan import Window
from .reader import Stamp, require_unchanged

CACHE_BYTES = 1 << 26  # for each class of sizes
_SIZES_IN_A_CLASS = 4

Decoded = TypeVar("Decoded")


class Piece(NamedTuple):
    """The part of a window that one tile holds, as slices of both."""

    number: int  # of the tile, counted in C order
    in_tile: Window
    in_window: Window


def pieces(window: Sequence[slice], tile: Sequence[int], shape: Sequence[int]) -> Iterator[Piece]:
    """The parts of `window` in each of the tiles, of the size `tile`, that cover an array of `shape`."""
    along, step = [], 1
    for axis, size, length in reversed([*zip(window, tile, shape)]):
        own = []
        for at in range(axis.start // size, -(-axis.stop // size)):
            low, high = max(axis.start, at * size), min(axis.stop, (at + 1) * size)
            own.append(
                (at * step, slice(low - at * size, high - at * size), slice(low - axis.start, high - axis.start))
            )
        along.append(own)
        step *= -(-length // size)
    for parts in itertools.product(*reversed(along)):
        numbers, in_tile, in_window = zip(*parts)
        yield Piece(sum(numbers), in_tile, in_window)


def decoded(decode: Callable[..., Decoded], size: int, *arguments: Hashable) -> Decoded:
    """What `decode` gives, which has at most `size` bytes. Threads and forks share it."""
    most = 1 << 14
    while most < size:
        most *= _SIZES_IN_A_CLASS
    return cast(Decoded, _cache_for(most)(decode, *arguments))


@cache
def _cache_for(size: int) -> Callable[..., Any]:
    return lru_cache(CACHE_BYTES // size)(lambda decode, *arguments: decode(*arguments))


def stored_bytes(path: str, stamp: Stamp, offset: int, length: int) -> bytes:
    """Read a range of bytes of a file. The file is not kept open, since threads and forks would share its position."""
    with open(path, "rb", buffering=0) as file:
        require_unchanged(path, stamp, os.fstat(file.fileno()))
        file.seek(offset)
        return file.read(length)
