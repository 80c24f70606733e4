"""The picture of `PatchLoader.preview`, and the classes that patches hold."""

from __future__ import annotations

import io
import math
import textwrap
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import plain
from .._core.optional import import_extra
from ..geometry.plan import Window
from ..rules.voxels import Content
from ..runtime.history import HISTORY
from ..volumes.inspection import voxels_of_source
from ..volumes.sources import grid_of
from .case_names import Origin
from .slices import Focus, add_legend, colors_of, draw_outlines, focus_of, window_of_draw

PREVIEWED_PATCHES, COLUMNS, MAX_CHANNELS, MAX_CLASSES = 12, 6, 4, 256


class Shown(NamedTuple):
    """One patch, with channel-first arrays, the random `steps` that fired, and the `window` of its drawn voxel."""

    image: np.ndarray
    label: np.ndarray | None
    case: str
    steps: Sequence[str]
    spacing: Sequence[float]
    window: Window


class _Slice(NamedTuple):
    """What one panel shows of a patch."""

    image: np.ndarray
    classes: np.ndarray
    focus: Focus


def _label_key_of(sample: Any, named: Collection[Hashable]) -> Hashable | None:
    """The key of the label: one that a cropper has `named`, or else the last after the image that holds a label."""
    arrays = _arrays(sample)
    labels = (key for key in [*arrays][:0:-1] if voxels_of_source(key, arrays[key]).content is not Content.IMAGE)
    return next((key for key in arrays if key in named), next(labels, None))


def _arrays(sample: Any) -> dict[Hashable, Any]:
    values = sample if isinstance(sample, Mapping) else {"image": sample}
    arrays = {key: own for key, own in values.items() if isinstance(own, (np.ndarray, torch.Tensor))}
    return {key: own for key, own in arrays.items() if own.ndim in (3, 4) and 0 not in own.shape}


def _as_floats(array: Any) -> np.ndarray:
    return (
        np.asarray(array, np.float32) if isinstance(array, np.ndarray) else plain(array).detach().cpu().float().numpy()
    )


def _shown(sample: Any, named: Collection[Hashable]) -> Shown:
    """The images of `sample` that have one size become the channels of one. A label that is no classes is one too."""
    arrays, key = _arrays(sample), _label_key_of(sample, named)
    if not arrays:
        raise ValueError("There is nothing to show: no key of the patches has a channel axis and 2 or 3 spatial axes.")
    label = None if key is None else _as_floats(arrays[key])
    if label is not None and (len(label) > 1 or _classes_in(label) is not None) and len(arrays) > 1:
        del arrays[key]
    else:
        label = None
    first = next(iter(arrays.values()))
    image = np.concatenate([_as_floats(own) for own in arrays.values() if own.shape[1:] == first.shape[1:]])
    spacing = np.linalg.norm(np.asarray(getattr(first, "affine", np.eye(4)))[:-1, :-1], axis=0).tolist()
    origin, *steps = (sample.get(HISTORY) if isinstance(sample, Mapping) else None) or [None]
    if not isinstance(origin, Origin):  # the dataset has made the patches itself
        origin, steps = Origin("", None), [*filter(None, [origin]), *steps]
    label = label if label is None or label.shape[1:] == image.shape[1:] else None
    return Shown(image, label, origin.title, steps, spacing, window_of_draw(grid_of(first, "image"), origin.grid))


def _classes_in(label: np.ndarray) -> list[int] | None:
    """The values of a `label` with one channel, or else its channels that are set. None if they are no classes."""
    if len(label) > 1:
        return np.flatnonzero(label.reshape(len(label), -1).max(1) > 0.5).tolist()
    flat = label.ravel()
    values = np.unique(np.append(flat[:-1][flat[1:] != flat[:-1]], flat[-1]))
    return (
        values.astype(int).tolist() if len(values) <= MAX_CLASSES and np.array_equal(values, values.round()) else None
    )


def class_shares(samples: Sequence[Any], named: Collection[Hashable]) -> Counter[tuple[str, int]] | None:
    """How many of `samples` hold each class or channel. It is None unless all have a label of classes."""
    counts = Counter[tuple[str, int]]()
    for sample in samples:
        if (key := _label_key_of(sample, named)) is None or (
            found := _classes_in(label := _as_floats(sample[key]))
        ) is None:
            return None
        counts.update(("class" if len(label) == 1 else "channel", own) for own in found)
    return counts


