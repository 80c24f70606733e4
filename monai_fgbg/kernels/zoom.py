"""SciPy's ``zoom(grid_mode=True, mode="nearest")`` of whole volumes, with which nnU-Net resamples. It needs Numba.

Each function fills `out` from a `volume` with three axes, whose values are finite and fit into float32. Along a
`picked` axis the nearest slice is taken, and nothing is blended.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from .._core.compiled import import_kernels
from .._core.threads import map_in_threads

_PLANES = 4  # that a thread fills at a time
_COLUMNS = 1 << 14  # likewise


def _kernels() -> Any:
    return import_kernels(f"{__package__}.backends.numba.zoom")


def _places(old: int, new: int) -> np.ndarray:
    """Where the centers of `new` voxels lie among `old` ones of the same extent."""
    return (np.arange(new) + 0.5) * (old / new) - 0.5


def _nearest(old: int, new: int) -> np.ndarray:
    return np.floor(_places(old, new).clip(0, old - 1) + 0.5).astype(np.intp)


def zoom_cubic(volume: np.ndarray, out: np.ndarray, picked: int | None) -> None:
    """By a cubic spline, to float32 rounding. It is clipped to the range of the volume, or of each picked slice.

    The spline is separable, so the axes take turns, and only the last needs more than one plane at a time.
    """
    if picked is not None:
        volume, out = np.moveaxis(volume, picked, 0), np.moveaxis(out, picked, 0)
    kernels = _kernels()
    across, down, along = map(_spline_taps, volume.shape, out.shape)

    def zoomed(lines: np.ndarray, taps: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        if len(lines) == len(taps[0]):
            return lines
        kernels.spline(lines, *taps, 0, lines.shape[1], result := np.empty((len(taps[0]), lines.shape[1]), np.float32))
        return result

    def zoomed_plane(at: int) -> tuple[np.ndarray, float, float]:
        plane = np.require(volume[at], np.float32, ["C", "W"])
        return kernels.transposed(zoomed(kernels.transposed(zoomed(plane, down)), along)), plane.min(), plane.max()

    if picked is not None:
        nearest = _nearest(len(volume), len(out))

        def fill_copies(at: int) -> None:
            out[nearest == at] = np.clip(*zoomed_plane(at))

        map_in_threads(fill_copies, np.unique(nearest).tolist())
        return

    planes = np.empty((len(volume), out[0].size), np.float32)

    def fill_plane(at: int) -> tuple[float, float]:
        plane, low, high = zoomed_plane(at)
        planes[at] = plane.reshape(-1)
        return low, high

    ranges = np.array(map_in_threads(fill_plane, range(len(volume))))
    if len(volume) == len(out):
        result = planes
    else:
        is_in_place = out.dtype == np.float32 and out.flags.c_contiguous
        result = (out if is_in_place else np.empty(out.shape, np.float32)).reshape(len(out), -1)
        starts = range(0, out[0].size, _COLUMNS)
        map_in_threads(lambda at: kernels.spline(planes, *across, at, min(at + _COLUMNS, out[0].size), result), starts)
    np.clip(result.reshape(out.shape), ranges.min(), ranges.max(), out)


def _spline_taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new voxel, the first of its four coefficients and their weights. Two lie before the first voxel."""
    places = _places(old, new)
    low = np.floor(places)
    after, before = places - low, 1 - (places - low)
    weights = before**3, 3 * after**3 - 6 * after**2 + 4, 3 * before**3 - 6 * before**2 + 4, after**3
    return low.astype(np.intp) + 1, np.stack(weights, 1) / 6


def zoom_linear(volume: np.ndarray, out: np.ndarray, picked: Collection[int]) -> None:
    """By linear weights. The sums are SciPy's in float64, and are rounded once to the float16 or float32 of `out`."""
    source = torch.from_numpy(np.require(volume, None, ["C", "W"])).float().numpy()  # torch converts float16 far faster
    (neighbors, weights), *in_plane = _linear_taps(volume, out, picked)

    def fill(at: int) -> None:
        planes = slice(at, at + _PLANES)
        result = np.empty(out[planes].shape, np.float32)
        _kernels().blend(source, (neighbors[planes], weights[planes]), *in_plane, out.dtype == np.float16, result)
        torch.from_numpy(out[planes]).copy_(torch.from_numpy(result))

    map_in_threads(fill, range(0, len(out), _PLANES))


def zoom_labels(volume: np.ndarray, out: np.ndarray, picked: Collection[int], needs_half: bool) -> None:
    """Give each voxel the label whose mask has the largest linear weight there, with the rounding of SciPy's sums.

    A tie goes to the nearest voxel's label, or else to the lowest. But if a label `needs_half` of the weight, the
    highest that has it wins, and 0 if none does.
    """
    source = np.require(volume, np.float32, ["C", "W"])
    (neighbors, weights), *in_plane = _linear_taps(volume, out, picked)

    def fill(at: int) -> None:
        planes = slice(at, at + _PLANES)
        result = np.empty(out[planes].shape, np.float32)
        _kernels().vote(source, (neighbors[planes], weights[planes]), *in_plane, needs_half, result)
        out[planes] = result

    map_in_threads(fill, range(0, len(out), _PLANES))


def _linear_taps(volume: np.ndarray, out: np.ndarray, picked: Collection[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each axis: the lower, the upper and the nearest neighbor of each new voxel, and the weights of the two."""
    taps = []
    for axis, (old, new) in enumerate(zip(volume.shape, out.shape)):
        nearest = _nearest(old, new)
        places = nearest.astype(float) if axis in picked else _places(old, new)
        low = np.floor(places)
        weight = 1 - (places - low)
        neighbors = np.stack([low, np.ceil(places), nearest], 1).clip(0, old - 1).astype(np.uintp)
        taps.append((neighbors, np.stack([weight, 1 - weight], 1)))
    return taps
