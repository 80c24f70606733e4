"""The pass that finds the labels of a chain, and the warnings about steps that would damage them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from ..._core.warnings import warn
from ...index.blended_labels import is_named_like_a_label
from ...runtime.label_checks import blended_label_warning
from ...runtime.program import Program, Step, crops_in, leaves_of


def name_labels(program: Program) -> Program:
    """Give each step its `labels`: those of its keys that are labels, and that no later step makes discrete again."""
    steps = program.steps
    named = {crop.label_key for crop in crops_in(steps)}
    result = []
    for at, step in enumerate(steps):
        later = leaves_of(steps[at + 1 :])
        mended = {key for leaf in later if _may_round(leaf) for key in leaf.keys}

        def naming(leaf: Step, mended: set[Hashable] = mended) -> Step:
            labels = {key for key in leaf.keys if key in named or is_named_like_a_label(key)} - mended
            return replace(leaf, labels=frozenset(labels)) if leaf.moves_voxels else leaf

        result.append(step.with_leaves(naming))
    return program.with_nodes(result)


def _may_round(step: Step) -> bool:
    return step.traits.is_users_code or step.traits.discretizes or (step.op is not None and step.op.thresholds_values)


def warn_of_blended_labels(unfolded: Sequence[Step], label_keys: Collection[Hashable]) -> None:
    """Warn of `unfolded` warps that blend one of the `label_keys` of the croppers. We never see their inputs."""
    for step in leaves_of(unfolded):
        if step.op is not None and step.op.key_modes:
            for key in [key for key in step.labels if key in label_keys and step.op.key_modes[key].blends][:1]:
                warn(blended_label_warning(step, key, ""), stacklevel=5)


def warn_of_separate_draws(steps: Sequence[Step]) -> None:
    """Warn of a label that does not go through the same random geometric steps as any image."""
    draws: dict[Hashable, list[Step]] = {}
    named = {crop.label_key for crop in crops_in(steps)}
    for step in leaves_of(steps):
        if step.op is not None and step.op.copied_keys:
            draws |= {name: list(draws.get(key, ())) for key, name in step.op.copied_keys}
        elif step.traits.is_spatial and not step.traits.is_fixed:
            for key in step.keys:
                draws.setdefault(key, []).append(step)
    labels = [key for key in draws if key in named or is_named_like_a_label(key)]
    images = [key for key in draws if key not in labels]
    for label in labels:
        if any(step.traits.crops for image in images for step in draws[image]) and not any(
            s.traits.crops for s in draws[label]
        ):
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