def gray_window(values: np.ndarray) -> tuple[float, float]:
    """Gray levels from the bulk of `values`."""
    some = values.ravel()[:: max(values.size // 200_000, 1)].astype(np.float64)
    some = some[np.isfinite(some)]
    low, high = np.percentile(some, (0.5, 99.5)) if len(some) else (0.0, 0.0)
    if low == high:
        return min(low, 0.0), max(high, 1.0)
    return low, high


def figure_of(batches: Iterable[Sequence[Any]], label_keys: Collection[Hashable]) -> Any:
    """A Matplotlib figure with up to a row of samples from each of the first few `batches`."""
    import_extra("matplotlib", "cli", "PatchLoader.preview")
    patches = []
    for count, samples in enumerate(batches, 1):
        chosen = np.linspace(0, len(samples) - 1, min(len(samples), COLUMNS)).round().astype(int)
        patches += [_shown(samples[at], label_keys) for at in chosen]
        if count >= 3 and len(patches) >= PREVIEWED_PATCHES:
            break
    return _drawn(patches)


def _drawn(patches: Sequence[Shown]) -> Any:
    """All panels share their gray levels, so that a shift of intensities shows."""
    from matplotlib.figure import Figure

    labels = [patch.label for patch in patches if patch.label is not None]
    is_one_hot = all(len(label) > 1 and (label.sum(0) <= 1.001).all() and label[0].any() for label in labels)
    slices: list[_Slice] = []
    for patch in patches:
        slices.append(_slice_of(patch, is_one_hot, {each.focus.value for each in slices}))
    present = sorted({value for each in slices for value in np.unique(each.classes).tolist()} - {0})
    kind, first = ("channel", 0 if is_one_hot else 1) if labels and len(labels[0]) > 1 else ("class", 0)
    names = {value: f"{kind} {value - first}" for value in present}
    colors = colors_of([each.focus.value for each in slices], present)

    is_rgb = all(patch.image.shape[0] == 3 and patch.image.ndim == 3 for patch in patches)
    count = min(MAX_CHANNELS, *(len(patch.image) for patch in patches))
    groups = [slice(0, 3)] if is_rgb else [slice(at, at + 1) for at in range(count)]
    windows = [gray_window(np.concatenate([each.image[group].ravel() for each in slices])) for group in groups]
    columns = min(max(COLUMNS // len(groups), 2), len(patches))
    rows = math.ceil(len(patches) / columns)
    figure = Figure(figsize=(max(2.3 * columns * len(groups), 5), 3.1 * rows + 0.7), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for panel in panels:
        panel.set_axis_off()
    for panel, patch, (image, classes, focus) in zip(panels, patches, slices):
        scaled = [((image[group] - low) / (high - low)).clip(0, 1) for group, (low, high) in zip(groups, windows)]
        gray = np.concatenate([np.broadcast_to(np.nan_to_num(own), (3, *own.shape[1:])) for own in scaled], 1).T
        aspect = patch.spacing[1] / patch.spacing[0] if len(patch.spacing) > 1 and patch.spacing[0] else 1
        # A picture has its first row on top. A scan has its second axis upward, as in the command `sample`.
        panel.imshow(gray, aspect=aspect, origin="upper" if patch.image.ndim == 3 else "lower", interpolation="nearest")
        for number in range(len(groups)):
            draw_outlines(panel, classes, colors, focus, number * len(classes))
        lines = [patch.case, focus.caption(names), ", ".join(patch.steps) or "no random step fired"]
        title = "\n".join(textwrap.fill(line, 34 * len(groups)) for line in lines if line)
        panel.set_title(title.encode(errors="backslashreplace").decode(), fontsize=8, parse_math=False)
    add_legend(figure, colors, names, min(2 * columns, 10))
    vars(figure)["_repr_png_"] = partial(_png, figure)  # a notebook then shows it without pyplot
    return figure


def _slice_of(patch: Shown, is_one_hot: bool, shown: Collection[int]) -> _Slice:
    """Earlier slices have `shown` these classes."""
    label, image = patch.label, patch.image
    classes = np.zeros(image.shape[1:], np.int32)
    if label is not None and (len(label) == 1 or is_one_hot):
        classes[...] = label[0] if len(label) == 1 else label.argmax(0)
    elif label is not None:  # of overlapping channels, the one with the fewest voxels lies on top
        for channel in np.argsort(-(label > 0.5).reshape(len(label), -1).sum(1)):
            classes[label[channel] > 0.5] = channel + 1
    focus = focus_of(classes, patch.window, shown)
    return _Slice(focus.cut(image), focus.cut(classes), focus)


def _png(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=80)
    return buffer.getvalue()
