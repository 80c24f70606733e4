"""The class with the highest score at each voxel, also after a linear warp of the scores that is never made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from .._core.arrays import numpy_if_on_host
from .._core.compiled import flat_view, has_numba, import_kernels, is_compilable
from .._core.threads import map_in_threads
from .coded import parts_of

FLOAT32_DIGITS, FLOAT16_DIGITS = 24, 11
_SCATTERED_VOXELS = {"cpu": 1 << 17, "cuda": 1 << 25}  # at a time, as int64


def has_kernels_for(device: torch.device) -> bool:
    """Whether `warp_winners` can work on that device, and `find_winners` can leave out a softmax."""
    return device.type == "cpu" and has_numba()


def find_winners(scores: torch.Tensor, after_softmax: bool, out: torch.Tensor) -> None:
    """Fill the contiguous `out` with the argmax of channel-first `scores`, as it is `after_softmax` or not."""
    if not (scores.is_floating_point() and has_kernels_for(scores.device)):
        scores = scores.float().softmax(0) if after_softmax else scores
        out.copy_(scores.max(0).indices)
        return
    _kernels().find_winners(*_as_block(scores), after_softmax, False, out.numpy().reshape(-1))


def warp_winners(
    scores: torch.Tensor,
    matrix: np.ndarray,
    out: np.ndarray,
    before: Callable[[torch.Tensor], torch.Tensor] | None = None,
    after_softmax: bool = False,
    digits: int = FLOAT32_DIGITS,
) -> None:
    """Fill `out` with the argmax of `scores` after a linear warp by `matrix` that pads with the border.

    The blended scores are rounded to so many binary `digits`. `before` is a change of the scores before the warp that
    keeps their order, such as a softmax. It is worked out only where classes meet, since only there are they blended.
    """
    shape, classes = tuple(scores.shape[1:]), len(scores)
    if len(shape) == 2:  # a volume of one plane
        matrix, shape, out = np.pad(matrix, ((1, 0), (1, 0))), (1, *shape), out[None]
    block, best, agreed = _as_block(scores), np.empty(shape, out.dtype), np.empty(shape, out.dtype)
    _kernels().find_winners(*block, False, True, best.reshape(-1))
    _kernels().find_agreement(best, classes, agreed)
    if before is not None:
        block = _as_block(_at_corners(before, scores.numpy().reshape(classes, -1), agreed == classes))
    # The kernel saves work on each exact zero, and solving for the matrix of a tilted scan leaves next to none.
    matrix = np.where(np.abs(matrix) < 1e-12, 0, matrix)
    _kernels().warp_winners(*block, after_softmax, digits, agreed, matrix, out)


def mark_classes(labels: torch.Tensor, out: torch.Tensor) -> None:
    """Write the ones of the one-hot encoding of `labels`, all of which are classes, into the contiguous zeros `out`."""
    flat, rows = labels.reshape(-1), out.view(len(out), -1)
    voxels, channels = numpy_if_on_host(flat), numpy_if_on_host(rows)
    if is_compilable(voxels) and is_compilable(channels) and has_numba():
        voxels = flat_view(cast(np.ndarray, voxels))[0]
        map_in_threads(lambda part: _kernels().mark_classes(voxels, *part, channels), parts_of(len(flat)))
        return
    size = _SCATTERED_VOXELS[out.device.type]
    for numbers, columns in zip(flat.split(size), rows.split(size, 1)):
        columns.scatter_(0, numbers.to(out.device).long()[None], 1)


def _kernels() -> Any:
    return import_kernels(f"{__package__}.backends.numba.winners")


def _as_block(scores: torch.Tensor) -> tuple[np.ndarray, int, int]:
    """The first three arguments of each kernel."""
    values = (scores if scores.dtype is torch.float64 else scores.float()).numpy()
    flat, _, steps = flat_view(values if values[0].flags.c_contiguous and values.strides[0] > 0 else values.copy())
    return flat, steps[0], len(values)


def _at_corners(change: Callable[[torch.Tensor], torch.Tensor], scores: np.ndarray, cells: np.ndarray) -> torch.Tensor:
    """The `change` of `scores`, which are classes by voxels, at only the eight corners of the true `cells`."""
    corners = cells.copy()
    for axis in range(3):
        planes = np.moveaxis(corners, axis, 0)
        planes[1:] |= planes[:-1]
    places, result = np.flatnonzero(corners), np.empty(scores.shape, np.float32)
    taken = scores.take(places, 1)
    # A pad after the change adds zeros. Where the scores themselves are all zero, the classes tie either way.
    for row, values in zip(result, change(torch.from_numpy(taken)).numpy() * taken.any(0)):
        row[places] = values
    return torch.from_numpy(result)
