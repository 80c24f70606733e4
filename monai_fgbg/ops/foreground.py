"""`CropForegroundd`, which finds its box in the voxels as they are stored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.transforms.utils import is_positive
from monai.utils import ensure_tuple_rep

from .._core.checks import UnsupportedError
from ..arrays.lazy_array import LazyArray
from ..arrays.samples import Sample
from ..arrays.volumes import coded_of
from ..arrays.whole import as_tensor, lifted, read_only, require_on_host, settle
from ..kernels.coded import positive_box
from .op import Notes, SampleOp
from .registry import KEYS, ReadContext, folds
from .tracing import traced


@dataclass(frozen=True, kw_only=True)
class CropToForeground(SampleOp):
    """The op of `CropForegroundd`. Only a `select_fn` of the user's gets the whole source as a tensor."""

    is_traceable = True

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        cropper, source_key = self.step.cropper, self.step.source_key
        if source_key not in sample:
            raise UnsupportedError("the sample lacks its source_key")
        source = require_on_host(lifted(settle(sample, source_key)))
        if cropper.select_fn is is_positive:
            start, end = _foreground_box(cropper, source)
        else:
            start, end = cropper.compute_bounding_box(as_tensor(read_only(source)))

        def crop(step: Any, data: Sample) -> Sample:
            corners = ((step.start_coord_key, start), (step.end_coord_key, end))
            data = data | {name: corner for name, corner in corners if name is not None}
            for key, mode in step.key_iterator(data, step.mode):
                data[key] = cropper.crop_pad(data[key], start, end, mode, lazy=False)
            return data

        return traced(self.step, sample, crop)


def _foreground_box(cropper: mt.CropForeground, source: LazyArray) -> tuple[np.ndarray, np.ndarray]:
    """MONAI works out the margins, on one line for each axis."""
    channels, rank = range(source.channels), len(source.size)
    if any(not -len(channels) <= at < len(channels) for at in cropper.channel_indices or ()):
        raise UnsupportedError("its source lacks one of its channel_indices")
    window = positive_box(coded_of(source.view), [channels[at] for at in cropper.channel_indices or channels])
    if window is None:
        raise UnsupportedError("its source has no foreground")
    margins, divisors = (ensure_tuple_rep(option, rank) for option in (cropper.margin, cropper.k_divisible))
    ends = []
    for length, inside, margin, divisor in zip(source.size, window, margins, divisors):
        line = torch.zeros(1, length, device="cpu")
        line[0, inside] = 1
        along = mt.CropForeground(margin=margin, allow_smaller=cropper.allow_smaller, k_divisible=divisor)
        ends.append(along.compute_bounding_box(line))
    start, end = map(np.concatenate, zip(*ends))
    return start, end


@folds(
    mt.CropForegroundd,
    whole_examples={
        "foreground": lambda _: mt.Compose(
            [mt.BorderPadd(KEYS, 3), mt.CropForegroundd(KEYS, "label", margin=1, k_divisible=4, allow_smaller=True)]
        )
    },
)
def _read_crop_foreground(step: mt.CropForegroundd, context: ReadContext) -> CropToForeground:
    return CropToForeground(keys=step.keys, step=step)
