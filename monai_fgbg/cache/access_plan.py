"""How the rest of a chain is handed a stored sample: in place, or loaded in full."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from monai.transforms import Compose, RandomizableTrait

from .._core.arrays import Array, plain
from .._core.steps import step_name
from ..compiler.frontend.reader import read
from ..ops.registry import ReadContext
from ..runtime.fused import Fused
from ..runtime.program import leaves_of
from ..transforms.compose import leaves, runs_in_order
from ..transforms.cropper import LARGE_BYTES, Cropper, Cropperd
from ..volumes.volume import Volume


class Reads(NamedTuple):
    """The keys that a step takes as Volumes (None for a bare array), and those whose indices it consumes."""

    cropped: Collection[Hashable]
    consumed: Collection[Hashable]


def reads_of(rest: Compose) -> Reads | None:
    """What the first step of `rest`, the chain after the cached front, reads. None if it needs whole arrays."""
    step, lazy = rest, None
    while runs_in_order(step) and step.transforms:
        step, lazy = step.transforms[0], step.lazy if lazy is None else lazy
    if isinstance(step, Fused):
        return Reads(step.array_keys, step.index_keys)
    cropper = step.cropper if isinstance(step, Cropperd) else step
    # A lazy crop is merged with the transforms after it, which may then read beyond the patch.
    if not isinstance(cropper, Cropper) or cropper._defers(step.lazy if lazy is None else lazy):
        return None
    return Reads(step.keys, step._consumed_keys()) if isinstance(step, Cropperd) else Reads((None,), ())


def why_slow(rest: Compose, sample: Any) -> str | None:
    """What makes each fetch of `sample` read whole volumes although the chain only wants patches, and the way out."""
    stages = (
        each.steps if isinstance(each, Fused) else [read(each, ReadContext({}))]
        for each in leaves(rest, any_order=True)
    )
    crop = next((step for steps in stages for step in steps if step.traits.crops), None)
    if crop is None:
        return None
    first = next(leaves(rest))
    name = step_name(first)
    if reads_of(rest) is None:
        if isinstance(first, (Cropper, Cropperd)):
            return f"{name} is lazy. Pass it copy=True, or use Compose(lazy=False)"
        if first is crop.transform:
            return f"{name} is not a cropper of monai_fgbg. Import it from there, or move it after one"
        if isinstance(first, RandomizableTrait):
            return f"{name} comes before the crop. Move it after {crop.name}"
        return f"{name} is not a monai.transforms.Transform, so it is not stored. Wrap it in monai.transforms.Lambda"
    if isinstance(first, Fused) and not first.crops:
        return f"{first.steps[0].name} comes before the crop. Move it after {crop.name}"
    if not isinstance(sample, Mapping):
        return None
    if isinstance(first, Fused):
        own = next(leaf for leaf in leaves_of(first.steps) if leaf.crop)
        name, first = crop.name, own.indexed or own.transform
    loaded = [key for key, value in sample.items() if isinstance(value, Array) and key not in first._consumed_keys()]
    if large := [key for key in loaded if plain(sample[key]).nbytes >= LARGE_BYTES]:
        return f"{name} does not crop {large}. Add them to its keys, or remove them with DeleteItemsd before it"
    label = sample.get(getattr(first, "label_key", None))
    if isinstance(label, Volume) and not first._consumed_keys() and math.prod(label.shape) >= LARGE_BYTES:
        return f"{name} has no indices, and scans the label. Put an indexer before it, and name its keys"
    return None
