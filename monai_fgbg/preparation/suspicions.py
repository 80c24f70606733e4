"""Warnings about cases on which a fixed step of MONAI silently gives what its user cannot have meant."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, PILReader
from monai.utils import MetaKeys

from .._core.arrays import plain
from .._core.interop import loader_of, meta_state, with_meta_state
from .._core.names import file_name
from .._core.steps import step_name
from .._core.warnings import warn_once
from ..volumes.agreement import require_same_place
from ..volumes.sources import affine_of
from ..volumes.volume import Volume
from .scan import Sample, Scan, extremes

_ROWS_FIRST = (".npy", ".npz", ".tif", ".tiff")


def warn_of_suspect_input(step: Any, sample: Sample) -> None:
    """Warn, once for each step and cause, if `sample` is a suspect input for `step`."""
    for check in _CHECKS.get(type(step), ()):
        for key in step.keys:
            if isinstance(value := sample.get(key), (Scan, MetaTensor)) and (problem := check(step, value)):
                where = f" of {name}" if (name := file_name(value)) else ""
                warn_once(step, check.__name__, f"{step_name(step)} gets the key {key!r}{where}, {problem}")
    if type(step) is mt.CropForegroundd and (source := _as_grid(sample.get(step.source_key))) is not None:
        for key in step.keys:
            require_same_place(_as_grid(sample.get(key)), f"key {key!r}", source, "source")


def _as_grid(value: Any) -> MetaTensor | None:
    """A MetaTensor with the shape and the affine of `value`, if that is an image."""
    if isinstance(value, Scan):
        return with_meta_state(torch.empty((), device="cpu").expand(value.shape), meta_state(value.header))
    return value if isinstance(value, MetaTensor) and value.ndim > 2 and value.numel() else None


def _extremes(value: Scan | MetaTensor) -> Iterator[Any]:
    if isinstance(value, Scan):
        found = extremes(value if value.voxels.ndim == 4 else value._replace(voxels=value.voxels[None]))
        yield from (found.min().item(), found.max().item())
    elif value.numel():
        yield from (end.item() for end in torch.aminmax(plain(value)))


def _holds_nan(step: Any, value: Scan | MetaTensor) -> str | None:
    if isinstance(step, mt.NormalizeIntensityd):
        measures = step.normalizer.subtrahend is None or step.normalizer.divisor is None
    else:
        measures = not isinstance(step, mt.ScaleIntensityd) or (step.scaler.minv, step.scaler.maxv) != (None, None)
    is_float = value.table is None if isinstance(value, Scan) else value.is_floating_point()
    if measures and is_float and np.isnan(list(_extremes(value))).any():
        return "which holds NaN, so every patch of that case will be NaN. Put SignalFillEmptyd before it."
    return None


def _lacks_channel_first(step: Any, value: Scan | MetaTensor) -> str | None:
    if MetaKeys.ORIGINAL_AFFINE not in value.meta or MetaKeys.SPATIAL_SHAPE not in value.meta:
        return None
    shape, stored = tuple(value.shape), tuple(map(int, np.ravel(value.meta[MetaKeys.SPATIAL_SHAPE])))
    if shape[0] > 1 and shape[: len(stored)] == stored != shape[1:]:
        return f"and takes the first axis of its shape {shape} for channels. Put EnsureChannelFirstd before it."
    return None


def _lacks_voxel_size(step: Any, value: Scan | MetaTensor) -> str | None:
    affine = affine_of(value.header if isinstance(value, Scan) else value)[:-1, :-1]
    if file_name(value) and MetaKeys.ORIGINAL_AFFINE not in value.meta and np.array_equal(affine, np.eye(len(affine))):
        return "whose file states no voxel size, so a size of 1 is assumed. Set its affine first, or use Resized."
    return None


def _wraps_around(step: mt.ShiftIntensityd, value: Scan | MetaTensor) -> str | None:
    name, offset = str(value.dtype).removeprefix("torch."), step.shifter.offset
    if "int" not in name or step.shifter.safe or not isinstance(offset, (int, float)):
        return None
    if all(np.iinfo(name).min <= end + offset <= np.iinfo(name).max for end in _extremes(value)):
        return None
    return f"whose {name} values wrap around when {offset} is added. Cast it to float32 first."


_CHECKS: dict[type, tuple[Callable[[Any, Any], str | None], ...]] = {
    mt.NormalizeIntensityd: (_holds_nan,),
    mt.ScaleIntensityd: (_holds_nan,),
    mt.ScaleIntensityRangePercentilesd: (_holds_nan,),
    mt.Spacingd: (_lacks_channel_first, _lacks_voxel_size),
    mt.Orientationd: (_lacks_channel_first,),
    mt.CropForegroundd: (_lacks_channel_first,),
    mt.ShiftIntensityd: (_wraps_around,),
}


def warn_of_transposed_pictures(step: mt.LoadImaged, sample: Sample) -> None:
    """Warn if `step` has read a picture with its columns first, and `sample` has an array that keeps its rows first."""
    readers = [reader for reader in loader_of(step).readers if isinstance(reader, PILReader)]
    files = {
        key: value for key, value in sample.items() if isinstance(value, (MetaTensor, Volume)) and file_name(value)
    }
    pictures = [key for key in step.keys if key in files and "width" in files[key].meta]
    for key, value in files.items() if pictures and readers and readers[-1].reverse_indexing else ():
        is_unplaced = isinstance(value, Volume) or not {"width", MetaKeys.ORIGINAL_AFFINE} & set(value.meta)
        if is_unplaced and str(file_name(value)).lower().endswith(_ROWS_FIRST):
            warn_once(
                step,
                "transposed",
                f"LoadImaged puts the columns of {file_name(files[pictures[0]])} first, but {file_name(value)} has its "
                f"rows first, so {pictures[0]!r} and {key!r} are transposed against each other. Give the picture a "
                "LoadImaged of its own with reverse_indexing=False, unless the array has its columns first.",
            )
