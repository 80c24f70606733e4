"""Indices and options that do not work together. A cropper that is given indices does not scan."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.names import describe
from .._core.warnings import check_if_due, is_check_due, warn_once
from ..index.compact import CompactIndex
from ..index.dense import GRID_ATTRIBUTE
from ..index.masks import PLAIN_RULE, LabelRule, above, threshold_for
from ..index.region_index import RegionIndex
from ..index.voxel_index import is_coarse
from ..rules.indices import ignored_option, missing_key, unused_indices
from ..rules.rule import is_strict
from ..volumes.sources import Source, spatial_shape
from .candidates import Candidates
from .probes import can_probe, probe

_POSTFIXES = ("_fg_indices", "_bg_indices", "_cls_indices")
_IMAGE = "image_key and image_threshold"
_PINNED = {_IMAGE, "max_samples_per_class"}  # MONAI's tests give these to a class cropper whose indices ignore them


class ScanOptions(NamedTuple):
    """What a cropper would scan with. `cap` is ``max_samples_per_class``."""

    threshold: float
    rule: LabelRule
    by_class: bool = False
    cap: int | None = None
    instances: bool = False


def take_indices(
    transform: Any, sample: dict[Hashable, Any], keys: Sequence[Hashable], image_key: Hashable
) -> list[Any] | None:
    """Take the indices at `keys` out of `sample`. None means that the label has to be scanned."""
    is_strict = not transform.allow_missing_keys
    if image_key is not None and is_strict and image_key not in sample:
        missing_key("image_key", image_key, sample)
    indices = [sample.pop(key, None) for key in keys]
    absent = [key for key, index in zip(keys, indices) if index is None]
    if keys and not absent:
        return indices
    unused = [key for key, value in sample.items() if _holds_indices(key, value)]
    if absent and is_strict and (len(absent) < len(keys) or any(_is_index(sample[key]) for key in unused)):
        missing_key("index key", absent[0], sample)
    unused_indices(sample)
    if absent or unused:
        cause = f"has no {absent}" if absent else f"holds the indices {unused}, but the cropper does not use them"
        warn_once(
            transform,
            "scans",
            f"{type(transform).__name__} scans the {describe('label')} at every call, since the sample {cause}. Its "
            f"keys are {list(sample)}; name the indices in fg_indices_key and bg_indices_key, or in indices_key.",
        )
    return None


def _holds_indices(key: Any, value: Any) -> bool:
    return (isinstance(key, str) and key.endswith(_POSTFIXES) and value is not None) or _is_index(value)


def _is_index(value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(first, CompactIndex) or GRID_ATTRIBUTE in getattr(first, "__dict__", ())


def require_options_heeded(
    transform: Any,
    indices: Sequence[Any],
    candidates: Sequence[Candidates],
    label: Source | None,
    image: Source | None,
    options: ScanOptions,
) -> None:
    """Refuse `indices` if some of their entries are voxels that a scan with `options` would have left out."""
    has_options = image is not None or options.rule != PLAIN_RULE or options.cap or options.instances
    if not (has_options and label is not None and len(indices)):
        return

    def ignored() -> list[str]:
        names = []
        if options.cap and any(group.count > options.cap for group in candidates):
            names.append("max_samples_per_class")
        if options.instances and isinstance(indices[0], RegionIndex):
            names += ["connected"] * bool((indices[0].region_ids != indices[0].region_classes).any())
        entries = sum(group.count for group in candidates)
        if is_coarse(indices[0]) or not _can_probe(transform, label, image, entries):
            return names
        by_content = getattr(indices[0], "_patch_size", None) is not None
        # Indices that leave voxels out had an image of their own, which a step may have changed since.
        has_other_cause = options.threshold or options.rule != PLAIN_RULE or options.cap or by_content
        had_image = not has_other_cause and entries < math.prod(spatial_shape(label, "label"))
        return names + _broken_rules(candidates, label, None if had_image else image, options, by_content)

    def check() -> None:
        names = [] if ignored_option.is_allowed else ignored()
        if names and options.by_class and set(names) <= _PINNED and not is_strict():
            warn_once(transform, "options", str(ignored_option.test(label, names)))
        else:
            ignored_option(label, names)

    check_if_due(transform, "options", check)


def _can_probe(transform: Any, label: Source, image: Source | None, entries: int) -> bool:
    shape = spatial_shape(label, "label")
    if not all(data is None or (spatial_shape(data, "image") == shape and can_probe(data)) for data in (label, image)):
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
    if image is not None and not above(probe(image, limited), threshold_for(image, options.threshold)).all():
        broken.append(_IMAGE)
    if rule.ignored:
        one_channel = len(rule.chosen_channels(label.shape[0])) == 1
        marked = candidates if one_channel and not by_content else () if options.by_class else limited
        broken += ["ignore_values"] * bool(rule.unknown(probe(label, marked)).any())
    if rule.channels is not None and not by_content and "ignore_values" not in broken:
        if options.by_class:
            differs = len(rule.channels) not in (1, len(candidates))
        else:
            foreground, background = (rule.foreground(probe(label, [group]), label) for group in candidates)
            differs = not foreground.all() or background.any()
        broken += ["label_channels"] * bool(differs)
    return broken
