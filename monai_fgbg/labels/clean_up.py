"""Largest components, holes and small objects, for channel-first arrays in 2D or 3D.

Each function returns a new array with the dtype and the order of spatial axes in memory that it was given. All of them
change whole runs, so they only give new values to the runs of their input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from .._core.arrays import memory_order
from .._core.checks import require
from ..kernels.runs import Components, Runs, components, decode, encode

Axes = tuple[int, ...]


def keep_largest_components(
    labels: np.ndarray,
    applied: Sequence[int] | None = None,
    is_one_hot: bool = False,
    independent: bool = True,
    connectivity: int | None = None,
    count: int = 1,
) -> np.ndarray:
    """`labels` with only the `count` largest components of each class in `applied`, which is by default all but 0.

    Unless `independent`, those classes together make the components. Ties fall as in MONAI.
    """
    connectivity = connectivity or labels.ndim - 1
    if is_one_hot and applied is None:
        applied = range(1, len(labels))

    def clear_smaller(runs: Runs, keys: np.ndarray, axes: Axes) -> None:
        found = components(runs, keys, connectivity)
        runs.values[_is_smaller(found, count, lambda ids: _raster_order(runs, found, ids, axes))[found.ids]] = 0

    def change(runs: Runs, axes: Axes) -> None:
        if is_one_hot:
            for channel in _channels(runs, applied or ()):
                clear_smaller(channel, channel.values > 0, axes)
        else:
            keys = _class_keys(runs.values)
            chosen = keys != 0 if applied is None else np.isin(runs.values, applied)
            clear_smaller(runs, keys * chosen if independent else chosen, axes)

    if not is_one_hot or independent:
        return _changed(labels, change)
    union, result = np.zeros_like(labels[:1], bool), labels.copy("K")
    for number in applied or ():
        union |= labels[number] == 1
    removed = np.nonzero(union[0] ^ keep_largest_components(union, None, False, True, connectivity, count)[0])
    for number in applied or ():
        result[number][removed] = 0
    return result


def fill_holes(labels: np.ndarray, applied: Iterable[int] | None = None, connectivity: int | None = None) -> np.ndarray:
    """`labels` with all that a class in `applied` encloses given to that class. Several channels are one-hot.

    In a map, a class takes in the classes that it encloses, so the order counts. It is that of a set, as in MONAI.
    """
    connectivity = connectivity or labels.ndim - 1

    def change(runs: Runs, _: Axes) -> None:
        if len(labels) > 1:
            for channel in _channels(runs, range(1, len(labels)) if applied is None else set(applied) - {0}):
                channel.values[:] = channel.values != 0
                _fill(channel._replace(shape=channel.shape[1:]), 1, connectivity)
            return
        _class_keys(runs.values)
        for value in set(np.unique(runs.values).tolist() if applied is None else applied):
            if value:
                _fill(runs._replace(shape=runs.shape[1:]), value, connectivity)

    return _changed(labels, change)


def remove_small_objects(
    labels: np.ndarray, min_size: float, connectivity: int = 1, independent: bool = True
) -> np.ndarray:
    """`labels` without the components that have fewer than `min_size` voxels.

    If classes are `independent`, each has components of its own. MONAI would remove only whole classes from a map.
    In masks, the channel axis counts as a spatial one, as it does in MONAI.
    """

    def clear_small(runs: Runs, keys: np.ndarray) -> None:
        found = components(runs, keys, connectivity)
        runs.values[(found.sizes < min_size)[found.ids]] = 0

    def change(runs: Runs, _: Axes) -> None:
        low, high = runs.values.min(), runs.values.max()
        require(low >= 0, "its input has negative values or NaN")
        if low == high:  # MONAI leaves it, however small it is
            return
        if not independent:
            clear_small(runs, runs.values > 0)
        elif high <= 1:
            runs.values[:] = runs.values > 0
            clear_small(runs, runs.values > 0)
        else:
            for channel in _channels(runs, range(len(labels))):
                clear_small(channel, _class_keys(channel.values))

    return _changed(labels, change)


def _changed(labels: np.ndarray, change: Callable[[Runs, Axes], None]) -> np.ndarray:
    """`labels` after a `change` of the values of its runs. Those are of ``labels.transpose(axes)``."""
    axes = memory_order(labels, 1)
    change(runs := encode(labels.transpose(axes)), axes)
    return decode(runs).transpose(np.argsort(axes))


def _channels(runs: Runs, numbers: Iterable[int]) -> Iterable[Runs]:
    for number in numbers:
        require(0 <= number < runs.shape[0], f"its input has no channel {number}")
        channel = runs.part(number, number + 1)
        require(channel.values.min() >= 0, "its input has negative values or NaN")
        yield channel


def _class_keys(values: np.ndarray) -> np.ndarray:
    """The class numbers `values` as integers, of one byte if they fit."""
    if values.dtype.kind != "f" and values.itemsize == 1:
        return values
    with np.errstate(invalid="ignore"):
        keys = values.astype(np.uint8 if values.min() >= 0 and values.max() < 256 else np.int64)
    require(np.array_equal(keys, values), "its input has values that are not whole numbers")
    return keys


def _is_smaller(found: Components, count: int, in_raster_order: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Whether each component is not among the `count` largest with its key."""
    is_smaller = np.zeros(len(found.sizes), bool)
    order = found.keys.argsort(kind="stable")
    for ids in np.split(order, np.flatnonzero(np.diff(found.keys[order])) + 1):
        if len(ids) <= count:
            continue
        ranks = np.argpartition(sizes := found.sizes[ids], (-count - 1, -count))
        if sizes[ranks[-count - 1]] == sizes[ranks[-count]]:
            # NumPy's sort is not stable, so a tie falls as in MONAI only if it is given the very same array.
            ids = in_raster_order(ids)
            ranks = np.argsort(np.concatenate([[0], found.sizes[ids]]))[1:] - 1
        is_smaller[ids[ranks[:-count]]] = True
    return is_smaller


