"""Spatial steps that pull the keys of a case apart, or that misread their axes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from monai.data import MetaTensor, PILReader
from monai.utils import MetaKeys, TraceKeys

from .._core.interop import loader_of
from .._core.names import file_name
from .chain import Case, Change, Check, Link, Site, never
from .rule import rule
from .voxels import Content, Voxels

Moves = Mapping[Hashable, tuple[Link, ...]]

_READ_AFFINES = {"Spacing", "Orientation", "CropForeground"}
_MOST_CHANNELS = 16  # in a file that does not say that it has any
_READ_KEYS = ("label_key", "w_key", "mask_key", "source_key")
_ROWS_FIRST = (".npy", ".npz", ".tif", ".tiff")
_FOLLOW = "Use a step that the boxes can follow, or MONAI's transforms for boxes."


def checks(site: Site) -> Iterator[Check]:
    """Those of this module that concern the step at `site`."""
    link = site.link
    if _is_random_move(link) and not any(map(_is_random_move, site.before)):
        yield from _checks_of_moves([link, *site.after])
    for key in link.keys if link.is_spatial else ():
        if not any(earlier.is_spatial and key in earlier.keys for earlier in site.before):
            yield Check(partial(missing_channel_axis, link), (key,), _keeps_axes)
        if (boxes := _boxes_of_a_later_cropper(site, key)) is not None:
            yield Check(partial(_require_unmoved, link, boxes), (key,), never, is_of_result=True)
        if link.family == "CropForeground":
            yield Check(partial(empty_foreground, link), (key,), never, is_of_result=True)
    if link.family in ("LoadImage", "ToVolume") and not any(_may_transpose(later) for later in site.after):
        for earlier in (each for each in (*site.before, link) if each.family == "LoadImage" and each.keys != (None,)):
            readers = [reader for reader in loader_of(earlier.step).readers if isinstance(reader, PILReader)]
            if readers and readers[-1].reverse_indexing:
                yield Check(partial(transposed_picture, earlier), passing=never, is_of_result=True)


def _is_random_move(link: Link) -> bool:
    return link.is_spatial and link.is_random and link.can_fire and link.keys != (None,)


def _keeps_axes(link: Link, key: Hashable) -> bool | None:
    if link.family in ("EnsureChannelFirst", "Transpose", "SqueezeDim", "ToVolume"):
        return False
    return link.change is not Change.UNKNOWN


def _may_transpose(link: Link) -> bool:
    """Whether the step may be the user's own remedy, which turns one key and not the others."""
    is_turn = link.family in ("Transpose", "Rotate90", "Flip") and not link.is_random
    return is_turn and len(link.keys) == 1


def _boxes_of_a_later_cropper(site: Site, image: Hashable) -> Hashable:
    """The key of boxes on `image` that the step at `site` leaves behind, if it is in the front and none mends them."""
    if any(link.is_random for link in (*site.before, site.link)) or site.link.option("_boxes"):
        return None
    for at, link in enumerate(site.after):
        if boxes := link.option("_boxes"):
            steps = (site.link, *site.after[:at])
            are_set = any(step.touches(boxes.key) and step.change is not Change.NONE for step in steps)
            return None if are_set or boxes.images[0] != image else boxes.key
    return None


def _first_affine(header: MetaTensor) -> np.ndarray:
    """The affine before any step: that of the file, or what the trace shows, or else that of a bare array."""
    if MetaKeys.ORIGINAL_AFFINE in header.meta:
        return np.asarray(header.meta[MetaKeys.ORIGINAL_AFFINE])
    identity = np.eye(len(header.affine))
    for record in header.applied_operations:
        info = record.get(TraceKeys.EXTRA_INFO) or {}
        if "padded" not in info or any(before for before, _ in info["padded"]):
            return np.asarray(info.get("src_affine", info.get("original_affine", identity)))
    return np.asarray(header.affine) if header.applied_operations else identity


def _require_unmoved(link: Link, boxes: Hashable, voxels: Voxels) -> None:
    affine, original = np.asarray(voxels.header.affine), _first_affine(voxels.header)
    if affine.shape == original.shape and not np.allclose(affine, original, atol=1e-3):
        way_out = "Give them in the world, and put AffineBoxToImageCoordinated after that step."
        boxes_left_behind(str(link), boxes, f"it gives {voxels} another grid as the case is prepared", way_out)


def _checks_of_moves(links: Sequence[Link]) -> Iterator[Check]:
    """`links` begin with the first random move of a chain."""
    moves: dict[Hashable, tuple[Link, ...]] = {}
    origins: dict[Hashable, Hashable] = {}
    guides: dict[Hashable, Moves] = {}  # for a key that only guides a step, the moves of all keys up to there
    dropped: set[Hashable] = set()
    for link in links:
        for name, source in link.sources().items():
            moves[name], origins[name] = moves.get(source, ()), origins.get(source, source)
        for key in {getattr(link.step, name, None) for name in _READ_KEYS if type(getattr(link.step, name, 0)) is str}:
            guides |= {} if key in link.keys else {key: dict(moves)}
        for key in link.keys if _is_random_move(link) else ():
            moves[key] = (*moves.get(key, ()), link)
        dropped |= set(link.keys) if link.family == "DeleteItems" else set()
    selected = [set(link.keys) for link in links if link.family == "SelectItems"]

    def moves_for(label: Hashable) -> Moves | None:
        if label in guides and moves.get(label, ()) == guides[label].get(label, ()):
            return guides[label]
        is_kept = label not in dropped and all(label in keys for keys in selected)
        return moves if is_kept else None

    for link in links:
        label = getattr(link.step, "label_key", None)
        if _is_random_move(link) and label in link.keys and label != link.option("image_key"):
            images = [key for key in moves if origins.get(key, key) != origins.get(label, label)]
            separate_moves(repr(label), label, images, moves_for(label) or {})

    def check(case: Case) -> None:
        arrays = {key: case.voxels(origins.get(key, key)) for key in dict.fromkeys([*case.sample, *origins])}
        given = {key: voxels for key, voxels in arrays.items() if voxels is not None and len(voxels.shape) > 2}
        if len({moves.get(key, ()) for key in given}) < 2:
            return
        images = [key for key, voxels in given.items() if voxels.content is Content.IMAGE]
        for key, voxels in given.items():
            is_with_an_image = moves.get(key) or any(voxels.shape[1:] == given[image].shape[1:] for image in images)
            if voxels.content in (Content.MASK, Content.CLASSES) and is_with_an_image:
                separate_moves(str(voxels), key, images, moves_for(key) or {})

    yield Check(check)


