"""The steps of preparation that change values. MONAI's own arithmetic runs on the table of a scan, or else on slabs."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

from .._core.arrays import plain
from .._core.checks import require
from .._core.threads import map_in_threads
from .scan import Sample, Scan, ValueMap, extremes, histogram, mapped, rendered, scan_of, supported

_BY_NUMPY = 1_000_000  # on more voxels than this MONAI takes NumPy's percentile, and else torch's


def _on_one_key(step: Any, key: Hashable, values: torch.Tensor) -> Any:
    one = copy.copy(step)
    one.allow_missing_keys = True
    return one({key: values})[key]


def _with_headers(step: Any, sample: Sample) -> list[tuple[Hashable, Scan, MetaTensor]]:
    """Each key, its scan, and what `step` makes of a stand-in. All are checked before any voxel is changed in place."""
    found = []
    for key in step.key_iterator(sample):
        scan = scan_of(sample[key])
        stand_in = scan.stand_in((scan.shape[0], 1, 1, 2) if scan.voxels.ndim == 4 else (1, 1, 2))
        plain(stand_in)[..., 0] = 0  # it must not be constant, or a step would warn of that
        header = _on_one_key(step, key, stand_in)
        require(type(header) is MetaTensor and header.is_cpu, "its result is not a MetaTensor on the CPU")
        require(header.ndim in (3, 4), "its result is not a volume")
        supported(header)
        found.append((key, scan, header))
    return found


def _changed(scan: Scan, change: ValueMap, header: MetaTensor) -> Scan:
    """`mapped`, also for a volume that has no channel axis yet."""
    if scan.voxels.ndim == 4:
        return mapped(scan, change, header)
    result = mapped(scan._replace(voxels=scan.voxels[None]), change, header if header.ndim == 4 else header[:1])
    return Scan(header, result.voxels if header.ndim == 4 else result.voxels[0], result.table)


def change_values(step: Any, sample: Sample) -> Sample:
    """A step that treats each voxel alone."""
    only_casts = isinstance(step, (mt.CastToTyped, mt.EnsureTyped, mt.ToTensord))
    return sample | {
        key: scan._replace(header=header)
        if only_casts and supported(header).dtype == scan.dtype
        else _changed(scan, lambda values, key=key: plain(_on_one_key(step, key, values)), header)  # type: ignore[misc]
        for key, scan, header in _with_headers(step, sample)
    }


def _measured_inputs(step: Any, sample: Sample) -> list[tuple[Hashable, Scan, MetaTensor]]:
    found = _with_headers(step, sample)
    require(all(scan.voxels.ndim == 4 for _, scan, _ in found), "its input does not have three spatial axes")
    require(all(header.dtype is torch.float32 for *_, header in found), "its result is not float32")
    return found


def scale(step: mt.ScaleIntensityd, sample: Sample) -> Sample:
    """`ScaleIntensityd`. Each part of a scan goes through it together with the extremes of the whole."""
    if step.scaler.minv is None and step.scaler.maxv is None:
        return change_values(step, sample)

    def change(key: Hashable, bounds: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        inside = values.flatten(1).clamp(bounds[:, :1], bounds[:, 1:])  # a table has values that no voxel has
        return plain(_on_one_key(step, key, torch.cat([inside, bounds], 1)))[:, :-2].reshape(values.shape)

    inputs = _measured_inputs(step, sample)
    require(all(scan.dtype != bool for _, scan, _ in inputs), "its input is boolean")
    return sample | {
        key: mapped(scan, partial(change, key, torch.from_numpy(extremes(scan))), header)
        for key, scan, header in inputs
    }


def scale_by_percentiles(step: mt.ScaleIntensityRangePercentilesd, sample: Sample) -> Sample:
    """`ScaleIntensityRangePercentilesd`. For stored integers, a histogram takes the place of two partial sorts."""
    scaler, inputs = step.scaler, _measured_inputs(step, sample)
    require(all(scan.dtype == np.float32 for _, scan, _ in inputs), "its input is not float32")
    percents, ends = (scaler.lower, scaler.upper), (scaler.b_min, scaler.b_max)
    if scaler.relative:
        ends = tuple((ends[1] - ends[0]) * (percent / 100.0) + ends[0] for percent in percents)  # type: ignore[operator, assignment]

    def change(windows: Sequence[mt.ScaleIntensityRange], values: torch.Tensor) -> torch.Tensor:
        return torch.cat([plain(window(part)) for window, part in zip(windows, values.chunk(len(windows)))])

    result = dict(sample)
    for key, scan, header in inputs:
        channels = range(scan.shape[0])
        groups = [[channel] for channel in channels] if scaler.channel_wise else [list(channels)]
        ranges = [torch.from_numpy(_percentiles(scan, group, percents)) for group in groups]
        windows = [mt.ScaleIntensityRange(low, high, *ends, scaler.clip) for low, high in ranges]
        result[key] = mapped(scan, partial(change, windows), header)
    return result


def _percentiles(scan: Scan, channels: list[int], percents: tuple[float, float]) -> np.ndarray:
    count = len(channels) * math.prod(scan.shape[1:])
    if scan.table is None or count <= _BY_NUMPY:
        parts = [voxels if table is None else table[voxels] for voxels, table in map(scan.channel, channels)]
        values = torch.from_numpy(np.concatenate([part.ravel("K") for part in parts]))
        return np.asarray(mt.percentile(values, np.array(percents, np.float64)), np.float32)
    distinct, counts = histogram(scan, channels)
    found = []
    for place in (count - 1) * (np.array(percents, np.float64) / 100):
        ranks = int(place), min(int(place) + 1, count - 1)
        found.append(np.quantile(distinct[np.searchsorted(np.cumsum(counts), ranks, "right")], [place % 1])[0])
    return np.array(found, np.float32)


def normalize(step: mt.NormalizeIntensityd, sample: Sample) -> Sample:
    """`NormalizeIntensityd`, in place. Torch measures as in MONAI, but the layout can change the last bit."""
    options, inputs = step.normalizer, _measured_inputs(step, sample)
    require(all(scan.dtype == np.float32 for _, scan, _ in inputs), "its input is not float32")
    given = [
        [own] if own is None or not options.channel_wise else list(own) for own in (options.subtrahend, options.divisor)
    ]
    require(all(own is None or isinstance(own, Real) for each in given for own in each), "it is given tensors")
    result = dict(sample)
    for key, scan, header in inputs:
        voxels = rendered(scan)
        groups = voxels.reshape(len(voxels) if options.channel_wise else 1, -1)
        means, deviations = (own * len(groups) if len(own) == 1 else own for own in given)
        found = map_in_threads(lambda own: _normalize(*own, options.nonzero), list(zip(groups, means, deviations)))
        if len(header.applied_operations) > len(scan.header.applied_operations):  # since MONAI 1.6
            record = header.applied_operations[-1]
            record[TraceKeys.ORIG_SIZE] = type(record[TraceKeys.ORIG_SIZE])(voxels.shape[1:])
            noted = dict(zip(("sub", "div", "zeroed_idx"), map(list, zip(*found))))
            record[TraceKeys.EXTRA_INFO] = {
                name: noted.get(name, own) for name, own in record[TraceKeys.EXTRA_INFO].items()
            }
        result[key] = Scan(header, voxels, None)
    return result


def _normalize(voxels: np.ndarray, mean: Any, deviation: Any, nonzero: bool) -> tuple[Any, Any, torch.Tensor | None]:
    """Change flat `voxels` in place. Return the two numbers, and the places of values that have become zero."""
    mask = voxels != 0 if nonzero else None
    values = torch.from_numpy(voxels if mask is None else voxels[mask])
    if not len(values):
        return 0.0, 1.0, torch.empty(0, dtype=torch.int64)
    mean = values.mean().item() if mean is None else mean
    deviation = (values.std(unbiased=False).item() if deviation is None else deviation) or 1.0
    changed = values.sub_(mean).div_(deviation).numpy()
    if mask is None:
        return mean, deviation, None
    voxels[mask], zeroed = changed, np.flatnonzero(changed == 0)
    return mean, deviation, torch.from_numpy(np.flatnonzero(mask)[zeroed] if len(zeroed) else zeroed)
