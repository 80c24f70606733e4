"""Our indexers and croppers in the place of MONAI's, with their arguments and their random state."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

import monai
import monai.transforms as mt
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Randomizable
from packaging.version import Version
from torch.nn.functional import interpolate

from ..._core.arrays import plain
from ...runtime.introspection import reachable
from ...runtime.trace_ids import Retraced
from ...transforms.class_crop import RandCropByLabelClasses, RandCropByLabelClassesd
from ...transforms.class_indices import ClassesToIndices, ClassesToIndicesd
from ...transforms.compose import is_cacheable, with_steps
from ...transforms.cropper import Cropper, Cropperd
from ...transforms.fgbg_indices import FgBgToIndices, FgBgToIndicesd
from ...transforms.options import built_from
from ...transforms.pos_neg_crop import RandCropByPosNegLabel, RandCropByPosNegLabeld
from ...transforms.uniform_crop import (
    RandSpatialCrop,
    RandSpatialCropd,
    RandSpatialCropSamples,
    RandSpatialCropSamplesd,
)
from ...transforms.weighted_crop import RandWeightedCrop, RandWeightedCropd

OURS = {
    getattr(mt, kind.__name__): kind
    for kind in (
        *(FgBgToIndices, FgBgToIndicesd, ClassesToIndices, ClassesToIndicesd),
        *(RandCropByPosNegLabel, RandCropByPosNegLabeld, RandCropByLabelClasses, RandCropByLabelClassesd),
        *(RandWeightedCrop, RandWeightedCropd),
        *(RandSpatialCrop, RandSpatialCropd, RandSpatialCropSamples, RandSpatialCropSamplesd),
    )
}


def own_copy(step: Any, memo: dict[int, Any], swaps: Callable[[Any], bool] | None = None) -> Any:
    """A chain like `step`, that can be seeded and run without touching `step`.

    With `swaps`, our transforms take the place of MONAI's, and that function has the last word on dictionary croppers.
    Deterministic steps are shared, since they may hold what cannot be copied. A step that occurs twice stays one.
    """
    if id(step) not in memo:
        memo[id(step)] = _copied(step, memo, swaps)
    return memo[id(step)]


def _copied(step: Any, memo: dict[int, Any], swaps: Callable[[Any], bool] | None) -> Any:
    if isinstance(step, Compose) and type(step).set_random_state is Compose.set_random_state:
        chain = with_steps(step, [own_copy(inner, memo, swaps) for inner in step.transforms])
        chain.R = copy.deepcopy(step.R, memo)
        return chain
    is_cropper = isinstance(step, mt.MapTransform) and isinstance(step, mt.Randomizable)
    if swaps and type(step) in OURS and (not is_cropper or swaps(step)) and (ours := swapped(step, memo)) is not None:
        return ours
    if not isinstance(step, (mt.Randomizable, Cropper, Cropperd, Retraced)):
        for inner in step.users_steps if hasattr(type(step), "users_steps") else ():
            memo.setdefault(id(inner), inner)  # so that a copy of `Retraced` goes on naming what this shares
        return step
    try:
        return make_thread_safe(copy.deepcopy(step, memo))
    except Exception:  # each object that refuses has an error of its own
        shallow = copy.copy(step)
        vars(shallow).update(
            {name: own_copy(part, memo) for name, part in vars(step).items() if isinstance(part, mt.Randomizable)}
        )
        if "R" in vars(step):
            vars(shallow)["R"] = copy.deepcopy(vars(step)["R"], memo)
        return shallow


def parts(step: Any) -> list[Any]:
    """A transform, the array form inside it, and so on."""
    inner = getattr(step, "cropper", None) or getattr(step, "converter", None)
    return [step] if inner is None else [step, *parts(inner)]


def swapped(step: Any, memo: dict[int, Any]) -> Any:
    """Our transform with the arguments of MONAI's `step`, or None if we have none for exactly that class."""
    if type(step) not in OURS or not all(type(part) in OURS for part in parts(step)):
        return None
    arguments = {name: value for part in reversed(parts(step)) for name, value in vars(part).items()}
    ours = built_from(OURS[type(step)], arguments, lazy=getattr(step, "lazy", False), copy=False)
    for mine, theirs in zip(parts(ours), parts(step)):
        memo[id(theirs)] = mine
        if "R" in vars(theirs):
            Randomizable.set_random_state(mine, state=copy.deepcopy(theirs.R, memo))
            mine._seeded_in = os.getpid()
        if isinstance(mine, Cropper):
            mine._inverse_is_optional = not isinstance(theirs, mt.InvertibleTransform)
        if hasattr(theirs, "pos_ratio"):
            mine.pos_ratio = theirs.pos_ratio
    return ours


