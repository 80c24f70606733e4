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
from ..rules.voxels import Content
from ..runtime.history import HISTORY
from ..volumes.inspection import voxels_of_source

PREVIEWED_PATCHES, COLUMNS, MAX_CHANNELS, MAX_CLASSES, _MAX_LEGEND = 12, 6, 4, 256, 24
_COLORS = [6, 4, 0, 2, 8, 18, 16, 12, 10, 7, 5, 1, 3, 9, 19, 17, 13, 11]  # of tab20: the strong ones first, and no gray


class Shown(NamedTuple):
    """One patch. Its arrays are channel-first, and its `history` has the case and then the steps that fired."""

    image: np.ndarray
    label: np.ndarray | None
    history: Sequence[str]
    spacing: Sequence[float]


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
    history = sample.get(HISTORY, ("",)) if isinstance(sample, Mapping) else ("",)
    return Shown(image, label if label is None or label.shape[1:] == image.shape[1:] else None, history, spacing)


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
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    labels = [own.label for own in patches if own.label is not None]
    is_one_hot = all(len(own) > 1 and (own.sum(0) <= 1.001).all() and own[0].any() for own in labels)
    slices = [_slice_of(own, is_one_hot) for own in patches]
    is_rgb = all(own.image.shape[0] == 3 and own.image.ndim == 3 for own in patches)
    count = min(MAX_CHANNELS, *(len(own.image) for own in patches))
    groups = [slice(0, 3)] if is_rgb else [slice(at, at + 1) for at in range(count)]
    windows = [gray_window(np.concatenate([image[own].ravel() for image, _, _ in slices])) for own in groups]
    columns = min(max(COLUMNS // len(groups), 2), len(patches))
    rows = math.ceil(len(patches) / columns)
    size = max(2.3 * columns * len(groups), 5), 2.9 * rows + 0.4
    figure, palette = Figure(figsize=size, layout="constrained"), matplotlib.colormaps["tab20"](_COLORS)[:, :3]
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for panel in panels:
        panel.set_axis_off()
    for panel, patch, (image, classes, place) in zip(panels, patches, slices):
        scaled = [((image[own] - low) / (high - low)).clip(0, 1) for own, (low, high) in zip(groups, windows)]
        gray = np.concatenate([np.broadcast_to(np.nan_to_num(own), (3, *own.shape[1:])) for own in scaled], 1).T
        colors = np.concatenate([palette[(classes.T - 1) % len(palette)], 0.4 * (classes.T != 0)[..., None]], -1)
        # A picture has its first row on top. A scan has its second axis upward, as in the command `sample`.
        style = {"origin": "upper" if patch.image.ndim == 3 else "lower", "interpolation": "nearest"}
        aspect = patch.spacing[1] / patch.spacing[0] if len(patch.spacing) > 1 and patch.spacing[0] else 1
        panel.imshow(gray, aspect=aspect, **style)
        panel.imshow(np.tile(colors, (1, len(groups), 1)), aspect=aspect, **style)
        case, *steps = (own.encode(errors="backslashreplace").decode() for own in patch.history)
        lines = [f"{case}{place}", ", ".join(steps) or "no random step fired"]
        title = "\n".join(textwrap.fill(line, 34 * len(groups)) for line in lines)
        panel.set_title(title, fontsize=8, parse_math=False)
    if present := sorted({own for _, classes, _ in slices for own in np.unique(classes).tolist()} - {0}):
        kind, first = ("class", 0) if len(labels[0]) == 1 else ("channel", 0 if is_one_hot else 1)
        handles = [Patch(color=palette[(own - 1) % len(palette)], label=f"{kind} {own - first}") for own in present]
        figure.legend(
            handles=handles[:_MAX_LEGEND], loc="outside lower center", ncols=min(2 * columns, 8), frameon=False
        )
    vars(figure)["_repr_png_"] = partial(_png, figure)  # a notebook then shows it without pyplot
    return figure


def _slice_of(patch: Shown, is_one_hot: bool) -> tuple[np.ndarray, np.ndarray, str]:
    """The image and the classes of the middle plane, unless that misses the label, and words for its place."""
    label, image = patch.label, patch.image
    if label is None:
        classes = np.zeros(image.shape[1:], int)
    elif len(label) == 1 or is_one_hot:
        classes = label[0].astype(int) if len(label) == 1 else label.argmax(0)
    else:  # of overlapping channels, the one with the fewest voxels lies on top
        classes = np.zeros(image.shape[1:], int)
        for channel in np.argsort(-(label > 0.5).reshape(len(label), -1).sum(1)):
            classes[label[channel] > 0.5] = channel + 1
    if image.ndim == 3:
        return image, classes, ""
    counts, plane = np.count_nonzero(classes, (0, 1)), image.shape[3] // 2
    plane = int(counts.argmax()) if counts.any() and not counts[plane] else plane
    return image[..., plane], classes[..., plane], f", slice {plane}"


def _png(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=80)
    return buffer.getvalue()
