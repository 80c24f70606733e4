"""From nnU-Net's logits to labels on the grid of the original scan, without resampling every class.

nnU-Net's export asks its configuration to resample the logits, and its label manager to make labels of them. We hand
it objects that do both in the first call. It then undoes the crop and the transpose, and writes the files, as always.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor

from .._core.checks import UnsupportedError, require
from .._core.warnings import warn
from ..arrays.actions import Warp
from ..geometry.maps import resize_map
from ..kernels.job import BORDER
from ..postprocessing.argmax import winners
from ..postprocessing.scores import Scores

Resampling = Callable[[Any, Sequence[int]], Any]  # of channel-first logits, to a spatial shape
_TRIAL_SHAPES = (5, 6, 4), (9, 11, 7)


class _With:
    """An object that is like `inner`, but for the given attributes. Worker processes can unpickle it."""

    def __init__(self, inner: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self._inner, name)


class _Labels(NamedTuple):
    """Takes the place of the resampled logits."""

    labels: np.ndarray


def managers_for_export(plans: Any, configuration: Any, dataset_json: Any) -> tuple[Any, Any]:
    """Stand-ins for nnU-Net's managers of `plans` and `configuration`, with which its export keeps no probabilities."""
    manager = plans.get_label_manager(dataset_json)
    unwrapping = _With(manager, convert_logits_to_segmentation=partial(_unwrapped, manager))
    resampling = partial(_resampled, configuration.resampling_fn_probabilities, manager)
    return _With(plans, get_label_manager=partial(_same, unwrapping)), _With(
        configuration, resampling_fn_probabilities=resampling
    )


@contextmanager
def fast_export(owner: Any) -> Iterator[None]:
    """A context in which this one trainer or predictor has the stand-ins of `managers_for_export`."""
    before = owner.plans_manager, owner.configuration_manager
    owner.plans_manager, owner.configuration_manager = managers_for_export(*before, owner.dataset_json)
    try:
        yield
    finally:
        owner.plans_manager, owner.configuration_manager = before


def _same(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _unwrapped(manager: Any, logits: Any) -> Any:
    return logits.labels if isinstance(logits, _Labels) else manager.convert_logits_to_segmentation(logits)


def _resampled(function: Any, manager: Any, logits: Any, shape: Sequence[int], *spacings: Any) -> Any:
    def resample(values: Any, size: Sequence[int]) -> Any:
        return function(values, size, *spacings)

    try:
        _require_equal_labels(resample, manager, len(logits))
        return _Labels(_labels(resample, manager, torch.as_tensor(logits), tuple(map(int, shape))))
    except UnsupportedError as reason:
        warn(f"nnU-Net's own export runs, which is slower, because {reason}.")
        return resample(logits, shape)


def _require_equal_labels(resample: Resampling, manager: Any, channels: int) -> None:
    """The plans can name any function and any label manager, so both are tried on a few voxels."""
    logits = np.random.default_rng(0).standard_normal((channels, *_TRIAL_SHAPES[0]), np.float32)
    mine = _labels(resample, manager, torch.from_numpy(logits), _TRIAL_SHAPES[1])
    theirs = np.asarray(manager.convert_logits_to_segmentation(resample(logits, _TRIAL_SHAPES[1])))
    require(np.array_equal(mine, theirs), "its resampling function or its label manager is not one that we know")


def _labels(resample: Resampling, manager: Any, logits: torch.Tensor, shape: tuple[int, ...]) -> np.ndarray:
    picks = [_picks(resample, axis, *lengths) for axis, lengths in enumerate(zip(logits.shape[1:], shape))]
    size = tuple(new if own is None else old for old, new, own in zip(logits.shape[1:], shape, picks))
    warps = (
        ()
        if size == logits.shape[1:]
        else (Warp(resize_map(tuple(logits.shape[1:]), size, False), size, True, BORDER),)
    )
    # nnU-Net's default rounds what it has blended to the float16 of the logits, which makes ties.
    is_half = torch.as_tensor(resample(logits.new_zeros(1, 2, 2, 2), (3, 3, 3))).dtype is torch.float16

    def best(scores: torch.Tensor) -> np.ndarray:
        return winners(Scores(MetaTensor([]), scores, scores.device, spatial=warps), is_half)[0].numpy()

    if manager.has_regions:  # a sigmoid is above a half where the logit is above zero
        labels = np.zeros(size, np.min_scalar_type(max(manager.regions_class_order)))
        for channel, label in zip(logits, manager.regions_class_order):
            np.copyto(labels, label, "unsafe", best(torch.stack([torch.zeros_like(channel), channel])) > 0)
    else:
        labels = best(logits)
    for axis, own in enumerate(picks):
        labels = labels if own is None else labels.take(own, axis)
    return labels


def _picks(resample: Resampling, axis: int, old: int, new: int) -> np.ndarray | None:
    """The voxels that `resample` picks along `axis`, as it does for thick slices, or None if it blends linearly."""
    ramp, size = np.arange(old, dtype=np.float32), [new if own == axis else 1 for own in range(3)]
    places = np.asarray(resample(ramp.reshape(1, *[-1 if own == axis else 1 for own in range(3)]), size)).ravel()
    require(len(places) == new, "its resampling function does not give the shape of the scan")
    if np.allclose(places, ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1), 0, 1e-3):
        return None
    require(np.isin(places, ramp).all(), "its resampling function is neither linear nor nearest neighbor")
    return places.astype(np.intp)
