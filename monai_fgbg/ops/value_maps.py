"""Fixed steps that give each voxel from itself alone.

On whole volumes MONAI's own code does that, and for small integers it runs only on a table of all their values.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.utils import ensure_tuple

from .._core.arrays import torch_dtype
from .._core.checks import require
from ..arrays.actions import Action, Eager, Effect
from ..arrays.values import Change, Mapped, view_of_coded
from ..arrays.views import View
from ..arrays.volumes import coded_of
from ..kernels.coded import Coded, decoded
from .op import ArraySpec, ArraySpecs, Effects, Generators, KeyedOp, Kind, TestInput
from .registry import ReadContext, folds, for_one_key, numbers


@dataclass(frozen=True, kw_only=True)
class MapValues(KeyedOp):
    """The op of any fixed `step` that treats each voxel alone. Some leave a plain tensor as that."""

    step: Any = field(repr=False)
    on_patches: Change | None = field(default=None, repr=False)  # since the step's code would wait for a GPU
    keeps_type: bool = False
    stacks_regions: bool = False  # it gives several channels, of a label with one or with no channel axis
    is_exact: bool = field(default=False, repr=False)
    _results: dict[Any, Mapped | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    kind = Kind.POINT

    def __deepcopy__(self, _: Any) -> MapValues:
        return self

    @property
    def gives_metadata(self) -> bool:
        return not self.keeps_type

    def exact(self, step: Any) -> MapValues:
        return MapValues(
            keys=self.keys, step=step, keeps_type=self.keeps_type, stacks_regions=self.stacks_regions, is_exact=True
        )

    def test_input(self, key: Hashable, shape: tuple[int, ...]) -> TestInput:
        return TestInput(shape, values=(0, 6))  # which gives whole numbers, as a label has

    def obstacle(self, specs: ArraySpecs) -> str | None:
        fits = all(self._pass(key, spec) for key, spec in specs.items())
        return None if fits else "it does not give one value for each voxel of its input"

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        effects = {}
        for key, spec in specs.items():
            actions: list[Action | None] = [Eager(_with_channel_axis) if self._adds_axis(spec) else None]
            effects[key] = Effect(tuple(filter(None, [*actions, self._pass(key, spec)])))
        return effects

    def _adds_axis(self, spec: ArraySpec) -> bool:
        return self.stacks_regions and self.is_exact and len(spec.size) == 2

    def _pass(self, key: Hashable, spec: ArraySpec) -> Mapped | None:
        """The step is tried on a few voxels, once for each kind of input."""
        shape = (1, 1, 1, 2) if self._adds_axis(spec) else (spec.channels, *[1] * (len(spec.size) - 1), 2)
        if (name := (key, shape, spec.dtype)) not in self._results:
            change = partial(for_one_key, self.step, key)
            try:
                result = change(torch.zeros(shape, dtype=spec.dtype, device="cpu"))
            except (RuntimeError, TypeError, ValueError):  # MONAI says why when the step runs
                result = None
            fits = isinstance(result, torch.Tensor) and result.shape[1:] == shape[1:] and not result.is_complex()
            self._results[name] = (
                Mapped(self.on_patches or change, spec.dtype, len(result), result.dtype) if fits else None
            )
        return self._results[name]


def _with_channel_axis(view: View) -> View:
    voxels, table = coded = coded_of(view)
    return view_of_coded(
        Coded(voxels[None], table) if table is None or len(table) == 1 else Coded(decoded(coded)[None])
    )


def _cut_off(threshold: float, above: bool, beyond: float, values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(~(values > threshold if above else values < threshold), beyond)


def _mapped(pairs: Sequence[tuple[float, float]], dtype: torch.dtype, labels: torch.Tensor) -> torch.Tensor:
    result = labels.to(dtype, copy=True)
    for old, new in pairs:
        result.masked_fill_(labels == old, new)
    return result


def _filtered(kept: Sequence[float], labels: torch.Tensor) -> torch.Tensor:
    is_other = torch.ones_like(labels, dtype=torch.bool)
    for number in kept:
        is_other &= labels != number
    return labels.masked_fill(is_other, 0)


@folds(mt.ThresholdIntensityd, examples={"cut off": lambda _: mt.ThresholdIntensityd("image", 0.4, False, 0.5)})
def _read_threshold(step: mt.ThresholdIntensityd, context: ReadContext) -> MapValues:
    require(numbers(step.filter.threshold, step.filter.cval), "its threshold or cval is an array")
    change = partial(_cut_off, step.filter.threshold, step.filter.above, step.filter.cval)
    return MapValues(keys=step.keys, step=step, on_patches=change)


@folds(
    mt.MapLabelValued,
    examples={"mapped labels": lambda _: mt.MapLabelValued("label", (1, 2), (0, 5))},
    whole_examples={"labels as integers": lambda _: mt.MapLabelValued("label", (1, 2), (2, 1), np.int16)},
)
def _read_label_map(step: mt.MapLabelValued, context: ReadContext) -> MapValues:
    require(numbers(*step.mapper.orig_labels, *step.mapper.target_labels), "its labels are not numbers")
    change = partial(_mapped, step.mapper.pair, torch_dtype(step.mapper.dtype))
    return MapValues(keys=step.keys, step=step, on_patches=change, keeps_type=True)


@folds(mt.LabelFilterd, examples={"filtered labels": lambda _: mt.LabelFilterd("label", (2, 7))})
def _read_label_filter(step: mt.LabelFilterd, context: ReadContext) -> MapValues:
    require(numbers(*(kept := ensure_tuple(step.converter.applied_labels))), "its labels are not numbers")
    return MapValues(keys=step.keys, step=step, on_patches=partial(_filtered, kept))


@folds(
    mt.ConvertToMultiChannelBasedOnBratsClassesd,
    whole_examples={
        "tumor regions": lambda rank: mt.Compose([mt.ConvertToMultiChannelBasedOnBratsClassesd("label")][: rank - 2])
    },
)
def _read_brats_regions(step: Any, context: ReadContext) -> MapValues:
    return MapValues(keys=step.keys, step=step, keeps_type=True, stacks_regions=True)
