"""The steps that clean up labels, in their dictionary and array forms. Labels stay in a small dtype through them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import get_track_meta
from monai.utils import convert_to_tensor

from .._core.arrays import numpy_if_on_host, plain
from ..arrays.lazy_array import LazyArray
from ..arrays.samples import Sample
from ..arrays.views import plain_view
from ..arrays.whole import narrow_tensor, with_narrow_values
from ..labels import steps
from .op import Notes, SampleOp
from .registry import ReadContext, folds

EACH_CLASS = "the small objects of each class go, where MONAI would keep those that touch another class"

_CLEANERS: dict[type, Callable[[Any, Any], Any]] = {
    mt.KeepLargestConnectedComponent: steps.keep_largest_connected_component,
    mt.FillHoles: steps.fill_holes,
    mt.RemoveSmallObjects: steps.remove_small_objects,
}


@dataclass(frozen=True, kw_only=True)
class CleanUp(SampleOp):
    """The op of these steps. Its `step` is the array form. It is faster than MONAI's at any size."""

    def require_suitable(self, sample: Sample) -> None:
        """Any sample is."""

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        return sample | {key: self._cleaned(with_narrow_values(sample, key), notes) for key in self.present(sample)}

    def _cleaned(self, value: Any, notes: Notes) -> Any:
        clean, removes = _CLEANERS[type(self.step)], type(self.step) is mt.RemoveSmallObjects
        if type(value) is LazyArray:
            labels = narrow_tensor(value) if value.metadata.has_metadata else plain(narrow_tensor(value))
        elif isinstance(value, (np.ndarray, torch.Tensor)) and not removes:
            labels = convert_to_tensor(value, track_meta=get_track_meta())
        else:
            labels = value
        cleaned = clean(self.step, labels)
        if removes and self.step.independent_channels and plain(labels).max() > 1:
            notes.correct(EACH_CLASS)
        if type(value) is not LazyArray:
            return cleaned
        return value._replace(view=plain_view(numpy_if_on_host(plain(cleaned)))._replace(dtype=value.view.dtype))


@folds(
    mt.KeepLargestConnectedComponentd,
    mt.KeepLargestConnectedComponent,
    whole_examples={"largest component": lambda _: mt.KeepLargestConnectedComponentd("label", connectivity=1)},
)
@folds(mt.FillHolesd, mt.FillHoles, whole_examples={"filled holes": lambda _: mt.FillHolesd("label", connectivity=1)})
@folds(
    mt.RemoveSmallObjectsd,
    mt.RemoveSmallObjects,
    whole_examples={
        "small objects": lambda _: mt.Compose(
            [mt.ThresholdIntensityd("label", 1.5, above=False), mt.RemoveSmallObjectsd("label", 3)]
        )
    },
)
def _read_clean_up(step: Any, context: ReadContext) -> CleanUp:
    return CleanUp(keys=context.basics(step)["keys"], step=getattr(step, "converter", step))
