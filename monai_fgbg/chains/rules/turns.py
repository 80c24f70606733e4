"""Flips, quarter turns and pads. They only move voxels, so folding them is exact."""

from __future__ import annotations

import copy
from typing import Any

import monai.transforms as mt
from monai.transforms.utils import map_spatial_axes

from ...geometry.maps import flip_map, shift_map, turn_map
from ...patches.padding import Padding
from ...patches.views import View
from .rule import PAD, TURN, Rule, Views, first_view, record

_PAD_MODES = {"constant": "constant", "edge": "edge", "replicate": "edge", "reflect": "reflect"}


def _spatial_axes(view: View, axes: Any) -> tuple[int, ...]:
    found = tuple([axis - 1 for axis in map_spatial_axes(view.ndim, axes)])
    if len(set(found)) < len(found) or not all(0 <= axis < len(view.size) for axis in found):
        raise ValueError(f"The spatial axes {axes} are not distinct axes of an image of spatial shape {view.size}.")
    return found


def _flipped(view: View, flipper: Any, axes: Any, *outer: Any) -> View:
    """`outer` are the steps whose records wrap that of the `flipper`, from the inside out."""
    noted = record(flipper, view.size, {"axes": copy.copy(axes)})
    for step in outer:
        noted = record(step, view.size, noted or {})
    return view.moved(flip_map(view.size, _spatial_axes(view, axes)), view.size, noted)


def _skipped(view: View, step: Any) -> View:
    return view.moved(None, view.size, record(step, view.size, {}))


def _turned(view: View, rotator: Any, *outer: Any) -> View:
    plane: Any = _spatial_axes(view, rotator.spatial_axes)
    noted = record(rotator, view.size, {"axes": list(plane), "k": rotator.k})
    for step in outer:
        noted = record(step, view.size, noted or {})
    return view.moved(*turn_map(view.size, plane, int(rotator.k)), noted)


def flip(step: mt.Flipd, views: Views) -> Views:
    return {key: _flipped(views[key], step.flipper, step.flipper.spatial_axis) for key in step.key_iterator(views)}


def rand_flip(step: mt.RandFlipd, views: Views) -> Views:
    step.randomize(None)
    if not step._do_transform:
        return {key: _skipped(views[key], step) for key in step.key_iterator(views)}
    axes = step.flipper.spatial_axis
    return {key: _flipped(views[key], step.flipper, axes, step) for key in step.key_iterator(views)}


def rand_axis_flip(step: mt.RandAxisFlipd, views: Views) -> Views:
    if (first := first_view(step, views)) is None:
        return {}
    step.randomize(None)
    inner = step.flipper
    inner.randomize(first)  # type: ignore[arg-type]
    if not step._do_transform:
        return {key: _skipped(views[key], step) for key in step.key_iterator(views)}
    return {key: _flipped(views[key], inner.flipper, inner._axis, inner, step) for key in step.key_iterator(views)}


def rotate90(step: mt.Rotate90d, views: Views) -> Views:
    return {key: _turned(views[key], step.rotator) for key in step.key_iterator(views)}


def rand_rotate90(step: mt.RandRotate90d, views: Views) -> Views:
    step.randomize()
    if not step._do_transform:
        return {key: _skipped(views[key], step) for key in step.key_iterator(views)}
    rotator = mt.Rotate90(step._rand_k, step.spatial_axes)
    return {key: _turned(views[key], rotator, step) for key in step.key_iterator(views)}


def spatial_pad(step: Any, views: Views) -> Views:
    padded = {}
    for key, mode in step.key_iterator(views, step.mode):
        view = views[key]
        widths = step.padder.compute_pad_width(view.size)
        size = tuple(length + before + after for length, (before, after) in zip(view.size, widths[1:]))
        noted = record(step.padder, view.size, {"padded": widths, "mode": f"{mode}"})
        if size != view.size:
            view = view.padded(Padding(_PAD_MODES[str(mode)], float(step.padder.kwargs.get("value", 0))))
        padded[key] = view.moved(shift_map([-before for before, _ in widths[1:]]), size, noted)
    return padded


def _pad_obstacle(step: Any) -> str | None:
    kwargs, modes = step.padder.kwargs, set(map(str, step.mode))
    if modes <= set(_PAD_MODES) and (not kwargs or (set(kwargs) == {"value"} and modes == {"constant"})):
        return None
    return "the kernels pad only with a constant `value`, 'edge' or 'reflect'"


TURN_RULES = {
    mt.Flipd: Rule(TURN, flip),
    mt.RandFlipd: Rule(TURN, rand_flip),
    mt.RandAxisFlipd: Rule(TURN, rand_axis_flip),
    mt.Rotate90d: Rule(TURN, rotate90),
    mt.RandRotate90d: Rule(TURN, rand_rotate90),
    mt.SpatialPadd: Rule(PAD, spatial_pad, _pad_obstacle),
}
