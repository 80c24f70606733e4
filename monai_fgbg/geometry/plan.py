"""The plan: where each patch lies in its source."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .grid import Shape

Window = tuple[slice, ...]
Note = tuple[tuple[str, Any], ...]  # the entries that a patch adds to its metadata


class Box(NamedTuple):
    """A start and a size per axis. It may reach outside the volume only if the patch is padded."""

    start: tuple[int, ...]
    size: Shape


class Plan(NamedTuple):
    """Patches of a source with the spatial `shape`. Samplers make plans, and `cut` turns them into voxels."""

    shape: Shape
    boxes: tuple[Box, ...]
    notes: tuple[Note, ...]
    channel_boxes: tuple[tuple[Box, ...], ...] = ()  # where each channel of a patch has a box of its own

    def noting(self, name: str, values: Iterable[Any]) -> Plan:
        """This plan with one of `values` in the metadata of each patch."""
        return self._replace(notes=tuple([(*note, (name, value)) for note, value in zip(self.notes, values)]))

    def noted(self, name: str) -> tuple[Any, ...]:
        return tuple([dict(note)[name] for note in self.notes])


def numbered_plan(shape: Shape, boxes: Sequence[Box]) -> Plan:
    """A plan whose patches know their position in it, as those of MONAI's croppers do."""
    return Plan(shape, tuple(boxes), tuple([(("patch_index", number),) for number in range(len(boxes))]))


def window_of(box: Box) -> Window:
    """The slices that cut `box` out of an array."""
    return tuple(map(slice, box.start, map(operator.add, box.start, box.size)))


def all_channels(window: Iterable[slice]) -> Window:
    """The index of a spatial window in a channel-first array."""
    return (slice(None), *window)


def hull_of(windows: Sequence[Window]) -> Window:
    """The smallest window that holds all `windows`."""
    return tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*windows))


def slabs_around(windows: Sequence[Window]) -> list[Window]:
    """Hulls of `windows` that do not overlap on the last axis, in its order."""
    hulls: list[Window] = []
    for window in sorted(windows, key=lambda window: window[-1].start):
        hulls.append(hull_of([hulls.pop(), window]) if hulls and window[-1].start < hulls[-1][-1].stop else window)
    return hulls


def is_inside(box: Box, shape: Shape) -> bool:
    """Whether all of `box` lies in a volume of `shape`."""
    return all(start >= 0 and start + size <= length for start, size, length in zip(*box, shape))


def translations(starts: Sequence[Sequence[int]], rank: int) -> np.ndarray:
    """A stack of matrices for `rank` axes, each a shift by one of `starts`."""
    matrices = _identity(rank).repeat(len(starts), axis=0)
    axes = min(rank, len(starts[0]))
    matrices[:, :axes, rank] = starts if axes == len(starts[0]) else [start[:axes] for start in starts]
    return matrices


@cache
def _identity(rank: int) -> np.ndarray:
    return np.eye(rank + 1)[None]
