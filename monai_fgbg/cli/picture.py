"""The overview of a sampling run: where the centers fell, and each patch with its label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.optional import import_extra
from ..loader.preview import gray_window

MAX_PATCHES = 48
MAX_OVERVIEW_VOXELS = {2: 1 << 22, 3: 1 << 27}
COLUMNS = 6
ON_LABEL, OFF_LABEL, LABEL = "#ff9d00", "#35b8ff", (1.0, 0.15, 0.25)


class Overview(NamedTuple):
    """Every `step`-th voxel of a scan."""

    image: np.ndarray
    foreground: np.ndarray
    step: int


def overview_step(shape: Sequence[int]) -> int:
    """The step between the voxels that an `Overview` shows. A slide is far larger than its picture, and than memory."""
    return math.ceil((math.prod(shape) / MAX_OVERVIEW_VOXELS[len(shape)]) ** (1 / len(shape)))


def draw_overview(
    overview: Overview,
    centers: np.ndarray,
    patches: Sequence[tuple[np.ndarray, np.ndarray]],
    spacing: Sequence[float],
    title: str,
) -> Any:
    """A matplotlib figure. Arrays are 2D or 3D with no channel axis; `patches` pairs each image with its foreground."""
    figure_type = import_extra("matplotlib.figure", "cli", "The picture").Figure
    image, foreground, step = overview
    centers = centers // step
    shown = patches[:MAX_PATCHES]
    rows = math.ceil(len(shown) / COLUMNS)
    figure = figure_type(figsize=(13, 5 + 2.4 * rows), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(4.6, 2.4 * rows))
    title = title.encode(errors="backslashreplace").decode() + (f", thinned {step} times" if step > 1 else "")
    top.suptitle(f"{title}\nlabel in red; centers in orange on the label and in blue off it", parse_math=False)
    inside = ((centers >= 0) & (centers < image.shape)).all(axis=1)
    on_label = inside & foreground[tuple(np.clip(centers, 0, np.subtract(image.shape, 1)).T)]
    colors = [ON_LABEL if on_label[number] else OFF_LABEL for number in range(len(centers))]

    views = [(0, 1)] if image.ndim == 2 else [(0, 1), (0, 2), (1, 2)]
    for panel, (across, up) in zip(top.subplots(1, len(views), squeeze=False)[0], views):
        hidden = tuple(axis for axis in range(image.ndim) if axis not in (across, up))
        projection = np.nan_to_num(image.mean(axis=hidden, dtype=np.float32))
        _show(panel, projection, foreground.any(axis=hidden), gray_window(projection), spacing[up] / spacing[across])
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
    for number, (panel, (voxels, mask)) in enumerate(zip(panels, shown)):
        caption = f"{number}: {int(mask.sum()):,} labeled"
        if voxels.ndim == 3:
            plane = mask.shape[2] // 2
            if mask.any() and not mask[..., plane].any():
                plane = int(mask.sum(axis=(0, 1)).argmax())
            voxels, mask, caption = voxels[..., plane], mask[..., plane], f"{caption}, slice {plane}"
        _show(panel, voxels, mask, window, spacing[1] / spacing[0])
        panel.set_title(caption, fontsize=9)
    return figure


def _show(panel: Any, plane: np.ndarray, mask: Any, window: tuple[float, float], aspect: float) -> None:
    style = {"origin": "lower", "aspect": aspect, "interpolation": "nearest"}
    panel.imshow(plane.T.astype(np.float32), cmap="gray", vmin=window[0], vmax=window[1], **style)
    panel.imshow(mask.T[..., None] * np.array([*LABEL, 0.35]), **style)
