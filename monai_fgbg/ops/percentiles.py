"""`ScaleIntensityRangePercentilesd`. For stored integers, a histogram takes the place of two partial sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from .._core.arrays import plain
from .._core.checks import require
from ..arrays.actions import Eager
from ..arrays.values import Mapped, view_of_coded
from ..arrays.views import View
from ..arrays.volumes import coded_of
from ..kernels.coded import Coded, histogram
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, Range, for_all
from .registry import NOT_FLOAT32, ReadContext, folds, is_float32

_BY_NUMPY = 1_000_000  # on more voxels than this MONAI takes NumPy's percentile, and else torch's


@dataclass(frozen=True, kw_only=True)
class ScaleByPercentiles(KeyedOp):
    """Maps the values at two `percents` to the `wanted` range."""

    percents: Range
    wanted: tuple[float | None, float | None]
    clips: bool
    by_channel: bool

    kind = Kind.STATISTIC
    needs_float32 = True

    def why_not_for_patches(self) -> str | None:
        return "it sorts its input"

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        return for_all(specs, Eager(self._scaled))

    def _scaled(self, view: View) -> View:
        coded, channels = coded_of(view), range(view.channels)
        groups = [[channel] for channel in channels] if self.by_channel else [list(channels)]
        ranges = [torch.from_numpy(_percentiles(coded, group, self.percents)) for group in groups]
        windows = [mt.ScaleIntensityRange(low, high, *self.wanted, self.clips) for low, high in ranges]
        return view_of_coded(coded).then(Mapped(partial(_in_windows, windows), view.dtype, view.channels, view.dtype))


def _in_windows(windows: Sequence[mt.ScaleIntensityRange], values: torch.Tensor) -> torch.Tensor:
    return torch.cat([plain(window(part)) for window, part in zip(windows, values.chunk(len(windows)))])


def _percentiles(coded: Coded, channels: list[int], percents: Range) -> np.ndarray:
    count = len(channels) * math.prod(coded.shape[1:])
    if coded.table is None or count <= _BY_NUMPY:
        parts = [voxels if table is None else table[voxels] for voxels, table in map(coded.channel, channels)]
        values = torch.from_numpy(np.concatenate([part.ravel("K") for part in parts]))
        return np.asarray(mt.percentile(values, np.array(percents, np.float64)), np.float32)
    distinct, counts = histogram(coded, channels)
    found = []
    for place in (count - 1) * (np.array(percents, np.float64) / 100):
        ranks = int(place), min(int(place) + 1, count - 1)
        found.append(np.quantile(distinct[np.searchsorted(np.cumsum(counts), ranks, "right")], [place % 1])[0])
    return np.array(found, np.float32)


@folds(
    mt.ScaleIntensityRangePercentilesd,
    whole_examples={
        "percentiles": lambda _: mt.ScaleIntensityRangePercentilesd("image", 5, 90, 0, 2, True, channel_wise=True),
        "relative percentiles": lambda _: mt.ScaleIntensityRangePercentilesd("image", 10, 99, -1, 1, relative=True),
    },
)
def _read_percentiles(step: Any, context: ReadContext) -> ScaleByPercentiles:
    inner = step.scaler
    require(inner.dtype is None or is_float32(inner.dtype), NOT_FLOAT32)
    percents, wanted = (inner.lower, inner.upper), (inner.b_min, inner.b_max)
    if inner.relative:
        low, high = ((inner.b_max - inner.b_min) * (percent / 100.0) + inner.b_min for percent in percents)
        wanted = low, high
    given: Any = {"percents": percents, "wanted": wanted, "clips": inner.clip, "by_channel": inner.channel_wise}
    return ScaleByPercentiles(**context.basics(step), **given)
