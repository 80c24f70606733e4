"""Indices and options that do not work together. A cropper that is given indices does not scan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import to_numpy
from .._core.names import describe
from .._core.warnings import is_check_due, warn_once
from ..index.blocks import readable
from ..index.compact import CompactIndex
from ..index.dense import GRID_ATTRIBUTE
from ..index.masks import PLAIN_RULE, LabelRule, above, threshold_for
from ..index.region_index import RegionIndex
from ..index.voxel_index import is_coarse
from ..volumes.sources import Source, header_of, spatial_shape
from ..volumes.volume import Volume
from .candidates import Candidates

_POSTFIXES = ("_fg_indices", "_bg_indices", "_cls_indices")
_PROBES_IN_MEMORY, _PROBES_IN_A_FILE = 256, 16


class ScanOptions(NamedTuple):
    """What a cropper would scan with. `cap` is ``max_samples_per_class``."""

    threshold: float
    rule: LabelRule
    by_class: bool = False
    cap: int | None = None
    instances: bool = False


def warn_of_unused_indices(transform: Any, sample: Mapping[Any, Any]) -> None:
    """Warn if a sample holds indices, but its cropper was given no index keys and will scan again."""
    if keys := [key for key, value in sample.items() if _holds_indices(key, value)]:
        warn_once(
            transform,
            "unused indices",
            f"The sample with the {describe('label')} holds the indices {keys}, but {type(transform).__name__} does "
            "not use them: it scans the label at every call, by its own rules. Name them in fg_indices_key and "
            "bg_indices_key, or in indices_key.",
        )


def _holds_indices(key: Any, value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    named = isinstance(key, str) and key.endswith(_POSTFIXES) and value is not None
    return named or isinstance(first, CompactIndex) or GRID_ATTRIBUTE in getattr(first, "__dict__", ())


def warn_of_idle_options(
    transform: Any,
    indices: Sequence[Any],
    candidates: Sequence[Candidates],
    label: Source | None,
    image: Source | None,
    options: ScanOptions,
) -> None:
    """Warn if some entries of `indices` are voxels that a scan with `options` would have left out."""
    has_options = image is not None or options.rule is not PLAIN_RULE or options.cap or options.instances
    if not (has_options and label is not None and len(indices) and is_check_due(transform, "idle")):
        return
    idle = []
    if options.cap and any(group.count > options.cap for group in candidates):
        idle.append("max_samples_per_class")
    if options.instances and isinstance(indices[0], RegionIndex):
        idle += ["connected"] * bool((indices[0].region_ids != indices[0].region_classes).any())
    if not is_coarse(indices[0]) and _can_probe(transform, label, image, sum(group.count for group in candidates)):
        by_content = getattr(indices[0], "_patch_size", None) is not None
        idle += _broken_rules(candidates, label, image, options, by_content)
    if idle:
        warn_once(
            transform,
            "idle",
            f"The cropper's {' and '.join(idle)} had no effect: it was given indices for the "
            f"{describe('label', label)}, and they hold voxels that this would leave out. Give the option to the "
            "indexer.",
        )


def _can_probe(transform: Any, label: Source, image: Source | None, entries: int) -> bool:
    shape = spatial_shape(label, "label")
    for data in (label, image):
        if data is not None and (spatial_shape(data, "image") != shape or header_of(data).pending_operations):
            return False
        if isinstance(data, Volume) and not data._reader.seekable:
            return False
    if isinstance(label, np.ndarray) or label.device.type == "cpu":
        return True
    # Reading from a GPU waits for it, so that is done once, and only for indices that leave out nothing.
    return entries == math.prod(shape) and is_check_due(transform, "idle on a device", first=1, every=2**62)


def _broken_rules(
    candidates: Sequence[Candidates], label: Source, image: Source | None, options: ScanOptions, by_content: bool
) -> list[str]:
    rule, broken = options.rule, []
    limited = candidates if options.by_class else candidates[1:]  # foreground counts whatever the image holds
    if image is not None and not above(_probe(image, limited), threshold_for(image, options.threshold)).all():
        broken.append("image_key and image_threshold")
    if rule.ignored:
        one_channel = len(rule.chosen_channels(label.shape[0])) == 1
        marked = candidates if one_channel and not by_content else () if options.by_class else limited
        broken += ["ignore_values"] * bool(rule.unknown(_probe(label, marked)).any())
    if rule.channels is not None and not by_content and "ignore_values" not in broken:
        if options.by_class:
            differs = len(rule.channels) not in (1, len(candidates))
        else:
            foreground, background = (rule.foreground(_probe(label, [group]), label) for group in candidates)
            differs = not foreground.all() or background.any()
        broken += ["label_channels"] * bool(differs)
    return broken


def _probe(data: Source, groups: Sequence[Candidates]) -> np.ndarray:
    """All channels of `data` at evenly spaced entries of each group, with the shape (channels, entries)."""
    each = max((_PROBES_IN_A_FILE if isinstance(data, Volume) else _PROBES_IN_MEMORY) // max(len(groups), 1), 2)
    ranks = [np.linspace(0, group.count - 1, min(each, group.count)).astype(np.int64) for group in groups]
    flat = [group.take(own) for group, own in zip(groups, ranks) if len(own)]
    if not flat:
        return np.empty((data.shape[0], 0))
    voxels = np.unravel_index(np.concatenate(flat).astype(np.int64), spatial_shape(data, "label"))
    if not isinstance(data, Volume):
        return to_numpy(readable(data)[(slice(None), *voxels)])
    windows = [tuple(slice(at, at + 1) for at in voxel) for voxel in np.transpose(voxels).tolist()]
    return np.stack([to_numpy(data._view(window)).ravel() for window in windows], axis=1)
