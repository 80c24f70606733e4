"""Steps of post-processing that would give a wrong prediction, or lose one."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from monai.utils import ImageMetaKey, MetaKeys

from .._core.names import file_name
from .chain import Case, Change, Check, Link, Site, never
from .labels import blending_checks, blending_mode, is_nearest
from .rule import rule
from .voxels import Content, Voxels

_saved: dict[str, str] = {}  # for each file that this process has written, the file of its case


def checks(site: Site) -> Iterator[Check]:
    """Those of this module that concern the step at `site`."""
    link = site.link
    for key in link.keys:
        is_argmax = link.family == "AsDiscrete" and link.option("argmax", key)
        if is_argmax or (link.family == "Activations" and link.option("softmax", key)):
            yield Check(partial(class_axis, link, "an argmax" if is_argmax else "a softmax"), (key,), never)
        if link.family == "SaveImage" and (options := link.option("meta_kwargs"))["resample"]:
            yield Check(partial(smeared_border, link), (key,), never)
            if not is_nearest(options["mode"]):
                cause = f"{link} resamples it with mode={options['mode']!r}"
                yield from blending_checks(site._replace(after=[link]), key, cause, f"Give {link} mode='nearest'.")
    if link.family == "SaveImage":
        yield Check(partial(overwritten_file, link), passing=never)


def inversion_checks(site: Site, key: Hashable, original: Hashable, undone: Sequence[Link]) -> Iterator[Check]:
    """The checks for the `Invertd` at `site`, which undoes on `key` what the steps `undone` have done to `original`."""
    link = site.link
    steps_not_undone(link, original, undone)
    blending = next((each for each in undone if original in each.keys and blending_mode(each, original)), None)
    if blending is None or link.option("nearest_interp", key):
        return
    cause, way_out = (
        f"{link} undoes {blending} with {blending_mode(blending, original)}",
        "Pass it nearest_interp=True.",
    )
    makers = [each for each in site.before if each.touches(key) and each.change is not Change.NONE]
    is_argmax = bool(makers) and makers[-1].family == "AsDiscrete" and makers[-1].option("argmax", key)
    is_mended = any(each.touches(key) and each.change in (Change.DISCRETE, Change.UNKNOWN) for each in site.after)
    if is_argmax and makers[-1].option("to_onehot", key) is None and not is_mended:
        blended_argmax(key, cause)
    yield from blending_checks(site, key, cause, way_out)


@rule("blended-argmax")
def blended_argmax(key: Hashable, cause: str) -> str:
    return (
        f"An argmax makes classes of {key!r}, and then {cause}. That mixes them into values that are another class, or "
        "none. Pass it nearest_interp=True, or take the argmax after it."
    )


@rule("steps-not-undone")
def steps_not_undone(link: Link, original: Hashable, undone: Sequence[Link]) -> str | None:
    """`Invertd` undoes only the steps that name its original key, and not those that came before that key was made."""
    source, moves = original, []
    for step in reversed(undone):
        source = step.sources().get(source, source)
        if step.is_spatial and source in step.keys and source != original:
            moves.append(step)
    spatial = [step for step in undone if step.is_spatial and step.keys != (None,)]
    if not moves and spatial and not any(original in step.keys for step in undone):
        source, moves = spatial[0].keys[0], spatial
    if not moves or original is None:
        return None
    return (
        f"{link} would not undo {moves[0]}, because that step names the key {source!r}, and not {original!r}. Pass it "
        f"orig_keys={source!r} and keep that key in the sample, or make {original!r} before the first spatial step."
    )


@rule("missing-trace")
def missing_trace(link: Link, key: Hashable, original: Hashable, cause: str, way_out: str) -> str:
    """For an `Invertd` that would have to undo a spatial step of which no record is left."""
    return f"{link} cannot undo on {key!r} what was done to {original!r}, because {cause}. {way_out}"


@rule("denormalized-scores")
def denormalized_scores(link: Link, voxels: Voxels, original: Hashable) -> str:
    """For a key of which nothing shows whether it holds scores or an image."""
    return (
        f"{link} would undo the NormalizeIntensityd of {original!r} on {voxels}, which suits a predicted image, and "
        f"ruins scores. If it holds scores, put Activationsd or AsDiscreted for {voxels.key!r} into this chain, and "
        "they are only moved back."
    )


@rule("class-axis")
def class_axis(link: Link, work: str, voxels: Voxels) -> str | None:
    axis, shape = link.option("kwargs").get("dim", 0), voxels.shape
    if not -len(shape) <= axis < len(shape):
        return None
    affines = np.shape(voxels.header.meta.get(MetaKeys.AFFINE, ()))
    is_batch = len(shape) == 5 or (voxels.header.is_batch and len(affines) == 3 and 1 < affines[0] == shape[0])
    if shape[axis] > 1 and not (is_batch and axis == 0):
        return None
    result = "the same value at every voxel" if shape[axis] == 1 else "a comparison of its cases"
    return (
        f"{link} takes {work} over axis {axis} of {voxels}, whose shape is {shape}, which gives {result}. If it is a "
        "batch, apply decollate_batch first. The one channel of a binary network needs a sigmoid and a threshold."
    )


@rule("smeared-border")
def smeared_border(link: Link, voxels: Voxels) -> str | None:
    meta, rank = voxels.header.meta, len(voxels.shape) - 1
    padding = link.option("meta_kwargs")["padding_mode"]
    if padding in ("zeros", "constant") or not {MetaKeys.ORIGINAL_AFFINE, MetaKeys.SPATIAL_SHAPE} <= meta.keys():
        return None
    stored, affines = np.ravel(meta[MetaKeys.SPATIAL_SHAPE]), (voxels.header.affine, meta[MetaKeys.ORIGINAL_AFFINE])
    if len(stored) != rank or np.shape(affines[0]) != np.shape(affines[1]) or np.ndim(affines[0]) != 2:
        return None
    to_current = np.linalg.solve(*map(np.asarray, affines))
    corners = np.array(list(itertools.product(*[(0, length - 1) for length in stored])))
    places = corners @ to_current[:rank, :rank].T + to_current[:rank, -1]
    if max(-places.min(), (places + 1 - voxels.shape[1:]).max()) <= 1.01:  # as far as a new spacing can round
        return None
    return (
        f"{voxels} covers only a part of its file, and {link} with resample=True would fill the rest with copies of "
        "its outermost voxels. Give it padding_mode='zeros', or undo the crop with Invertd first."
    )


@rule("overwritten-file")
def overwritten_file(link: Link, case: Case) -> str | None:
    """It also notes the files that the step is about to write."""
    saver, targets = getattr(link.step, "saver", link.step), dict[str, Hashable]()
    for key in (key for key in link.keys if key in case.sample):
        meta = _saved_metadata(link, key, case.sample)
        if (source := file_name(meta)) is None:
            continue  # the step numbers such files itself
        source = os.path.realpath(source)
        target = os.path.realpath(saver.folder_layout.filename(**saver.fname_formatter(meta, saver)))
        if (first := targets.setdefault(target, key)) != key:
            return (
                f"{link} would write both {first!r} and {key!r} of {source} to {target}. Give each key a SaveImaged "
                "with an output_postfix of its own."
            )
        if target == source:
            return f"{link} would overwrite {source}, the file of the case. Give it another output_dir."
        if _saved.get(target, source) != source and os.path.exists(target):
            root = os.path.commonpath([source, _saved[target]])
            return (
                f"{link} would write {key!r} of {source} to {target}, where it has saved the result for "
                f"{_saved[target]}. Give it data_root_dir={root!r}, which keeps the folders of the cases apart."
            )
        _saved[target] = source
    return None


def _saved_metadata(link: Link, key: Hashable, sample: Any) -> Any:
    """The metadata by which the step names the file for `key`."""
    meta_key = link.option("meta_keys", key) or f"{key}_{link.option('meta_key_postfix', key)}"
    meta = getattr(sample[key], "meta", sample.get(meta_key))
    return (
        meta
        if isinstance(meta, dict) and isinstance(meta.get(ImageMetaKey.FILENAME_OR_OBJ), (str, os.PathLike))
        else None
    )


def holds_scores(site: Site, key: Hashable, voxels: Voxels, channels: int, is_original: bool) -> bool:
    """Whether anything shows that `key` holds scores or labels, where the image had so many `channels`."""
    if denormalized_scores.is_allowed:
        return False
    readers = (link for link in (*site.before, *site.after) if key in link.keys)
    if voxels.shape[0] != channels or any(link.family in ("Activations", "AsDiscrete") for link in readers):
        return True
    return not is_original and voxels.content in (Content.MASK, Content.CLASSES)