def _raster_order(runs: Runs, found: Components, ids: np.ndarray, axes: Axes) -> np.ndarray:
    """The `ids` of all components with one key, as they would be ordered had the array not been transposed."""
    if list(axes) == sorted(axes):
        return ids
    members = np.flatnonzero((found.keys == found.keys[ids[0]])[found.ids])
    starts = np.unravel_index(runs.lengths.cumsum(dtype=np.int64)[members] - runs.lengths[members], runs.shape)
    back = np.argsort(axes)
    positions = np.ravel_multi_index([starts[axis] for axis in back], [runs.shape[axis] for axis in back])
    earliest = np.full(len(ids), positions.max())
    np.minimum.at(earliest, ids.searchsorted(found.ids[members]), positions)
    return ids[earliest.argsort()]


def _fill(runs: Runs, value: float, connectivity: int) -> None:
    """Give `value` to the runs of a picture or a volume from which no path of other values leads to its border."""
    is_wall = runs.values == value
    if not is_wall.any():
        return
    # No hole lies beyond the first and the last plane of the wall, or in them.
    ends = is_wall.argmax(), len(is_wall) - 1 - is_wall[::-1].argmax()
    lines = runs.shape[1] if len(runs.shape) == 3 else 1
    first, last = ((runs.firsts.searchsorted(ends, "right") - 1) // lines).tolist()
    runs = runs.part(first, last + 1)
    found = components(runs, runs.values != value, connectivity)

    rim = np.ones(runs.shape[:-1], bool)
    rim[(slice(1, -1),) * rim.ndim] = False
    on_border = rim.ravel().repeat(np.diff(runs.firsts))
    on_border[runs.firsts[:-1]] = on_border[runs.firsts[1:] - 1] = True
    is_hole = found.sizes > 0
    is_hole[found.ids[on_border]] = False
    if is_hole.any():
        runs.values[is_hole[found.ids]] = value
