"""Steps that damage a label, or that misread it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.utils import TraceKeys

from .._core.arrays import torch_dtype
from .._core.names import digits
from .chain import Change, Check, Link, Site, never, unchanged
from .indices import refuse_random_moves_of_indices
from .rule import rule
from .scans import merged_ids
from .sizes import leaves_alone
from .voxels import Content, Voxels

_MODE_ARGUMENTS = {"RandSmoothDeform": "grid_mode", "RandSimulateLowResolution": "upsample_mode"} | dict.fromkeys(
    (
        *("Spacing", "SpatialResample", "ResampleToMatch", "Resize", "Zoom", "RandZoom"),
        *("Affine", "RandAffine", "Rotate", "RandRotate"),
        *("Rand2DElastic", "Rand3DElastic", "GridDistortion", "RandGridDistortion"),
    ),
    "mode",
)
_CASTS = {"CastToType": "dtype", "EnsureType": "dtype", "ToTensor": "dtype", "ToNumpy": "dtype"}
_COMPARE_CLASSES = {"ConvertToMultiChannelBasedOnBratsClasses", "LabelToMask", "MapLabelValue"}
_SAMPLERS = {"RandCropByPosNegLabel", "FgBgToIndices"}
_NEARLY_WHOLE = 1e-3
_COUNTED_VOXELS = 1 << 20
_EXACT_IDS = 1 << 24  # float32 skips whole numbers from here on


def checks(site: Site) -> Iterator[Check]:
    """Those of this module that concern the step at `site`."""
    link = site.link
    refuse_random_moves_of_indices(site)
    for key in link.keys:
        if link.family == "LoadImage":
            yield Check(_require_exact_ids, (key,), never, is_of_result=True)
        if mode := blending_mode(link, key):
            yield from blending_checks(site, key, f"{link} resamples it with {mode}", _way_to_nearest(link, key))
        if _encodes(link, key):
            yield Check(partial(fractional_classes, link), (key,), _keeps_fractions)
        if (dtype := _integer_dtype(link, key)) is not None:
            yield Check(partial(truncated_classes, link, dtype), (key,), _keeps_fractions)
        if link.family == "ConvertToMultiChannelBasedOnBratsClasses":
            yield Check(partial(brats_numbering, link), (key,))
    if link.family in _SAMPLERS and getattr(link.option("_rule"), "channels", None) is None:
        is_cropper = hasattr(link.step, "label_key")
        for key in [link.step.label_key] if is_cropper else link.keys if link.family == "FgBgToIndices" else ():
            if not (link.option("fg_indices_key") and is_cropper) and not _was_encoded(site.before, key):
                yield Check(partial(first_channel, link), (key,))


def is_nearest(mode: Any) -> bool:
    """Whether this `mode` of a step, or order of a spline, only picks voxels."""
    return getattr(mode, "value", mode) in ("nearest", "nearest-exact", 0)


def stated_mode(link: Link, key: Hashable) -> Any:
    """The mode that the step was given for `key`, or None if it does not resample."""
    return link.option(_MODE_ARGUMENTS[link.family], key) if link.family in _MODE_ARGUMENTS else None


def blending_mode(link: Link, key: Hashable) -> str | None:
    """The argument by which the step blends the voxels at `key`, if it does."""
    if (mode := stated_mode(link, key)) is None or not link.can_fire:
        return None
    if link.overrides is not None:
        mode = (link.overrides if key is None else link.overrides.get(key, {})).get("mode", "bilinear")
    if not is_nearest(mode):
        return f"{_MODE_ARGUMENTS[link.family]}={getattr(mode, 'value', mode)!r}"
    return "anti_aliasing=True" if link.family == "Resize" and link.option("anti_aliasing", key) else None


def _way_to_nearest(link: Link, key: Hashable) -> str:
    if is_nearest(stated_mode(link, key)):
        return (
            "Leave anti_aliasing off for it." if link.overrides is None else "Set its mode to 'nearest' in overrides."
        )
    modes = tuple("nearest" if each == key else stated_mode(link, each) for each in link.keys)
    modes = tuple(getattr(mode, "value", mode) for mode in modes)
    is_one = len(modes) == 1 or link.family == "RandSimulateLowResolution"
    return f"Give {link} {_MODE_ARGUMENTS[link.family]}={'nearest' if is_one else modes!r}."


def blending_checks(site: Site, key: Hashable, cause: str, way_out: str) -> Iterator[Check]:
    """The checks for the step at `site`, which blends `key`."""
    reader = next((link for link in site.after if link.touches(key) and _reads_values(link, key)), None)
    threshold = reader.option("threshold", key) if reader and reader.change is Change.DISCRETE else None
    if reader is None or _encodes(reader, key) or threshold is None or threshold > 1:  # else all classes become one
        yield Check(partial(blended_classes, site.link, cause, way_out), (key,), passed=())
    if reader is not None and (
        _encodes(reader, key) or _integer_dtype(reader, key) or reader.family in _COMPARE_CLASSES
    ):
        yield Check(partial(truncated_mask, site.link, reader, cause, way_out), (key,), _keeps_masks, passed=())


def _reads_values(link: Link, key: Hashable) -> bool:
    return link.change is not Change.NONE or _integer_dtype(link, key) is not None


def _encodes(link: Link, key: Hashable) -> bool:
    """Whether the step makes a one-hot tensor of the values as they are. It takes a threshold only afterwards."""
    is_discrete = link.family == "AsDiscrete" and key in link.keys
    return is_discrete and link.option("to_onehot", key) is not None and not link.option("argmax", key)


def _was_encoded(before: Sequence[Link], key: Hashable) -> bool:
    return any(_encodes(link, key) for link in before)


def _integer_dtype(link: Link, key: Hashable) -> torch.dtype | None:
    """The dtype to which the step cuts off the values at `key`, if it is one of integers."""
    if link.family == "SaveImage" and (options := link.option("init_kwargs"))["scale"] is None:
        given = options["output_dtype"]
    else:
        given = link.option(_CASTS[link.family], key) if link.family in _CASTS and key in link.keys else None
    try:
        dtype = None if given is None else torch_dtype(given)
    except TypeError:  # MONAI says what is wrong when the step runs
        return None
    return None if dtype is None or dtype.is_floating_point or dtype.is_complex or dtype is torch.bool else dtype


def _keeps_fractions(link: Link, key: Hashable) -> bool | None:
    return False if _integer_dtype(link, key) else unchanged(link, key)


def _keeps_masks(link: Link, key: Hashable) -> bool | None:
    return None if link.change is Change.DISCRETE else unchanged(link, key)


def _require_exact_ids(voxels: Voxels) -> None:
    is_suspect = voxels.dtype is torch.float32 and voxels.table is None and voxels.may_hold_wide_ids
    if is_suspect and _EXACT_IDS <= voxels.extremes[1] <= 2**64 and voxels.content is not Content.IMAGE:
        merged_ids(f"label {voxels}", voxels.dtype, _EXACT_IDS)


@rule("blended-classes")
def blended_classes(link: Link, cause: str, way_out: str, voxels: Voxels, passed: Sequence[Link]) -> str | None:
    if voxels.shape[0] > 1 or voxels.content is not Content.CLASSES or leaves_alone(link, voxels, passed):
        return None
    return (
        f"{voxels} is a map of the classes {_listed(voxels.distinct)}, and {cause}. That mixes them into values that "
        f"are another class, or none. {way_out}"
    )


@rule("truncated-mask")
def truncated_mask(
    link: Link, reader: Link, cause: str, way_out: str, voxels: Voxels, passed: Sequence[Link]
) -> str | None:
    if voxels.content is not Content.MASK or leaves_alone(link, voxels, passed):
        return None
    if voxels.distinct[-1] > 2 and _integer_dtype(reader, voxels.key):
        return None  # a picture in black and white, which keeps its shades of gray
    return (
        f"{voxels} is a binary mask, and {cause}. {reader} then cuts off the fractions, so the border of the "
        f"foreground is lost. {way_out} Or put AsDiscreted(threshold=0.5) before {reader}."
    )


@rule("fractional-classes")
def fractional_classes(link: Link, voxels: Voxels) -> str | None:
    if voxels.shape[0] > 1 or not voxels.has_fractions:
        return None
    values = voxels.every(1)
    example = digits(values[values != values.round()].flat[0])
    return (
        f"{voxels} holds fractions, such as {example}, and to_onehot of {link} "
        "cuts them off, so that 0.99 is class 0. Put a step of its own before it: "
        "AsDiscreted(rounding='torchrounding') for a label, or AsDiscreted(threshold=0.5) for scores."
    )


@rule("truncated-classes")
def truncated_classes(link: Link, dtype: torch.dtype, voxels: Voxels) -> str | None:
    sample = voxels.every(max(round((math.prod(voxels.shape) / _COUNTED_VOXELS * 64) ** (1 / 3)), 1))
    if not sample.size or not np.all(np.abs(sample - sample.round()) < _NEARLY_WHOLE):
        return None
    if not voxels.has_fractions:
        is_too_large = voxels.dtype != dtype and voxels.extremes[1] > torch.iinfo(dtype).max
        if is_too_large and voxels.content is Content.CLASSES:
            return f"{voxels} has the class {voxels.extremes[1]:g}, which {link} wraps around in {dtype}. Use int32."
        return None
    values = voxels.distinct
    lost = values[np.trunc(values) != values.round()]
    if not len(lost) or np.abs(values - values.round()).max() >= _NEARLY_WHOLE:
        return None
    return (
        f"{voxels} holds nearly whole numbers, such as {digits(lost[0])}, which {link} cuts off to the class below. "
        "Put AsDiscreted(rounding='torchrounding') before it."
    )


@rule("brats-numbering")
def brats_numbering(link: Link, voxels: Voxels) -> str | None:
    taken = link.option("et_label") or 4
    other = 7 - taken
    if taken not in (3, 4) or other not in voxels.distinct or taken in voxels.distinct:
        return None
    way_out = f"Put MapLabelValued(keys, [{other}], [{taken}]) before it"
    return (
        f"{voxels} has the class {other} and not {taken}, which {link} takes for the enhancing tumor, so that region "
        f"would be empty. BraTS numbers it 3 since 2023. "
        f"{f'Give it et_label={other}' if link.option('et_label') else way_out}."
    )


@rule("first-channel")
def first_channel(link: Link, voxels: Voxels) -> str | None:
    """The first channel is no background if it overlaps another, or if more voxels are in no channel than in it."""
    if voxels.shape[0] < 2:
        return None
    marked = voxels.every(max(round((math.prod(voxels.shape[1:]) / _COUNTED_VOXELS) ** (1 / 3) + 0.5), 1)) > 0.5
    first, others = marked[0], marked[1:].any(0)
    if not (first & ~others).any() or voxels.content is Content.IMAGE:
        return None
    anywhere = first | others
    if any("Pad" in str(record.get(TraceKeys.CLASS_NAME)) for record in voxels.header.applied_operations):
        anywhere = anywhere[tuple(slice(places.min(), places.max() + 1) for places in anywhere.nonzero())]
    if not (first & others).any() and np.count_nonzero(~anywhere) <= np.count_nonzero(first):
        return None
    return (
        f"The first of the {voxels.shape[0]} channels of {voxels} is a structure, but {link} takes it for the "
        "background, so no positive patch is centered on it. Import that step from monai_fgbg, and give it "
        f"label_channels={list(range(voxels.shape[0]))}."
    )


def _listed(values: np.ndarray) -> str:
    return ", ".join(map(digits, values[:6])) + " and more" * (len(values) > 6)
