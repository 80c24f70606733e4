"""From nnU-Net's logits to labels on the grid of the original scan, without resampling every class.

nnU-Net's export asks its configuration to resample the logits, and its label manager to make labels of them. We hand
it objects that do both in the first call. It then undoes the crop and the transpose, and writes the files, as always.
Where it keeps the probabilities, the label manager that we hand it works on pieces that fit into the cache.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.checks import UnsupportedError, require
from .._core.warnings import warn
from ..arrays.actions import Warp, merged
from ..arrays.scores import argmax
from ..arrays.views import plain_view
from ..arrays.volumes import narrow_values
from ..geometry.maps import resize_map
from ..kernels.job import BORDER
from ..kernels.winners import FLOAT16_DIGITS, FLOAT32_DIGITS
from .overrides import Overridden

Resampling = Callable[[Any, Sequence[int]], Any]  # of channel-first logits, to a spatial shape
_TRIAL_SHAPES = (5, 6, 4), (9, 11, 7)
_FEW_LOGITS = 1 << 21  # for whose argmax no kernel is worth loading
_PIECE = 1 << 14  # voxels
# The code of these has a fingerprint.
_LABEL_MANAGER = "nnunetv2.utilities.label_handling.label_handling.LabelManager"
_RESAMPLINGS = (
    "nnunetv2.preprocessing.resampling.default_resampling.resample_data_or_seg_to_shape",
    "nnunetv2.preprocessing.resampling.resample_torch.resample_torch_fornnunet",
)


class _Labels(NamedTuple):
    """Takes the place of the resampled logits."""

    labels: np.ndarray


def convert(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Stands in for nnU-Net's `convert_predicted_logits_to_segmentation_with_correct_shape`, which is `original`."""
    arguments = inspect.signature(original).bind(*given, **named).arguments
    manager, configuration = arguments["label_manager"], arguments["configuration_manager"]
    if _is_known(manager):
        if arguments.get("return_probabilities"):
            arguments["label_manager"] = _for_probabilities(manager)
        else:
            arguments["label_manager"], arguments["configuration_manager"] = _for_labels(manager, configuration)
    return original(**arguments)


def resample_and_save(original: Callable[..., None], *given: Any, **named: Any) -> None:
    """Stands in for the `original` of this name, which writes the labels for the next stage of a cascade."""
    arguments = inspect.signature(original).bind(*given, **named).arguments
    plans, configuration = arguments["plans_manager"], arguments["configuration_manager"]
    if _is_known(manager := plans.get_label_manager(arguments["dataset_json_dict_or_file"])):
        manager, arguments["configuration_manager"] = _for_labels(manager, configuration)
        arguments["plans_manager"] = Overridden(plans, get_label_manager=lambda _: manager)
    original(**arguments)


def _full_name(code: Any) -> str:
    return f"{code.__module__}.{getattr(code, '__name__', '')}"


def _is_known(manager: Any) -> bool:
    if not (is_known := _full_name(type(manager)) == _LABEL_MANAGER):
        warn(f"nnU-Net's own export runs, which is slower, because its label manager is a {type(manager).__name__}.")
    return is_known


def _for_probabilities(manager: Any) -> Overridden:
    def activated(logits: Any) -> torch.Tensor:
        logits = torch.as_tensor(logits)
        probabilities = torch.from_numpy(np.empty(logits.shape, np.float32))  # NumPy asks for huge pages
        for piece, out in zip(logits.flatten(1).split(_PIECE, 1), probabilities.flatten(1).split(_PIECE, 1)):
            out.copy_(manager.apply_inference_nonlin(piece))
        return probabilities

    def labels_of(probabilities: torch.Tensor) -> torch.Tensor:
        labels = torch.empty(probabilities.shape[1:], dtype=torch.int32)
        for piece, out in zip(probabilities.flatten(1).split(_PIECE, 1), labels.view(-1).split(_PIECE)):
            out.copy_(manager.convert_probabilities_to_segmentation(piece))
        return labels

    def uncropped(probabilities: torch.Tensor, box: Any, shape: Sequence[int]) -> Any:
        is_whole = probabilities.shape[1:] == tuple(shape)
        return probabilities if is_whole else manager.revert_cropping_on_probabilities(probabilities, box, shape)

    return Overridden(
        manager,
        apply_inference_nonlin=activated,
        convert_probabilities_to_segmentation=labels_of,
        revert_cropping_on_probabilities=uncropped,
    )


