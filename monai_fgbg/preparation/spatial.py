"""The spatial steps of preparation. Each runs on stand-ins with no channel, and the voxels follow what it did there."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import is_positive
from monai.utils import ensure_tuple_rep
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core.checks import UnsupportedError, require
from ..geometry.maps import turn_of
from ..volumes.sources import affine_of
from .sampling_grid import Sampling, resampled
from .scan import Sample, Scan, as_tensor, positive_box, rendered, scan_of

_ARGUMENTS: dict[Callable[..., Any], tuple[str, ...]] = {
    functional.affine_grid: ("theta", "size", "align_corners"),
    functional.grid_sample: ("input", "grid", "mode", "padding_mode", "align_corners"),
    functional.interpolate: ("input", "size"),
}


class Resamplings(TorchFunctionMode):
    """A context that notes the `calls` by which this thread asks torch to resample, and gives empty results."""

    def __init__(self) -> None:
        self.calls: list[dict[str, Any]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _ARGUMENTS:
            return function(*args, **kwargs or {})
        given = dict(zip(_ARGUMENTS[function], args)) | (kwargs or {})
        if function is functional.affine_grid:
            self._grid = given
            return None
        call = self._grid | given if function is functional.grid_sample else given
        size = tuple(map(int, call["size"][2 - call["input"].ndim :]))
        modes = {name: getattr(call[name], "value", call[name]) for name in ("mode", "padding_mode") if name in call}
        self.calls.append(call | modes | {"size": size})
        return torch.empty(1, 0, *size, device="cpu")


def _volumes(step: mt.MapTransform, sample: Sample) -> dict[Hashable, Scan]:
    scans = {key: scan_of(sample[key]) for key in step.key_iterator(sample)}
    require(all(scan.voxels.ndim == 4 for scan in scans.values()), "its input does not have three spatial axes")
    if isinstance(step, (mt.Padd, mt.CropForegroundd)):
        require(all(mode == "constant" for mode in step.mode), "it pads with another mode than constant")
    return scans


def _stand_ins(sample: Sample, scans: Mapping[Hashable, Scan]) -> Sample:
    return sample | {key: scan.stand_in((0, *scan.shape[1:])) for key, scan in scans.items()}


def move(step: Any, sample: Sample) -> Sample:
    """`Orientationd`, a pad or a fixed crop. Unless it pads, no voxel is copied."""
    scans = _volumes(step, sample)
    result = step(_stand_ins(sample, scans), lazy=False)
    return result | {key: _moved(scan, result[key], step) for key, scan in scans.items()}


def _moved(scan: Scan, header: Any, step: Any) -> Scan:
    """The voxels of `scan` on the grid of `header`, whose affine says how they were flipped, turned and shifted."""
    matrix = np.linalg.solve(affine_of(scan.header), affine_of(header))
    if (turn := turn_of(matrix)) is None or header.ndim != 4 or len(matrix) != 4:
        raise UnsupportedError("the affine of its input is too far from a regular one")
    voxels, widths = scan.voxels.transpose(0, *(axis + 1 for axis in turn[0])), []
    for at, (axis, is_flipped, wanted) in enumerate(zip(*turn, header.shape[1:]), 1):
        length, first = voxels.shape[at], round(matrix[axis, 3])
        voxels, first = (np.flip(voxels, at), length - 1 - first) if is_flipped else (voxels, first)
        require(-wanted < first < length and wanted, "its result holds no voxel of its input")
        voxels = voxels[(*[slice(None)] * at, slice(max(first, 0), first + wanted))]
        widths.append((max(-first, 0), max(first + wanted - length, 0)))
    moved = Scan(header, voxels, scan.table)
    return Scan(header, rendered(moved, widths, _fill(step, scan.dtype)), None) if np.any(widths) else moved


def _fill(step: Any, dtype: np.dtype) -> Any:
    """The constant with which `step` pads."""
    padder = getattr(step, "cropper", step).padder
    options = getattr(padder, "padder", padder).kwargs
    value = next(iter(options.values()), 0)
    is_plain = len(options) <= 1 and set(options) <= {"value", "constant_values"} and isinstance(value, Real)
    require(is_plain and (dtype.kind == "f" or dtype.type(value) == value), "it pads with other than one number")
    return value


def crop_foreground(step: mt.CropForegroundd, sample: Sample) -> Sample:
    """`CropForegroundd`. Only a `select_fn` of the user's gets the whole source as a tensor."""
    scans, source, cropper = _volumes(step, sample), scan_of(sample[step.source_key]), step.cropper
    assert isinstance(cropper, mt.CropForeground)
    require(source.voxels.ndim == 4, "its input does not have three spatial axes")
    if cropper.select_fn is is_positive:
        start, end = _foreground_box(cropper, source)
    else:
        start, end = cropper.compute_bounding_box(as_tensor(source))
    result = _stand_ins(sample, scans)
    result |= {name: corner for name, corner in ((step.start_coord_key, start), (step.end_coord_key, end)) if name}
    for key, mode in step.key_iterator(sample, step.mode):
        result[key] = _moved(scans[key], cropper.crop_pad(result[key], start, end, mode, lazy=False), step)
    return result


