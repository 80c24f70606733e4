"""The argmax of scores, taken as early as the values allow, so that later actions move one channel of labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._core.compiled import flat_view, has_numba, import_kernels
from .._core.threads import map_in_threads
from ..arrays.actions import Action, Warp
from ..arrays.renderer import source_window, values_of
from ..arrays.views import FusionBarrier, whole
from ..geometry.maps import shift_map
from ..geometry.plan import Window
from ..kernels.job import BORDER, NEAREST
from ..ops.resizing import Resample
from .scores import Activation, Scores, slab_windows, slabs, view_of

_SOFTMAX = Activation(True, torch.float32)
_THREADS = 4  # each holds a slab of all classes


def argmax(scores: Scores) -> Scores:
    """The class with the highest of `scores` at each voxel, as one channel.

    Crops, flips and nearest neighbor only pick voxels, and a pad adds zeros, where the first class wins in any case.
    """
    count = max((at for at, action in enumerate(scores.spatial, 1) if _blends(action)), default=0)
    blended = scores._replace(spatial=scores.spatial[:count])
    if not count:
        blended = blended._replace(before=(), after=(*scores.before, *scores.after))
    return Scores(scores.header, winners(blended), scores.device, spatial=scores.spatial[count:])


def _blends(action: Action) -> bool:
    return isinstance(action, Warp) or (isinstance(action, Resample) and action.mode != NEAREST)


def winners(scores: Scores, rounds_to_half: bool = False) -> torch.Tensor:
    """The argmax after all actions of `scores`. If a last warp `rounds_to_half`, it has the ties of float16."""
    classes, warp = len(scores.source), scores.spatial[-1] if scores.spatial else None
    dtype = torch.uint8 if classes < 256 else torch.int16 if classes < 1 << 15 else torch.int32
    on_kernels = scores.source.is_cpu and has_numba()
    # A softmax keeps the order of the scores, so the kernels leave it out.
    after_softmax = on_kernels and scores.after[-1:] == (_SOFTMAX,)
    scores = scores._replace(after=scores.after[:-1]) if after_softmax else scores
    if on_kernels and isinstance(warp, Warp) and warp.padding == BORDER and not scores.after:
        out = torch.empty(1, *warp.size, dtype=dtype, device="cpu")
        given = scores._replace(spatial=scores.spatial[:-1])
        _warp(given, warp, after_softmax, 11 if rounds_to_half else 24, out.numpy()[0])
        return out
    size = warp.size if isinstance(warp, Warp) else view_of(scores._replace(before=())).size
    out = torch.empty(1, *size, dtype=dtype, device=scores.source.device)

    def find(planes: slice, values: torch.Tensor) -> None:
        if on_kernels:
            block = _as_block(values if values.dtype is torch.float64 else values.float())
            _kernels().find_winners(*block, after_softmax, False, out.numpy()[0, planes].reshape(-1))
        else:
            out[0, planes] = values.max(0).indices

    if on_kernels and not (scores.spatial or scores.after):  # the slabs are views, which threads can take side by side
        map_in_threads(lambda slab: find(*slab), list(slabs(scores)))
    else:
        for slab in slabs(scores):
            find(*slab)
    return out


def _kernels() -> Any:
    return import_kernels("monai_fgbg.kernels.backends.numba.winners")


def _as_block(values: Any) -> tuple[np.ndarray, int, int]:
    """The first three arguments of each kernel."""
    values = np.asarray(values)
    flat, _, steps = flat_view(values if values[0].flags.c_contiguous and values.strides[0] > 0 else values.copy())
    return flat, steps[0], len(values)


def _warp(scores: Scores, warp: Warp, after_softmax: bool, digits: int, out: np.ndarray) -> None:
    """Fill `out` with the argmax of `scores` after the linear `warp`, whose result has so many binary `digits`."""
    assert warp.matrix is not None
    # The classes that win are the same before a softmax, so it is needed only where scores are blended.
    defers_softmax = scores.before == (_SOFTMAX,) and not any(map(_blends, scores.spatial))
    given = view_of(scores._replace(before=()) if defers_softmax else scores)
    warped = given.then(FusionBarrier()).moved(warp.matrix, warp.size)._replace(linear=True)

    def work(window: Window) -> None:
        part = warped.within(window)
        box = (source_window(part)[0], *whole(given.size[1:]))
        values: Any = values_of(given.within(box))
        values = values.float().numpy() if isinstance(values, torch.Tensor) else values
        block = _as_block(values if values.dtype == np.float64 else values.astype(np.float32, copy=False))
        matrix, shape, target = shift_map([-axis.start for axis in box]) @ part.matrix, values.shape[1:], out[window]
        if len(shape) == 2:  # a volume of one plane
            matrix, shape, target = np.pad(matrix, ((1, 0), (1, 0))), (1, *shape), target[None]
        best, agreed = np.empty(shape, out.dtype), np.empty(shape, out.dtype)
        _kernels().find_winners(*block, False, True, best.reshape(-1))
        _kernels().find_agreement(best, given.channels, agreed)
        if defers_softmax:
            block = _as_block(_softmax_at_corners(values.reshape(len(values), -1), agreed == given.channels))
        _kernels().warp_winners(*block, after_softmax, digits, agreed, _without_noise(matrix), target)

    # A slab of the result is sized by what it reads, since only that has all classes.
    reading = warped._replace(size=(warp.size[0], *given.size[1:]))
    scale = max(8 * warp.size[0] // given.size[0], 1)
    windows = [(window[0], *whole(warp.size[1:])) for window in slab_windows(reading, torch.device("cpu"), scale)]
    map_in_threads(work, windows, _THREADS)


def _softmax_at_corners(logits: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The softmax of `logits`, which are classes by voxels, at only the eight corners of the true `cells`."""
    corners = cells.copy()
    for axis in range(3):
        planes = np.moveaxis(corners, axis, 0)
        planes[1:] |= planes[:-1]
    places, result = np.flatnonzero(corners), np.empty(logits.shape, np.float32)
    taken = logits.take(places, 1)
    # A pad after the softmax adds zeros. Where the logits themselves are all zero, the classes tie either way.
    for row, values in zip(result, _SOFTMAX(torch.from_numpy(taken)).numpy() * taken.any(0)):
        row[places] = values
    return result


def _without_noise(matrix: np.ndarray) -> np.ndarray:
    """The kernel saves work on each exact zero, and solving for the matrix of a tilted scan leaves next to none."""
    return np.where(np.abs(matrix) < 1e-12, 0, matrix)
