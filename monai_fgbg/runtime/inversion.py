"""Undoing folded steps, by their own `inverse` or by one resampling."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from monai.transforms import InvertibleTransform

from .compose import leaves
from .one_record import resampled_back, was_resampled
from .program import Group
from .samples import Sample


def group_inverted(group: Group, patch: Sample, allow_missing_keys: bool) -> Sample:
    may_be_resampled = group.resample_once and (group.has_warps or group.crop_at is not None)
    sample = patch
    for step in reversed(group.steps):
        if may_be_resampled and (resampled := [key for key in group.keys if was_resampled(sample.get(key))]):
            sample = sample | {key: resampled_back(sample[key]) for key in set(resampled)}
            break
        sample = inverse_of(step.transform, sample, allow_missing_keys)
    return sample if group.boxes is None else group.boxes.moved_back(patch, sample)


def inverse_of(step: object, data: Any, allow_missing_keys: bool) -> Any:
    """`Invertd` allows missing keys only on the steps that it can see, so this passes that on."""
    if not isinstance(step, InvertibleTransform):
        return data
    with _allowing_missing_keys(list(leaves(step, any_order=True)) if allow_missing_keys else []):
        return step.inverse(data)


@contextmanager
def _allowing_missing_keys(steps: list[Any]) -> Iterator[None]:
    strict = [step for step in steps if getattr(step, "allow_missing_keys", None) is False]
    for step in strict:
        step.allow_missing_keys = True
    try:
        yield
    finally:
        for step in strict:
            step.allow_missing_keys = False