def _foreground_box(cropper: mt.CropForeground, source: Scan) -> tuple[np.ndarray, np.ndarray]:
    """MONAI works out the margins, on one line for each axis."""
    channels = range(source.shape[0])
    window = positive_box(source, [channels[at] for at in cropper.channel_indices or channels])
    if window is None:
        raise UnsupportedError("its source has no foreground")
    ends = []
    for at, (margin, divisor) in enumerate(
        zip(*(ensure_tuple_rep(own, 3) for own in (cropper.margin, cropper.k_divisible)))
    ):
        line = torch.zeros(1, source.shape[at + 1], device="cpu")
        line[0, window[at]] = 1
        along = mt.CropForeground(margin=margin, allow_smaller=cropper.allow_smaller, k_divisible=divisor)
        ends.append(along.compute_bounding_box(line))
    start, end = map(np.concatenate, zip(*ends))
    return start, end


def change_spacing(step: mt.Spacingd, sample: Sample) -> Sample:
    """`Spacingd`, in one pass with no grid of coordinates in memory."""
    require(not any(isinstance(mode, int) for mode in step.mode), "its mode is the order of a spline")
    return _resampling(step, sample, lambda scan, call: resampled(scan, Sampling.of(call)))


def resize(step: mt.Resized, sample: Sample) -> Sample:
    """`Resized`. Nearest neighbor picks from the stored voxels, and torch blends one channel at a time."""
    require(not any(step.anti_aliasing), "it has anti_aliasing")
    return _resampling(step, sample, _resized)


def _resized(scan: Scan, call: dict[str, Any]) -> Scan:
    dtype, size, mode = call["input"].dtype, call["size"], call["mode"]
    require(dtype in (torch.float32, torch.float64), f"it works in {dtype}")
    if not str(mode).startswith("nearest"):
        channels = []
        for voxels, table in map(scan.channel, range(scan.shape[0])):
            one = Scan(scan.header, voxels[None], None if table is None else table[None])
            values = torch.from_numpy(rendered(one)).to(dtype)[None]
            channels.append(functional.interpolate(values, size, mode=mode, align_corners=call["align_corners"])[0])
        return Scan(scan.header, torch.cat(channels).float().numpy(), None)
    picks = []
    for at, length in enumerate(scan.shape[1:]):
        line = torch.arange(length, dtype=dtype).view(1, 1, *(length if axis == at else 1 for axis in range(3)))
        thin = [wanted if axis == at else 1 for axis, wanted in enumerate(size)]
        picks.append(functional.interpolate(line, thin, mode=mode)[0, 0].long().numpy())
    return _as_float32(scan._replace(voxels=scan.voxels[:, picks[0], picks[1], picks[2]]))


def _resampling(step: Any, sample: Sample, carry_out: Callable[[Scan, dict[str, Any]], Scan]) -> Sample:
    scans = _volumes(step, sample)
    stand_ins = _stand_ins(sample, scans)
    with Resamplings() as noted:
        result = step(stand_ins, lazy=False)
    changed = [
        key
        for key, scan in scans.items()
        if result[key].shape[1:] != scan.shape[1:] or not np.array_equal(affine_of(result[key]), affine_of(scan.header))
    ]
    sizes = [scans[key].shape[1:] for key in changed]
    require([call["input"].shape[2:] for call in noted.calls] == sizes, "it does not resample as we know it to")
    calls = dict(zip(changed, noted.calls))
    for key, scan in scans.items():
        result[key] = (carry_out(scan, calls[key]) if key in calls else _as_float32(scan))._replace(header=result[key])
    return result


def _as_float32(scan: Scan) -> Scan:
    if scan.table is None:
        return scan._replace(voxels=scan.voxels.astype(np.float32, copy=False))
    return scan._replace(table=scan.table.astype(np.float32))
