"""Warnings about chains that run, in MONAI too, and damage a label or pull it away from its image."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .._core.arrays import to_numpy
from .._core.names import file_name
from .._core.warnings import CHECK_EVERY, FIRST_CHECKS, is_check_due, warn, warn_once
from ..index.blended_labels import is_named_like_a_label
from ..kernels.job import BORDER, CONSTANT, EDGED
from ..ops.bookkeeping import Rearrange
from ..ops.elastic import Elastic
from ..ops.intensities import Discretize
from ..ops.op import Effects
from ..ops.warps import WarpOp
from ..patches.renderer import is_stored_on_host, values_of
from ..patches.views import origin_of
from ..volumes.agreement import lie_apart
from .patch import Patch
from .program import Group, Step, crops_in, leaves_of

_MOST_CLASSES = 256  # more whole values than this are more likely an image, which a network may have as its label


def with_labels_named(steps: Sequence[Step]) -> list[Step]:
    """`steps` with their `labels`: those of their keys that no later step makes discrete again."""
    named = {crop.label_key for crop in crops_in(steps)}
    result = []
    for at, step in enumerate(steps):
        later = leaves_of(steps[at + 1 :])
        mended = {key for leaf in later if leaf.is_users_code or _rounds(leaf) for key in leaf.keys}

        def naming(leaf: Step, mended: set[Hashable] = mended) -> Step:
            labels = {key for key in leaf.keys if key in named or is_named_like_a_label(key)} - mended
            return replace(leaf, labels=frozenset(labels)) if leaf.moves_voxels else leaf

        result.append(step.changing_leaves(naming))
    return result


def _rounds(step: Step) -> bool:
    if isinstance(step.op, Discretize):
        return any(threshold is not None for threshold in step.op.thresholds.values())
    return step.discretizes


def _blending(step: Step, key: Hashable, where: str) -> str:
    assert isinstance(step.op, WarpOp)
    wanted = tuple("nearest" if own == key else str(step.op.modes[own].name) for own in step.keys)
    return (
        f"{step.name} resamples the label {key!r}{where} with mode='{step.op.modes[key].name}', which mixes its "
        f"classes into values that are none of them. Pass it mode={wanted}."
    )


def warn_of_blended_labels(unfolded: Sequence[Step], label_keys: Collection[Hashable]) -> None:
    """We never see what these steps are given, so this is only for keys that a cropper takes for a label."""
    for step in leaves_of(unfolded):
        if isinstance(step.op, WarpOp) and step.op.modes:
            for key in [key for key in step.labels if key in label_keys and step.op.modes[key].blends][:1]:
                warn(_blending(step, key, ""), stacklevel=5)


def check_warped_labels(
    step: Step, group: Group, before: Mapping[Hashable, Patch], now: Mapping[Hashable, Patch], effects: Effects
) -> None:
    op = step.op
    assert isinstance(op, WarpOp)
    for key in step.labels if op.modes else ():
        fired = key in effects and (effects[key].matrix is not None or (key in now and now[key].view.path is not None))
        if not (fired and before[key].channels == 1 and (now[key].view.linear if op.merges else op.modes[key].blends)):
            continue
        if _is_due(step, "blending", before[key], first=4):
            values = np.unique(to_numpy(values_of(before[key].view))[(slice(None, None, 2),) * len(before[key].size)])
            if 1 < len(values) <= _MOST_CLASSES and not (values.astype(np.float64) % 1).any():
                name = file_name(before[key].meta)
                warn_once(step, "blending", _blending(step, key, f" of {name}" if name else ""))
    is_aligned_by_a_crop = op.merges and group.crop_at is not None and not isinstance(op, Elastic)
    if op.prob is not None and len(before) > 1 and not is_aligned_by_a_crop and is_check_due(step, "grids", first=4):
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
    """If a patch has any padding, it has some in a corner."""
    view = patch.view
    if (
        view.channels == 1
        or view.padding not in (CONSTANT, EDGED)
        or not _is_due(step, "one-hot", patch, first=FIRST_CHECKS)
    ):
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


def warn_of_separate_draws(steps: Sequence[Step]) -> None:
    """A label must have gone through the same random geometric steps as some image."""
    draws: dict[Hashable, list[Step]] = {}
    named = {crop.label_key for crop in crops_in(steps)}
    for step in leaves_of(steps):
        if isinstance(step.op, Rearrange):
            draws |= {name: list(draws.get(key, ())) for key, name in step.op.copies}
        elif step.is_spatial and not step.is_fixed:
            for key in step.keys:
                draws.setdefault(key, []).append(step)
    labels = [key for key in draws if key in named or is_named_like_a_label(key)]
    images = [key for key in draws if key not in labels]
    for label in labels:
        if any(step.crops for image in images for step in draws[image]) and not any(s.crops for s in draws[label]):
            continue  # it is made after the crop, such as from boxes
        if images and draws[label] and all(draws[image] != draws[label] for image in images):
            image = next((image for image in images if set(draws[image]) & set(draws[label])), images[0])
            apart = [
                step for step in (*draws[image], *draws[label]) if (step in draws[image]) != (step in draws[label])
            ]
            warn(
                f"{' and '.join(step.name for step in apart)} will move {image!r} and {label!r} by draws of their own, "
                "so the two will not line up. Give both keys to each random geometric step, with a mode for each.",
                stacklevel=5,
            )
            return