def _for_labels(manager: Any, configuration: Any) -> tuple[Overridden, Overridden]:
    def unwrapped(logits: Any) -> Any:
        return logits.labels if isinstance(logits, _Labels) else manager.convert_logits_to_segmentation(logits)

    return Overridden(manager, convert_logits_to_segmentation=unwrapped), Overridden(
        configuration,
        resampling_fn_probabilities=partial(_resampled, configuration.resampling_fn_probabilities, manager),
    )


def _resampled(function: Any, manager: Any, logits: Any, shape: Sequence[int], *spacings: Any) -> Any:
    def resample(values: Any, size: Sequence[int]) -> Any:
        return function(values, size, *spacings)

    name, shape = _full_name(getattr(function, "func", function)), tuple(map(int, shape))
    if name.endswith(".no_resampling_hack") or (name in _RESAMPLINGS and shape == logits.shape[1:]):
        logits = resample(logits, shape)
        if math.prod(logits.shape) < _FEW_LOGITS:
            return logits
        return _Labels(_labels(lambda values, _: values, manager, torch.as_tensor(logits), tuple(logits.shape[1:])))
    try:
        require(name in _RESAMPLINGS, f"the plans resample with {name}")
        _require_equal_labels(resample, manager, len(logits))
        return _Labels(_labels(resample, manager, torch.as_tensor(logits), shape))
    except UnsupportedError as reason:
        warn(f"nnU-Net's own export runs, which is slower, because {reason}.")
        return resample(logits, shape)


def _require_equal_labels(resample: Resampling, manager: Any, channels: int) -> None:
    """The plans can give the function any arguments, so it is tried on a few voxels."""
    logits = np.random.default_rng(0).standard_normal((channels, *_TRIAL_SHAPES[0]), np.float32)
    mine = _labels(resample, manager, torch.from_numpy(logits), _TRIAL_SHAPES[1])
    theirs = np.asarray(manager.convert_logits_to_segmentation(resample(logits, _TRIAL_SHAPES[1])))
    require(np.array_equal(mine, theirs), "its resampling function has arguments that we do not know")


def _labels(resample: Resampling, manager: Any, logits: torch.Tensor, shape: tuple[int, ...]) -> np.ndarray:
    picks = [_picks(resample, axis, *lengths) for axis, lengths in enumerate(zip(logits.shape[1:], shape))]
    size = tuple(new if picked is None else old for old, new, picked in zip(logits.shape[1:], shape, picks))
    warps = (
        ()
        if size == logits.shape[1:]
        else (Warp(resize_map(tuple(logits.shape[1:]), size, False), size, True, BORDER),)
    )
    # nnU-Net's default rounds what it has blended to the float16 of the logits, which makes ties.
    is_half = torch.as_tensor(resample(logits.new_zeros(1, 2, 2, 2), (3, 3, 3))).dtype is torch.float16

    def best(scores: torch.Tensor) -> np.ndarray:
        view = reduce(merged, warps, plain_view(scores))
        return np.asarray(narrow_values(argmax(view, FLOAT16_DIGITS if is_half else FLOAT32_DIGITS)))[0]

    if manager.has_regions:  # a sigmoid is above a half where the logit is above zero
        labels = np.zeros(size, np.min_scalar_type(max(manager.regions_class_order)))
        for channel, label in zip(logits, manager.regions_class_order):
            np.copyto(labels, label, "unsafe", best(torch.stack([torch.zeros_like(channel), channel])) > 0)
    else:
        labels = best(logits)
    for axis, picked in enumerate(picks):
        labels = labels if picked is None else labels.take(picked, axis)
    return labels


def _picks(resample: Resampling, axis: int, old: int, new: int) -> np.ndarray | None:
    """The voxels that `resample` picks along `axis`, as it does for thick slices, or None if it blends linearly."""
    ramp, size = np.arange(old, dtype=np.float32), [new if other == axis else 1 for other in range(3)]
    places = np.asarray(resample(ramp.reshape(1, *[-1 if other == axis else 1 for other in range(3)]), size)).ravel()
    require(len(places) == new, "its resampling function does not give the shape of the scan")
    if np.allclose(places, ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1), 0, 1e-3):
        return None
    require(np.isin(places, ramp).all(), "its resampling function is neither linear nor nearest neighbor")
    return places.astype(np.intp)
