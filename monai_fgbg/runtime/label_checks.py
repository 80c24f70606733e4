"""Warnings about chains that run, in MONAI too, and damage a label or pull it away from its image."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import cast

import numpy as np

from .._core.arrays import to_numpy
from .._core.names import file_name
from .._core.warnings import CHECK_EVERY, FIRST_CHECKS, is_check_due, warn_once
from ..kernels.job import BORDER, CONSTANT, EDGED
from ..ops.op import Effects, KeyedOp
from ..patches.renderer import is_stored_on_host, values_of
from ..patches.views import origin_of
from ..volumes.agreement import lie_apart
from .patch import Patch
from .program import Group, Step

_MOST_CLASSES = 256  # more whole values than this are more likely an image, which a network may have as its label


def blended_label_warning(step: Step, key: Hashable, where: str) -> str:
    """The warning for a `step` that interpolates the label at `key`. `where` names its file, or is empty."""
    assert step.op is not None
    wanted = tuple("nearest" if own == key else str(step.op.key_modes[own].name) for own in step.keys)
    return (
        f"{step.name} resamples the label {key!r}{where} with mode='{step.op.key_modes[key].name}', which mixes its "
        f"classes into values that are none of them. Pass it mode={wanted}."
    )


def check_warp(
    step: Step, group: Group, before: Mapping[Hashable, Patch], now: Mapping[Hashable, Patch], effects: Effects
) -> None:
    """Warn if the warp `step`, which has made `now` of `before`, blends a label or moves keys that lie apart."""
    op = cast(KeyedOp, step.op)
    if suspicion := op.suspicion(before):
        warn_once(step, "suspicion", suspicion)
    for key in step.labels if effects and op.key_modes else ():
        fired = key in effects and (effects[key].matrix is not None or (key in now and now[key].view.path is not None))
        if not (
            fired and before[key].channels == 1 and (now[key].view.linear if op.is_merged else op.key_modes[key].blends)
        ):
            continue
        if _is_due(step, "blending", before[key], first=4):
            values = np.unique(to_numpy(values_of(before[key].view))[(slice(None, None, 2),) * len(before[key].size)])
            if 1 < len(values) <= _MOST_CLASSES and not (values.astype(np.float64) % 1).any():
                name = file_name(before[key].meta)
                warn_once(step, "blending", blended_label_warning(step, key, f" of {name}" if name else ""))
    if op.prob is None or len(before) < 2 or not is_check_due(step, "grids", first=4):
        return
    if not (op.is_merged and op.is_affine and group.crop_at is not None):  # which brings them to one grid
        _warn_of_two_grids(step, before)


def _is_due(step: Step, kind: str, patch: Patch, first: int) -> bool:
    """A look at the voxels of a GPU waits for that device, so there it is taken only at the start."""
    return is_check_due(step, kind, first, CHECK_EVERY if is_stored_on_host(origin_of(patch.view)) else 2**62)


def _warn_of_two_grids(step: Step, patches: Mapping[Hashable, Patch]) -> None:
    (first, reference), *others = patches.items()
    for key, patch in others:
        if patch.size == reference.size and np.allclose(patch.affine, reference.affine, atol=1e-3):
            continue
        if lie_apart(origin_of(patch.view), origin_of(reference.view)):
            name = file_name(patch.meta, reference.meta) or "the sample"
            warn_once(
                step,
                "grids",
                f"The affines or the shapes of {first!r} and {key!r} of {name} differ, and {step.name} moves each "
                "in its own voxels, so they will not line up. Bring them to one grid with ResampleToMatchd first.",
            )


def check_padded_label(step: Step, key: Hashable, patch: Patch) -> None:
    """Warn if the `patch` of a one-hot label has voxels of no class. If it has any padding, it has some in a corner."""
    view = patch.view
    if view.padding not in (CONSTANT, EDGED) or not _is_due(step, "one-hot", patch, first=FIRST_CHECKS):
        return
    for corner in itertools.product(*[(slice(0, 1), slice(length - 1, length)) for length in view.size]):
        shown, nearest = (to_numpy(values_of(each.within(corner))) for each in (view, view._replace(padding=BORDER)))
        if not shown.any() and abs(float(nearest.sum()) - 1) < 1e-3:
            name = file_name(patch.meta)
            warn_once(
                step,
                "one-hot",
                f"The label {key!r}{f' of {name}' if name else ''} is one-hot, and is padded with zeros by "
                f"{step.name} or a step next to it, so those voxels are in no class. "
                "Encode it after the warp or the pad.",
            )
            return
