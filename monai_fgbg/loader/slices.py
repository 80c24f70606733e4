"""Which slice of a patch a picture shows, and the outlines of its classes there."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..geometry.grid import Grid
from ..geometry.maps import with_rank
from ..geometry.plan import Window

RINGED_SHARE = 0.005  # of a slice; a class that covers less gets a ring
OTHERS = "#d9d9d9"
_COLORS = [6, 4, 0, 2, 8, 18, 16, 12, 10, 7, 5, 1, 3, 9, 19, 17, 13, 11]  # of tab20: the strong ones first, and no gray


class Focus(NamedTuple):
    """The class that a patch is shown for, or 0, and the `voxel` of it that the slice goes through."""

    value: int
    voxel: tuple[int, ...]

    def cut(self, array: np.ndarray) -> np.ndarray:
        """The slice of `array`, whose last axes are those of the patch."""
        return array[..., self.voxel[2]] if len(self.voxel) == 3 else array

    def caption(self, names: Mapping[int, str]) -> str:
        return ", ".join(filter(None, [*(f"slice {at}" for at in self.voxel[2:]), names.get(self.value)]))


def window_of_draw(patch: Grid, case: Grid | None) -> Window:
    """Where in `patch` the voxel lies that a cropper has drawn from `case`.

    That is its center. But a patch is moved inward at a border, so there the voxel may lie anywhere towards that.
    """
    rank, middle = len(patch.shape), (np.array(patch.shape) - 1) / 2
    # For each side and axis, the point just outside the patch.
    beyond = middle + np.multiply.outer([-1, 1], np.diag(middle + 1))
    is_open = np.zeros((2, rank), bool)
    if case is not None and patch.affine is not None and len(case.shape) == rank:
        to_case = np.linalg.pinv(_matrix(case)) @ _matrix(patch)
        points = beyond @ to_case[:-1, :-1].T + to_case[:-1, -1]
        is_open = ((points < -0.5) | (points > np.subtract(case.shape, 0.5))).any(-1)
    return tuple(
        slice(0 if low else (length - 1) // 2, length if high else length // 2 + 1)
        for length, low, high in zip(patch.shape, *is_open)
    )


def _matrix(grid: Grid) -> np.ndarray:
    values = np.eye(4).ravel() if grid.affine is None else np.array(grid.affine)
    return with_rank(values.reshape(math.isqrt(len(values)), -1), len(grid.shape))


def focus_of(classes: np.ndarray, window: Window, shown: Container[int] = ()) -> Focus:
    """The class that lies most wholly in `window`, or else the rarest. Of equal ones, one that is not `shown` yet."""
    totals, near = _counts(classes), _counts(classes[window])
    if not totals:
        return Focus(0, tuple(length // 2 for length in classes.shape))
    value = max(totals, key=lambda own: (near.get(own, 0) / totals[own], own not in shown, -totals[own]))
    mask = classes == value
    window = window if value in near else tuple(slice(0, length) for length in classes.shape)
    if mask.ndim == 3:  # of the slices that have it in the window, the one that has most of it
        areas = mask[..., window[2]].sum((0, 1)) * mask[window].any((0, 1))
        plane = window[2].start + int(areas.argmax())
        window = (*window[:2], slice(plane, plane + 1))
    voxels = np.argwhere(mask[window]) + [axis.start for axis in window]
    return Focus(value, tuple(voxels[np.abs(voxels - np.median(voxels, 0)).sum(1).argmin()].tolist()))


def _counts(classes: np.ndarray) -> dict[int, int]:
    values, counts = np.unique(classes[classes != 0], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist()))


def colors_of(focused: list[int], present: list[int]) -> dict[int, Any]:
    """A color of its own for as many classes as can be told apart, first for the `focused` ones."""
    import matplotlib

    chosen = sorted([*dict.fromkeys(own for own in (*focused, *present) if own)][: len(_COLORS)])
    return dict(zip(chosen, map(tuple, matplotlib.colormaps["tab20"](_COLORS)[:, :3].tolist())))


def draw_outlines(panel: Any, classes: np.ndarray, colors: Mapping[int, Any], focus: Focus, shift: int = 0) -> None:
    """Outline the 2D `classes` on an image whose first axis runs across and begins at `shift`."""
    limits, padded = {"xlim": panel.get_xlim(), "ylim": panel.get_ylim()}, np.pad(classes, 1)
    across, up = (np.arange(-1, length + 1) for length in classes.shape)
    for value in sorted(_counts(classes), key=lambda own: own == focus.value):
        color, width = colors.get(value, OTHERS), 1.8 if value == focus.value else 0.9 if value in colors else 0.4
        # Above 0.5, each line lies a little inside its class, so that both show where two classes touch.
        lines = panel.contour(across + shift, up, (padded == value).T, [0.6], colors=[color], linewidths=width)
        lines.set_label(str(value))
    if focus.value and np.mean(classes == focus.value) < RINGED_SHARE:
        color = colors.get(focus.value, OTHERS)
        panel.plot(focus.voxel[0] + shift, focus.voxel[1], "o", markersize=26, fillstyle="none", color=color)
    panel.set(**limits)


def add_legend(figure: Any, colors: Mapping[int, Any], names: Mapping[int, str], columns: int) -> None:
    """Name the classes that have `colors` below `figure`, if there are any. `names` has all that are outlined."""
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=color, linewidth=3, label=names[value]) for value, color in colors.items()]
    handles += [Line2D([], [], color=OTHERS, linewidth=3, label="others")] * (len(names) > len(colors))
    if handles:
        figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
