"""The runs of a label of class numbers. Blocks do no work for each class, so many classes cost no more than few."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .blocks import flatten, pack
from .masks import LabelRule
from .runs import find_runs
from .segments import BITS_PER_RUN, NO_SEGMENTS, Piece, Segments, piece_from_bits, piece_from_runs


class ClassRuns(NamedTuple):
    """What one block holds. A class whose runs are too short to be worth listing has a piece of bits instead."""

    start: int
    numbers: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    noisy: dict[int, Piece]


def only_pieces(start: int, pieces: dict[int, Piece]) -> ClassRuns:
    """The `ClassRuns` of a block in which every class has a piece of bits, and none has runs."""
    none = np.empty(0, np.int64)
    return ClassRuns(start, none, none, none, pieces)


def class_runs(start: int, channel: Any, valid: Any, count: int, rule: LabelRule) -> tuple[ClassRuns, np.ndarray]:
    """The runs of each class in one block on the host, and the values in it that are no class."""
    flat = flatten(channel)
    valid = None if valid is None else flatten(valid)
    starts, lengths, values = find_runs(flat, valid)
    values = values.astype(np.result_type(values.dtype, np.uint8 if values.dtype.kind != "f" else np.float32))
    known = (values >= 0) & (values < count)
    if values.dtype.kind == "f":
        known &= values == np.floor(values)
    strays = values[:0]
    if rule.ignored or not known.all():
        heeded = ~rule.is_ignored(values) if rule.ignored else True
        strays = np.unique(values[~known & heeded])
        known &= heeded
        starts, lengths, values = starts[known], lengths[known], values[known]

    numbers, noisy = values.astype(np.min_scalar_type(count)), {}  # narrow keys get NumPy's radix sort
    if len(numbers) * BITS_PER_RUN > len(flat):
        is_noisy = np.bincount(numbers.astype(np.intp)) * BITS_PER_RUN > len(flat)
        for number in is_noisy.nonzero()[0].tolist():
            mask = flat == number
            noisy[number] = piece_from_bits(start, pack(mask if valid is None else mask & valid))
        if noisy:
            listed = ~is_noisy[numbers]
            numbers, starts, lengths = numbers[listed], starts[listed], lengths[listed]
    return ClassRuns(start, numbers, starts + start, lengths, noisy), strays


def segments_by_class(blocks: Sequence[ClassRuns], count: int, voxels: int) -> list[Segments]:
    """Join the `blocks` of a scan into the segments of each of `count` classes."""
    noisy: dict[int, list[tuple[int, Piece]]] = {}
    for block in blocks:
        for number, piece in block.noisy.items():
            noisy.setdefault(number, []).append((block.start, piece))
    numbers, starts, lengths = (np.concatenate([block[column] for block in blocks]) for column in (1, 2, 3))
    order = numbers.argsort(kind="stable")
    numbers, starts, lengths = numbers[order], starts[order], lengths[order]
    opens = np.ones(len(starts), bool)  # a run that crosses into the next block is one run
    opens[1:] = (numbers[1:] != numbers[:-1]) | (starts[:-1] + lengths[:-1] != starts[1:])
    if not opens.all():
        numbers, starts, lengths = numbers[opens], starts[opens], np.add.reduceat(lengths, opens.nonzero()[0])
    bounds = [0, *np.bincount(numbers.astype(np.intp), minlength=count).cumsum().tolist()]

    def segments(number: int) -> Segments:
        own = slice(bounds[number], bounds[number + 1])
        if number not in noisy:
            return NO_SEGMENTS if own.start == own.stop else Segments.from_runs(starts[own], lengths[own], voxels)
        cuts = starts[own].searchsorted([start for start, _ in noisy[number]])
        between = map(piece_from_runs, np.split(starts[own], cuts), np.split(lengths[own], cuts))
        pieces = [next(between)]
        for (_, piece), after in zip(noisy[number], between):
            pieces += (piece, after)
        return Segments.join(pieces, voxels)

    return list(map(segments, range(count)))
