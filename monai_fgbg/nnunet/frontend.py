"""From a trainer's transforms to ops, through one table. Only this module knows the classes of batchgeneratorsv2."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from .._core.checks import UnsupportedError, require
from ..compiler.report import AS_IT_IS, FOLDED
from . import cascade, intensities, targets
from .fingerprints import is_as_released, methods_of
from .intensities import Change, Intensity, OneOf
from .opaque import AsTheyAre
from .patches import Amount, BatchStep
from .spatial import ElasticWarp, Spatial

_IN_PLANE = ["Convert3DTo2DTransform", "SpatialTransform", "Convert2DTo3DTransform"]
_ON_THE_HOST = "It runs one patch at a time, and the seed does not reach it"
_EDITED = "its code is not that of a release which we know"


class Stage(NamedTuple):
    """One transform of a trainer: the `op` that stands in for it, and the `original`."""

    op: BatchStep
    original: AsTheyAre  # for a batch that a step before has given a form which `op` does not know
    name: str


class Chain(NamedTuple):
    """The transforms of a trainer: the `spatial` one that cuts the patch, the `stages` after it, and a row for each."""

    spatial: Spatial
    stages: Sequence[Stage]
    report: Sequence[tuple[str, str, str]]  # each step, what became of it, and why

    @property
    def needs_host(self) -> bool:
        """Whether a step cannot run on a GPU. Such steps also take far longer for some samples than for others."""
        return any(_needs_host(stage.op) for stage in self.stages)


def _needs_host(op: BatchStep) -> bool:
    if isinstance(op, OneOf):
        return any(map(_needs_host, op.choices))
    if isinstance(op, Intensity):
        return getattr(op.change, "func", op.change) in (intensities.filter_by_median, intensities.sharpen)
    return isinstance(op, (AsTheyAre, cascade.Classes))


def read(transforms: Any, box: tuple[int, ...], rank: int) -> Chain:
    """The `Chain` for a trainer's transforms. Boxes have three axes, of which the steps see the last `rank`."""
    steps, spatial, report = list(_flat(transforms)), Spatial(box), []
    names = list(map(_kind, steps))
    leading = 3 if names[:3] == _IN_PLANE and rank == 3 else int(names[:1] == ["SpatialTransform"])
    reasons = {"SpatialTransform": "it is not the first step"}
    if leading:
        try:
            require(all(map(_is_as_released, steps[:leading])), _EDITED)
            spatial = _spatial(steps[leading // 2], box, rank - leading // 2)
            report = [(name, FOLDED, "only what the patch shows is read") for name in names[:leading]]
            steps = steps[leading:]
        except UnsupportedError as reason:
            reasons = dict.fromkeys(_IN_PLANE, str(reason))
    stages: list[Stage] = []
    for step in steps:
        is_by_chance = _kind(step) == "RandomTransform" and _is_as_released(step)
        inner, prob = (step.transform, step.apply_probability) if is_by_chance else (step, None)
        name = type(inner).__name__
        try:
            require(_kind(inner) not in reasons, reasons.get(_kind(inner), ""))
            op = _op(step)
            stages.append(Stage(op, AsTheyAre([inner], prob), name))
            report.append((name, FOLDED, "for the whole batch"))
        except UnsupportedError as reason:
            last = stages[-1].op if stages else None
            earlier = stages.pop().original.steps if isinstance(last, AsTheyAre) and last.prob is None else []
            opaque = AsTheyAre([*earlier, step]) if earlier else AsTheyAre([inner], prob)
            stages.append(Stage(opaque, opaque, name))
            report.append((name, AS_IT_IS, f"{reason}. {_ON_THE_HOST}"))
    return Chain(spatial, stages, report)


def _op(step: Any) -> Any:
    require(_kind(step) in TABLE, "we have no code for it")
    require(_is_as_released(step), _EDITED)
    return TABLE[_kind(step)](step)


def _is_as_released(step: Any) -> bool:
    return is_as_released(_kind(step), methods_of(step))


def _by_chance(step: Any) -> BatchStep:
    op = _op(step.transform)
    require(isinstance(op, (Intensity, OneOf, targets.Mirror, cascade.Classes)), "it is inside a RandomTransform")
    return replace(op, prob=op.prob * step.apply_probability)


def _one_of(step: Any) -> BatchStep:
    choices = list(map(_op, step.list_of_transforms))
    require(all(isinstance(own, Intensity) for own in choices), "not all of its choices change intensities")
    return OneOf(choices)


def _kind(step: Any) -> str:
    """A subclass may do anything, so only the library's own classes count."""
    return type(step).__name__ if type(step).__module__.startswith("batchgeneratorsv2.") else ""


def _flat(step: Any) -> Iterator[Any]:
    if _kind(step) == "ComposeTransforms" and _is_as_released(step):
        for inner in step.transforms:
            yield from _flat(inner)
    elif step is not None:
        yield step


def _amount(step: Any, name: str) -> Amount:
    given = getattr(step, name)
    parts_at_one = _kind(given) == "BGContrast"
    require(not parts_at_one or _is_as_released(given), _EDITED)
    given = given.contrast_range if parts_at_one else given
    require(not callable(given), f"its {name} is a function; give it a range")
    low, high = (given, given) if isinstance(given, Real) else given
    return Amount(float(low), float(high), parts_at_one)


def _spatial(step: Any, box: tuple[int, ...], rank: int) -> Spatial:
    size = (*box[: 3 - rank], *map(int, step.patch_size))
    require(len(size) == 3 and all(own <= most for own, most in zip(size, box)), "its patch is larger than the box")
    for name in ("random_crop", "align_corners"):
        require(not getattr(step, name), f"it has {name}")
    require({step.mode_image, step.mode_seg} <= {"bilinear", "nearest"}, "its mode is neither bilinear nor nearest")
    require(step.seg_tiebreak == "nearest", "it has another seg_tiebreak")
    paddings = (step.padding_mode_image, step.padding_value_image), (step.border_mode_seg, step.padding_value_seg)
    require(all(mode in ("zeros", "constant") for mode, _ in paddings), "it does not pad with a constant")
    image_fill, label_fill = (value * (mode == "constant") for mode, value in paddings)
    require(image_fill % 1 == 0, "it pads the image with a fraction")
    turning = step.p_rotation, step.p_rot_per_axis, _amount(step, "rotation")
    scaling = step.p_scaling, step.p_synchronize_scaling_across_axes, _amount(step, "scaling")
    blending = step.mode_image == "bilinear", step.mode_seg == "bilinear"
    return Spatial(size, rank == 2, *turning, *scaling, *blending, (image_fill, label_fill), _elastic(step))


def _elastic(step: Any) -> ElasticWarp | None:
    if not step.p_elastic_deform:
        return None
    scales = _amount(step, "elastic_deform_scale"), step.p_synchronize_def_scale_across_axes
    return ElasticWarp(
        step.p_elastic_deform, *scales, _amount(step, "elastic_deform_magnitude"), step.center_deformation
    )


def _intensity(step: Any, change: Change, amount: str) -> Intensity:
    channels = getattr(step, "allowed_channels", None)
    settings = step.p_per_channel, step.synchronize_channels, getattr(step, "synchronize_axes", True)
    return Intensity(change, _amount(step, amount), 1.0, *settings, None if channels is None else tuple(channels))


def _gamma(step: Any) -> BatchStep:
    require(step.p_retain_stats in (0, 1), "its p_retain_stats is neither 0 nor 1")
    return _intensity(step, partial(intensities.change_gamma, step.p_invert_image, bool(step.p_retain_stats)), "gamma")


def _filter(step: Any, change: Change, amount: Amount) -> BatchStep:
    require(step.p_same_for_each_channel in (0, 1), "its p_same_for_each_channel is neither 0 nor 1")
    return Intensity(change, amount, 1.0, step.p_per_channel, bool(step.p_same_for_each_channel))


def _sharpening(step: Any) -> BatchStep:
    require(not step.p_same_for_each_channel or step.p_clamp_intensities in (0, 1), "its channels are clamped together")
    return _filter(step, partial(intensities.sharpen, step.p_clamp_intensities), _amount(step, "strength"))


def _morphology(step: Any) -> BatchStep:
    names = [own.__name__ for own in step.any_of_these if getattr(own, "__module__", "") == type(step).__module__]
    require(len(names) == len(step.any_of_these), "it has an operator of its own")
    operators, radii = [cascade.OPERATORS[name] for name in names], _amount(step, "strel_size")
    return cascade.Morphology(tuple(step.channel_idx), step.p_per_label, operators=operators, radii=radii)


TABLE: dict[str, Callable[[Any], BatchStep]] = {
    "RandomTransform": _by_chance,
    "OneOfTransform": _one_of,
    "MedianFilterTransform": lambda step: _filter(step, intensities.filter_by_median, _amount(step, "filter_size")),
    "SharpeningTransform": _sharpening,
    "ApplyRandomBinaryOperatorTransform": _morphology,
    "RemoveRandomConnectedComponentFromOneHotEncodingTransform": lambda step: cascade.ComponentRemoval(
        tuple(step.channel_idx),
        step.p_per_label,
        largest_share=step.dont_do_if_covers_more_than_x_percent,
        other_prob=step.fill_with_other_class_p,
    ),
    "GaussianNoiseTransform": lambda step: _intensity(step, intensities.add_noise, "noise_variance"),
    "GaussianBlurTransform": lambda step: _intensity(step, intensities.blur, "blur_sigma"),
    "MultiplicativeBrightnessTransform": lambda step: _intensity(step, intensities.brighten, "multiplier_range"),
    "ContrastTransform": lambda step: _intensity(
        step, partial(intensities.change_contrast, step.preserve_range), "contrast_range"
    ),
    "SimulateLowResolutionTransform": lambda step: _intensity(
        step, partial(intensities.lower_resolution, tuple(step.ignore_axes or ())), "scale"
    ),
    "GammaTransform": _gamma,
    "MirrorTransform": lambda step: targets.Mirror(tuple(step.allowed_axes)),
    "MaskImageTransform": lambda step: partial(
        targets.mask, step.apply_to_channels, step.channel_idx_in_seg, step.set_outside_to
    ),
    "RemoveLabelTransform": lambda step: partial(
        targets.relabel, step.label_value, step.set_to, step.segmentation_channels
    ),
    "MoveSegAsOneHotToDataTransform": lambda step: partial(
        targets.move_to_image, step.source_channel_idx, step.all_labels, step.remove_channel_from_source
    ),
    "ConvertSegmentationToRegionsTransform": lambda step: partial(
        targets.to_regions, [region.int().tolist() for region in step.regions], step.channel_in_seg
    ),
    "DownsampleSegForDSTransform": lambda step: partial(targets.downsample, step.ds_scales),
}
