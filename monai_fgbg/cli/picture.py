"""The overview of a sampling run: where the centers fell, and each patch with its label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.optional import import_extra
from ..geometry.plan import Window
from ..loader.preview import gray_window
from ..loader.slices import Focus, add_legend, colors_of, draw_outlines, focus_of

MAX_PATCHES = 48
MAX_OVERVIEW_VOXELS = {2: 1 << 22, 3: 1 << 27}
COLUMNS = 6
ON_LABEL, OFF_LABEL, LABEL = "#ff9d00", "#35b8ff", "#ff2640"


class Overview(NamedTuple):
    """Every `step`-th voxel of a scan."""

    image: np.ndarray
    classes: np.ndarray
    step: int


class Tile(NamedTuple):
    """One patch, with the class of each voxel of its foreground, and the `window` in which its drawn voxel lies."""

    image: np.ndarray
    classes: np.ndarray
    window: Window


def overview_step(shape: Sequence[int]) -> int:
    """The step between the voxels that an `Overview` shows. A slide is far larger than its picture, and than memory."""
    return math.ceil((math.prod(shape) / MAX_OVERVIEW_VOXELS[len(shape)]) ** (1 / len(shape)))


def draw_overview(
    overview: Overview,
    centers: np.ndarray,
    patches: Sequence[Tile],
    spacing: Sequence[float],
    title: str,
) -> Any:
    """A matplotlib figure. Arrays are 2D or 3D with no channel axis."""
    figure_type = import_extra("matplotlib.figure", "cli", "The picture").Figure
    image, foreground, step = overview.image, overview.classes != 0, overview.step
    centers = centers // step
    shown = patches[:MAX_PATCHES]
    rows = math.ceil(len(shown) / COLUMNS)
    figure = figure_type(figsize=(13, 5 + 2.6 * rows), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(4.6, 2.6 * rows))
    title = title.encode(errors="backslashreplace").decode() + (f", thinned {step} times" if step > 1 else "")
    top.suptitle(f"{title}\nforeground in red; centers in orange on it and in blue off it", parse_math=False)
    inside = ((centers >= 0) & (centers < image.shape)).all(axis=1)
    on_label = inside & foreground[tuple(np.clip(centers, 0, np.subtract(image.shape, 1)).T)]
    colors = [ON_LABEL if on_label[number] else OFF_LABEL for number in range(len(centers))]

    views = [(0, 1)] if image.ndim == 2 else [(0, 1), (0, 2), (1, 2)]
    for panel, (across, up) in zip(top.subplots(1, len(views), squeeze=False)[0], views):
        hidden = tuple(axis for axis in range(image.ndim) if axis not in (across, up))
        projection = np.nan_to_num(image.mean(axis=hidden, dtype=np.float32))
        _show(panel, projection, gray_window(projection), spacing[up] / spacing[across])
        draw_outlines(panel, foreground.any(axis=hidden).astype(np.int32), {1: LABEL}, Focus(0, ()))
        limits = panel.get_xlim(), panel.get_ylim()
        panel.scatter(centers[:, across], centers[:, up], c=colors, s=40, edgecolors="black")
        for number, center in enumerate(centers[:MAX_PATCHES]):
            panel.annotate(number, center[[across, up]], (4, 4), textcoords="offset points", color=colors[number])
        panel.set(xlabel=f"axis {across}", ylabel=f"axis {up}", xlim=limits[0], ylim=limits[1])

    if len(shown) < len(patches):
        bottom.suptitle(f"the first {len(shown)} of {len(patches)} patches")
    panels = bottom.subplots(rows, COLUMNS, squeeze=False).ravel()
    window = gray_window(image)
    if foreground.any():  # air and bone would otherwise leave soft tissue one shade of gray
        low, high = gray_window(image[foreground])
        window = max(window[0], low - 2 * (high - low)), min(max(window[1], high), high + 2 * (high - low))
    for panel in panels:
        panel.set_axis_off()
    focuses: list[Focus] = []
    for tile in shown:
        focuses.append(focus_of(tile.classes, tile.window, {focus.value for focus in focuses}))
    slices = [focus.cut(tile.classes) for tile, focus in zip(shown, focuses)]
    names = {value: f"class {value}" for value in np.unique(slices).tolist() if value}
    palette = colors_of([focus.value for focus in focuses], list(names))
    for number, (panel, tile, focus, classes) in enumerate(zip(panels, shown, focuses, slices)):
        _show(panel, focus.cut(tile.image), window, spacing[1] / spacing[0])
        draw_outlines(panel, classes, palette, focus)
        panel.set_title(f"{number}: {np.count_nonzero(tile.classes):,} labeled\n{focus.caption(names)}", fontsize=9)
    add_legend(figure, palette, names, 10)
    return figure


def _show(panel: Any, plane: np.ndarray, window: tuple[float, float], aspect: float) -> None:
    style = {"origin": "lower", "aspect": aspect, "interpolation": "nearest"}
    panel.imshow(plane.T.astype(np.float32), cmap="gray", vmin=window[0], vmax=window[1], **style)