def is_ours(step: Any) -> bool:
    """Whether the class of `step` is one of this package's. A user's subclass is not, since it may do anything."""
    return type(step).__module__.startswith("monai_fgbg.")


class RandSimulateLowResolution(mt.RandSimulateLowResolution):
    """MONAI's step of this name, made safe for threads.

    MONAI 1.5 turns `track_meta` off for the whole process while it resizes, and two threads can leave it off.
    """

    def __call__(self, img: Any, randomize: bool = True) -> Any:
        if randomize:
            self.randomize()
        if not self._do_transform:
            return img
        voxels = torch.as_tensor(plain(img)).float()[None]
        size = voxels.shape[2:]
        coarse = interpolate(
            voxels, [round(n * self.zoom_factor) for n in size], mode=_mode(self.downsample_mode, size)
        )
        up = _mode(self.upsample_mode, size)
        blends = up.endswith(("linear", "cubic"))
        result = MetaTensor(interpolate(coarse, size, mode=up, align_corners=self.align_corners if blends else None)[0])
        return result.copy_meta_from(img)


def _mode(mode: Any, size: torch.Size) -> str:
    return ("linear", "bilinear", "trilinear")[len(size) - 1] if str(mode).endswith("linear") else str(mode)


def make_thread_safe(own_step: Any) -> Any:
    """`own_step`, which must be our own copy, with that class in place of MONAI's."""
    if Version(monai.__version__).release < (1, 6):
        for part in reachable(own_step):
            if type(part) is mt.RandSimulateLowResolution:
                part.__class__ = RandSimulateLowResolution
    return own_step


_RESAMPLERS = (
    mt.Affined,
    mt.RandAffined,
    mt.Rotated,
    mt.RandRotated,
    mt.Spacingd,
    mt.SpatialResampled,
    mt.ResampleToMatchd,
)


_RESIZERS = mt.Zoomd, mt.RandZoomd, mt.Resized


_BY_ORDER = {0: "nearest", 1: "bilinear"}


def _adopt_overrides(chain: mt.Compose) -> None:
    """For running our own copy of a lazy `chain` at once: its warps take the `overrides` as their own options."""
    for at, step in enumerate(chain.transforms):
        if isinstance(step, mt.Compose):
            step.overrides = {**(chain.overrides or {}), **(step.overrides or {})}
            _adopt_overrides(step)
        elif chain.overrides and isinstance(step, (*_RESAMPLERS, *_RESIZERS)):
            own: Any = copy.copy(step) if is_cacheable(step) else step  # deterministic steps are shared
            for name in [name for name in ("mode", "padding_mode") if name in vars(own)]:
                given = [
                    chain.overrides.get(key, {}).get(name, value) for key, value in zip(own.keys, getattr(own, name))
                ]
                setattr(own, name, tuple(_BY_ORDER.get(each, each) for each in given))
            if isinstance(step, mt.Resized):  # torch takes no align_corners for other modes
                own.align_corners = tuple(
                    each if "linear" in mode else None for each, mode in zip(own.align_corners, own.mode)
                )
            chain.transforms = (*chain.transforms[:at], own, *chain.transforms[at + 1 :])


def as_eager(chain: mt.Compose) -> mt.Compose:
    """Our own copy of a lazy `chain`, with settings under which its steps run at once."""
    _adopt_overrides(chain)
    eager = with_steps(chain, chain.transforms)
    eager._lazy = False  # the property would also set it on the steps, some of which are the user's
    return eager
