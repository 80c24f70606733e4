"""`NormalizeIntensityd`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms import InvertibleTransform

from .._core.arrays import Array, to_numpy
from .._core.checks import require
from .._core.threads import map_in_threads
from ..arrays.actions import TO_FLOAT, Eager, Effect
from ..arrays.metadata import Record
from ..arrays.views import Block, View, plain_view
from ..arrays.volumes import rendered_whole
from ..geometry.grid import Shape
from ..kernels.job import ADD, DIVIDE, STANDARDIZE_NONZERO, PointOp
from ..kernels.operations import as_float32, derived, holds, measured
from ..kernels.tasks import COUNT, MEAN, VARIANCE, Numbers
from ..kernels.transfers import FetchedOnUse
from .op import ArraySpecs, Effects, Generators, KeyedOp, Kind, TestInput
from .registry import NOT_FLOAT32, ReadContext, folds, is_float32, numbers
from .statistics import Measured, channel_groups, on_a_copy


@dataclass(frozen=True, kw_only=True)
class Normalize(KeyedOp):
    """The op of `NormalizeIntensityd`. Without given `means` and `deviations`, it uses those of the input."""

    means: Sequence[float] | None
    deviations: Sequence[float] | None
    nonzero: bool
    by_channel: bool
    is_exact: bool = field(default=False, repr=False)
    kind = Kind.STATISTIC

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key, spec in specs.items():
            info: Record = {"channel_wise": self.by_channel, "nonzero": self.nonzero}
            work = Eager(partial(self._in_place, info)) if self.is_exact else Measured(partial(self._measure, info))
            effects[key] = Effect((TO_FLOAT, work), self.record(spec.size, info))
        return effects

    def exact(self, step: Any) -> Normalize:
        return replace(self, is_exact=True)

    def _in_place(self, info: Record, view: View) -> View:
        """Torch measures in float32, as in MONAI. On a whole volume, that can differ from the true mean by far."""
        voxels = rendered_whole(view).numpy()
        groups = voxels.reshape(len(voxels) if self.by_channel else 1, -1)
        measured = [None] * len(groups)
        means, deviations = self.means or measured, self.deviations or measured
        found = map_in_threads(lambda each: _normalize(*each, self.nonzero), list(zip(groups, means, deviations)))
        info.update(zip(("sub", "div", "zeroed_idx")[: 3 if self.nonzero else 2], map(list, zip(*found))))
        return plain_view(voxels)

    def test_input(self, key: Hashable, shape: Shape) -> TestInput:
        return TestInput(shape, len(self.means or self.deviations or (0, 0)) if self.by_channel else 2)

    def _measure(self, info: Record, block: Array) -> Block:
        """The record learns what was measured, since inversion needs that."""
        given = np.full((len(block) if self.by_channel else 1, 2), np.nan)
        for column, own in zip(given.T, (self.means, self.deviations)):
            column[:] = own[: len(given)] if own else np.nan
        needs_none = not (self.nonzero or np.isnan(given).any())
        found = (
            np.ones((len(given), 5)) if needs_none else measured(block, self.by_channel, self.nonzero, extremes=False)
        )
        means, negated, deviations = derived(_standardizing, 3, found, given)

        def vanished() -> list[torch.Tensor]:
            groups = zip(channel_groups(block, self.by_channel), means.tolist()) if self.trace_ids else ()
            return [torch.from_numpy(_places_of(*each)) for each in groups]

        noted = {"sub": means.tolist, "div": deviations.tolist} | ({"zeroed_idx": vanished} if self.nonzero else {})
        for name, fetch in noted.items():
            info[name] = (
                FetchedOnUse(block.device, fetch) if isinstance(block, torch.Tensor) and block.is_cuda else fetch()
            )
        if self.nonzero:
            return Block(block, (PointOp(STANDARDIZE_NONZERO, means, deviations),))
        return Block(block, (PointOp(ADD, negated), PointOp(DIVIDE, deviations)))

    def obstacle(self, specs: ArraySpecs) -> str | None:
        counts = {len(own) for own in (self.means, self.deviations) if own is not None}
        fits = not self.by_channel or all(counts <= {spec.channels} for spec in specs.values())
        return None if fits else "its subtrahend or divisor does not have one number for each channel"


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


def _standardizing(xp: Any, found: Numbers, given: Numbers) -> Sequence[Numbers]:
    measures = (found[COUNT] == 0) | xp.isnan(given)
    mean = xp.where(measures[0], as_float32(found[MEAN]), given[0])
    deviation = xp.where(measures[1], as_float32(found[VARIANCE] ** 0.5), given[1])
    return mean, -mean, deviation + (deviation == 0)


def _places_of(values: Array, value: float) -> np.ndarray:
    """The flat positions of a `value` that is not zero. Nearly always there are none."""
    may_occur = value and (
        float(value).is_integer() or not (isinstance(values, np.ndarray) and values.dtype.kind != "f")
    )
    if not may_occur or not holds(values, value):
        return np.empty(0, np.int64)
    return np.flatnonzero(to_numpy(values) == np.float32(value))


@folds(
    mt.NormalizeIntensityd,
    examples={"normalize": lambda _: on_a_copy(mt.NormalizeIntensityd("image", channel_wise=True))},
    whole_examples={"normalize nonzero": lambda _: mt.NormalizeIntensityd("label", nonzero=True)},
)
def _read_normalize(step: mt.NormalizeIntensityd, context: ReadContext) -> Normalize:
    inner: Any = step.normalizer
    require(is_float32(inner.dtype), NOT_FLOAT32)
    given = [
        own if own is None else list(own) if inner.channel_wise else [own] for own in (inner.subtrahend, inner.divisor)
    ]
    require(
        all(numbers(*own or ()) for own in given), "its subtrahend or divisor is not a plain number for each channel"
    )
    basics = context.basics(step, *[inner] * isinstance(inner, InvertibleTransform))  # since MONAI 1.6
    return Normalize(
        **basics, means=given[0], deviations=given[1], nonzero=inner.nonzero, by_channel=inner.channel_wise
    )
