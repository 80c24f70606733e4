"""`Spacingd`, `Orientationd` and their kin. `resample_once` can merge them with other warps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import LazyAttr, MetaKeys

from .._core.arrays import to_numpy
from .._core.checks import UnsupportedError, require
from .._core.names import file_name
from ..arrays.actions import Effect, Move
from ..geometry.grid import Shape
from ..geometry.maps import with_rank
from .op import ArraySpecs, Effects, Generators
from .registry import KEYS, MODES, ReadContext, folds
from .tracing import Traced
from .warp_options import modes_of
from .warps import WarpOp


@dataclass(frozen=True, kw_only=True)
class Regrid(WarpOp):
    """A new spacing or orientation, whose `grids` follow from the affines. Without `modes`, it only moves voxels."""

    grids: Callable[[ArraySpecs], Mapping[Hashable, tuple[np.ndarray, Shape]]]  # a pure function

    is_traceable = True

    def draw(self, generators: Generators, specs: ArraySpecs) -> Effects:
        for key, spec in specs.items():
            if not np.isfinite(spec.affine).all() or np.linalg.matrix_rank(spec.affine) < len(spec.affine):
                raise ValueError(
                    f"The affine of {key!r} of {file_name(spec.meta) or 'the sample'} is singular or not finite, so it "
                    f"has no spacing or orientation: {spec.affine[:-1].tolist()}. Mend the header of that file."
                )
        return {
            key: self.merging(key, matrix, size) if self.modes else Effect((Move(matrix, size),), None, matrix)
            for key, (matrix, size) in self.grids(specs).items()
        }

    def obstacle(self, specs: ArraySpecs) -> str | None:
        return None if get_track_meta() else "it needs the metadata that set_track_meta(False) drops"


def _lazy_grids(
    kind: type, arguments: Mapping[str, Any], specs: ArraySpecs
) -> dict[Hashable, tuple[np.ndarray, Shape]]:
    """The map and the size for each key, which the lazy mode of a new step of `kind` works out on a single voxel."""
    step, stand_ins = kind(**arguments, allow_missing_keys=True), {}
    for key, spec in specs.items():
        ndim, space = len(spec.size) + 1, {name: spec.meta[name] for name in [MetaKeys.SPACE] if name in spec.meta}
        stand_ins[key] = MetaTensor(torch.zeros((1,) * ndim), meta=space | {MetaKeys.AFFINE: spec.affine})
        stand_ins[key].push_pending_operation({LazyAttr.SHAPE: spec.size, LazyAttr.AFFINE: torch.eye(ndim).double()})
    pending = {key: result.pending_operations[-1] for key, result in step(stand_ins, lazy=True).items()}
    return {
        key: (with_rank(to_numpy(own[LazyAttr.AFFINE]), len(specs[key].size)), tuple(map(int, own[LazyAttr.SHAPE])))
        for key, own in pending.items()
    }


@folds(
    mt.Spacingd,
    whole_examples={
        "spacing": lambda rank: mt.Spacingd(KEYS, (1.7, 1.1, 2.3)[:rank], mode=MODES),
        "spacing with zeros": lambda rank: mt.Spacingd(KEYS, (0.9, 2.6, 4.1)[:rank], False, MODES, "zeros", True),
    },
)
@folds(
    mt.Orientationd,
    whole_examples={"orientation": lambda rank: mt.Orientationd(KEYS, "PRI"[:rank], labels=("LR", "PA", "IS"))},
)
def _read_regrid(step: Any, context: ReadContext) -> Regrid | Traced:
    try:
        return _mergeable(step, context)
    except UnsupportedError as error:
        require(not any(isinstance(mode, int) for mode in step.mode), str(error))
        return Traced(keys=step.keys, step=step, reason=str(error))


@folds(
    mt.SpatialResampled,
    mt.ResampleToMatchd,
    whole_examples={
        "matched grids": lambda _: mt.Compose(
            [mt.Spacingd("image", 1.7), mt.ResampleToMatchd("label", "image", "nearest")]
        )
    },
)
def _read_resample(step: Any, context: ReadContext) -> Traced:
    require(not any(isinstance(mode, int) for mode in step.mode), "its mode is the order of a spline")
    return Traced(keys=step.keys, step=step)


def _mergeable(step: Any, context: ReadContext) -> Regrid:
    is_spacing = isinstance(step, mt.Spacingd)
    require(
        not (is_spacing and step.spacing_transform.recompute_affine), "the kernels lack recompute_affine; leave it out"
    )
    inexact = "folding it into the crop changes its values, so pass resample_once=True to allow that"
    modes = modes_of(step) if is_spacing else {}
    if is_spacing:
        inner = step.spacing_transform
        arguments = {name: tuple(getattr(inner, name).tolist()) for name in ("pixdim", "min_pixdim", "max_pixdim")}
        arguments |= {
            name: getattr(step, name) for name in ("mode", "align_corners", "scale_extent", "ensure_same_shape")
        }
        arguments |= {"diagonal": inner.diagonal}
    else:
        arguments = {name: getattr(step.ornt_transform, name) for name in ("as_closest_canonical", "axcodes", "labels")}
    grids = partial(_lazy_grids, type(step), {"keys": step.keys, **arguments})
    return Regrid(**context.basics(step), modes=modes, inexact=inexact, grids=grids)