@rule("separate-moves")
def separate_moves(name: str, label: Hashable, images: Sequence[Hashable], moves: Moves) -> str | None:
    of_label = moves.get(label, ())
    if not images or any(moves.get(image, ()) == of_label for image in images):
        return None
    image = max(images, key=lambda key: len(set(moves.get(key, ())) & set(of_label)))
    of_image = moves.get(image, ())
    apart = dict.fromkeys(str(link) for link in (*of_image, *of_label) if (link in of_image) != (link in of_label))
    return (
        f"The label {name} shares its random moves with no image: {' and '.join(apart)} would move {image!r} and "
        f"{label!r} apart. Give both keys to each random spatial step, with a mode for each."
    )


@rule("different-grids")
def different_grids(link: Link, first: Voxels, other: Voxels) -> str | None:
    """For keys that are known to lie on two grids. A turn or a zoom about the center suits any scale of one view."""
    scales = np.divide(first.shape[1:], other.shape[1:]) if len(first.shape) == len(other.shape) else np.array([0, 1])
    is_centered = link.family in ("RandRotate", "RandZoom") and np.allclose(scales, scales[0], 0.01)
    if is_centered and np.allclose(_corners(first), _corners(other), atol=max(*_spacing(first), *_spacing(other))):
        return None
    return (
        f"The affines or the shapes of {first} and {other} differ, and {link} moves each in its own voxels, so they "
        "will not line up. Bring them to one grid with ResampleToMatchd first."
    )


def _spacing(voxels: Voxels) -> np.ndarray:
    return np.linalg.norm(np.asarray(voxels.header.affine)[:-1, : len(voxels.shape) - 1], axis=0)


def _corners(voxels: Voxels) -> np.ndarray:
    """The outer corners of the grid, in the world."""
    affine = np.asarray(voxels.header.affine)
    corners = np.array(list(itertools.product(*[(-0.5, length - 0.5) for length in voxels.shape[1:]])))
    return corners @ affine[:-1, : corners.shape[1]].T + affine[:-1, -1]


@rule("boxes-left-behind")
def boxes_left_behind(step: str, boxes: Hashable, reason: str, way_out: str = _FOLLOW) -> str:
    """For a step that moves the image of some detection boxes, and that these cannot follow."""
    return (
        f"{step} moves the image but not the boxes {boxes!r}, because {reason}. So they would not match their patches. "
        f"{way_out}"
    )


@rule("missing-channel-axis")
def missing_channel_axis(link: Link, voxels: Voxels) -> str | None:
    meta, shape = voxels.header.meta, voxels.shape
    if MetaKeys.ORIGINAL_AFFINE not in meta or MetaKeys.SPATIAL_SHAPE not in meta or voxels.header.applied_operations:
        return None
    stored = tuple(map(int, np.ravel(meta[MetaKeys.SPATIAL_SHAPE])))
    most = 1 if link.family in _READ_AFFINES else _MOST_CHANNELS
    if shape[0] <= most or not shape[: len(stored)] == stored != shape[1:]:
        return None
    return (
        f"{voxels} has the shape {shape} of its file, and {link} takes the first axis of that for channels. "
        "Put EnsureChannelFirstd before it."
    )


@rule("unknown-voxel-size")
def unknown_voxel_size(link: Link, axes: str | None, voxels: Voxels) -> str | None:
    if axes is None or np.all(np.ravel(link.option("pixdim")) == 1):
        return None
    return (
        f"{voxels} has no voxel size in its file for {axes}, so {link} would work from an assumed one. Write the size "
        "into the file or set the affine first, or use Resized or Zoomd."
    )


@rule("empty-foreground")
def empty_foreground(link: Link, voxels: Voxels) -> str | None:
    if 0 not in voxels.shape[1:]:
        return None
    source = "its input" if voxels.key is None else repr(link.step.source_key)
    return (
        f"{link} finds no foreground in {source}, so nothing is left of {voxels}. Leave that case out, or give the "
        "step a select_fn or a source_key that fits it."
    )


@rule("transposed-picture")
def transposed_picture(link: Link, case: Case) -> str | None:
    """MONAI's reader of pictures puts their columns first, and an array in another format has its rows first."""
    files = [voxels for voxels in map(case.voxels, case.sample) if voxels is not None and file_name(voxels.header)]
    for picture in (voxels for voxels in files if voxels.key in link.keys and "width" in voxels.header.meta):
        size = [int(picture.header.meta[name]) for name in ("height", "width")]
        for other in files:
            is_array = str(file_name(other.header)).lower().endswith(_ROWS_FIRST)
            if is_array and "width" not in other.header.meta and size in map(list, itertools.pairwise(other.shape)):
                return (
                    f"{link} puts the columns of {picture} first, but {other} has its rows first, so the two are "
                    "transposed against each other. Give the picture a LoadImaged with reverse_indexing=False."
                )
    return None
