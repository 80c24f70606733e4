"""`Activations` and `AsDiscrete` on scores, in their array and dictionary forms."""

from __future__ import annotations

from functools import partial
from typing import Any

import monai.transforms as mt
import torch

from .._core.arrays import torch_dtype
from .._core.checks import require
from ..preparation.scan import Sample
from .argmax import argmax
from .scores import Activation, Scores, one_hot, scores_of, written


def activate(step: mt.Activations, value: Any, sigmoid: Any = None, softmax: Any = None, other: Any = None) -> Scores:
    """What `step` makes of `value` when it is called with these arguments. No voxel is touched yet."""
    scores, sigmoid, softmax = scores_of(value), sigmoid or step.sigmoid, softmax or step.softmax
    require(other is None and step.other is None, "it has a function of its own")
    require(bool(sigmoid) != bool(softmax) and step.kwargs.get("dim", 0) == 0, "it is not one activation over channels")
    require(scores.header.is_floating_point(), "its input is not floating-point")
    return scores._replace(after=(*scores.after, Activation(bool(softmax), scores.header.dtype)))


def activate_each(step: mt.Activationsd, sample: Sample) -> Sample:
    """`Activationsd`."""
    options = step.key_iterator(sample, step.sigmoid, step.softmax, step.other)
    return sample | {key: activate(step.converter, sample[key], *own) for key, *own in options}


def discretize(step: mt.AsDiscrete, value: Any, *given: Any) -> torch.Tensor:
    """What `step` makes of `value` when it is called with the `given` argmax, to_onehot, threshold and rounding."""
    own: tuple[Any, ...] = step.argmax, step.to_onehot, step.threshold, step.rounding
    takes_argmax, classes, threshold, rounding = (b if a is None else a for a, b in zip(given or own, own))
    require(step.kwargs.get("dim", 0) == 0 and step.kwargs.get("keepdim", True), "it has dim or keepdim")
    require(rounding in (None, "torchrounding") and (classes is None or type(classes) is int), "it has other options")
    scores, dtype = scores_of(value), torch_dtype(step.kwargs.get("dtype", torch.float32))
    require(takes_argmax or classes is None or len(scores.source) == 1, "it encodes several channels")
    require(not takes_argmax or classes is None or classes >= len(scores.source), "it has fewer classes than channels")
    given_dtype = torch.int64 if takes_argmax else scores.header.dtype
    scores = argmax(scores) if takes_argmax else scores
    if classes is not None:
        encoded = one_hot(scores, classes, dtype)
        if threshold is None:
            return encoded
        scores, given_dtype = scores_of(encoded), dtype
    return written(scores, len(scores.source), dtype, partial(_discrete, given_dtype, threshold, rounding))


def _discrete(dtype: torch.dtype, threshold: Any, rounding: Any, values: torch.Tensor) -> torch.Tensor:
    """One slab after the threshold and the rounding of `AsDiscrete`. MONAI would hold `values` in `dtype`."""
    if threshold is not None:
        return values.to(dtype) >= threshold
    return values.to(dtype).round() if rounding is not None and dtype.is_floating_point else values


def discretize_each(step: mt.AsDiscreted, sample: Sample) -> Sample:
    """`AsDiscreted`."""
    options = step.key_iterator(sample, step.argmax, step.to_onehot, step.threshold, step.rounding)
    return sample | {key: discretize(step.converter, sample[key], *own) for key, *own in options}
