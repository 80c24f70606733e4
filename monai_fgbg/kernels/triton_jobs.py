"""The Triton kernel of a `Job`. Its coordinates are rounded as those of the Numba kernels, so that labels are equal."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from . import job, launching
from .triton_rows import number, offsets_of, own_row, real, voxel_count, voxels_at, whole

_PADDING, _ORIGIN, _HELD, _SHAPE, _MATRIX, _PATH = map(tl.constexpr, (11, 12, 15, 18, 21, 33))
_FILL = tl.constexpr(_PATH.value + launching.PATH_WORDS)
_MOVE, _BEND, _LATTICE = map(tl.constexpr, (launching.MOVE, launching.BEND, launching.LATTICE))
_CONSTANT, _MIRROR, _SYMMETRIC, _EDGED = map(tl.constexpr, (job.CONSTANT, job.MIRROR, job.SYMMETRIC, job.EDGED))
_ADD, _MULTIPLY, _DIVIDE, _CLIP = map(tl.constexpr, (job.ADD, job.MULTIPLY, job.DIVIDE, job.CLIP))
_STANDARDIZE_NONZERO, _AT_LEAST = map(tl.constexpr, (job.STANDARDIZE_NONZERO, job.AT_LEAST))
_VOTE_STEPS = tl.constexpr(job.VOTE_STEPS)
_FARTHEST = tl.constexpr(job.FARTHEST)
_ROUNDER = tl.constexpr(1.5 * 2.0**52)  # a float64 of this size has no fraction


@triton.jit
def _round_to_even(values: tl.tensor) -> Any:
    rounder = tl.full((), _ROUNDER, tl.float64)
    return (values + rounder) - rounder


@triton.jit
def _float32(values: tl.tensor) -> Any:
    return values.to(tl.float32).to(tl.float64)


@triton.jit
def _narrowed(values: tl.tensor, narrow: tl.tensor) -> Any:
    return tl.where(narrow, _float32(values), values)


@triton.jit
def _whole_steps(words: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    return whole(words) * i + whole(words + 1) * j + whole(words + 2) * k + whole(words + 3)


@triton.jit
def _moved(row: tl.tensor, axis: tl.constexpr, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    """On one axis, the offset of a voxel and whether it is in the volume."""
    along = _whole_steps(row + _MATRIX + 4 * axis, i, j, k)
    padding = whole(row + _PADDING)
    last = whole(row + _SHAPE + axis) - 1
    inside = ((along >= 0) & (along <= last)) | ((padding != _CONSTANT) & (padding != _EDGED))
    if ((padding == _MIRROR) | (padding == _SYMMETRIC)) & (last > 0):
        edge = (padding == _SYMMETRIC).to(tl.int32)
        along = tl.where(along < 0, -along - edge, along) % (2 * (last + edge))
        along = tl.minimum(along, 2 * last + edge - along)
    along = tl.minimum(tl.maximum(along, 0), last) - whole(row + _ORIGIN + axis)
    along = tl.minimum(tl.maximum(along, 0), whole(row + _HELD + axis) - 1)
    return along.to(tl.int64) * tl.load(row + 8 + axis), inside


@triton.jit
def _term(
    row: tl.tensor,
    floats: tl.tensor,
    term: tl.constexpr,
    i: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
    valid: tl.tensor,
    PATH: tl.constexpr,
) -> Any:
    """One of the three values that a path reads for each voxel: a channel of the field, or a tick."""
    if PATH == _BEND:
        at = offsets_of(row + _PATH + 3, i, j, k)
        values = tl.load(tl.load(row + _PATH + term).to(floats.dtype) + at, mask=valid, other=0.0)
    elif PATH == _LATTICE:
        at = _whole_steps(row + _MATRIX + 4 * term, i, j, k)
        values = tl.load(tl.load(row + _PATH + term).to(floats.dtype) + at, mask=valid, other=0.0)
    else:
        values = i
    return values.to(tl.float64)


@triton.jit
def _coordinates(
    row: tl.tensor,
    axis: tl.constexpr,
    i: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    PATH: tl.constexpr,
) -> Any:
    """On one axis of the volume, after any reflection."""
    padding = whole(row + _PADDING)
    length = tl.load(row + _SHAPE + axis).to(tl.float64)
    edge = (padding == _SYMMETRIC).to(tl.float64) * 0.5
    span = length - 1 + 2 * edge
    reflects = ((padding == _MIRROR) | (padding == _SYMMETRIC)) & (span > 0)
    if PATH == _LATTICE:
        weights = row + _PATH + 3 + 4 * axis
        narrow = tl.load(row + _PATH + 18) != 0
        aligned = (tl.load(row + _PATH + 19) != 0).to(tl.float64)
        grid = _float32(_float32(_float32(real(weights) * x) + real(weights + 1) * y) + real(weights + 2) * z)
        grid = _narrowed(_float32(grid + real(weights + 3)) * real(row + _PATH + 15 + axis), narrow)
        grid = _narrowed(_narrowed(grid + 1, narrow) * (length - aligned), narrow)
        along = _narrowed(grid - (1 - aligned), narrow) * 0.5
        if reflects:
            distance = tl.abs(_narrowed(along + edge, narrow))
            turns = tl.floor(distance / span)
            rest = distance - turns * span
            rest = tl.where(turns == 2 * tl.floor(turns * 0.5), rest, _narrowed(span - rest, narrow))
            along = _narrowed(rest - edge, narrow)
    else:
        words = row + _MATRIX + 4 * axis
        along = real(words) * i.to(tl.float64) + real(words + 3) + real(words + 1) * j.to(tl.float64)
        along += real(words + 2) * k.to(tl.float64)
        if PATH == _BEND:
            pull = row + _PATH + 6 + 3 * axis
            along = along + real(pull) * x + real(pull + 1) * y + real(pull + 2) * z
        farthest = tl.full((), _FARTHEST, tl.float64)
        along = tl.minimum(tl.maximum(along, -farthest), farthest)
        if reflects:
            moved = along + edge
            along = span - edge - tl.abs(moved - 2 * span * tl.floor(moved / (2 * span)) - span)
    return along


@triton.jit
def _placed(row: tl.tensor, axis: tl.constexpr, along: tl.tensor, LINEAR: tl.constexpr) -> Any:
    """The offset of the voxel below, the share of the one above, and the weight of the volume beside the fill."""
    padding = whole(row + _PADDING)
    last = tl.load(row + _SHAPE + axis).to(tl.float64) - 1
    held = tl.load(row + _HELD + axis).to(tl.float64)
    weight = tl.full(along.shape, 1, tl.float32)
    if (padding == _CONSTANT) | (padding == _EDGED):
        counted = _round_to_even(along)
        if LINEAR:
            counted = tl.where(padding == _CONSTANT, along, counted)
        weight = tl.maximum(1 - tl.maximum(tl.maximum(-counted, counted - last), 0), 0).to(tl.float32)
    place = tl.minimum(tl.maximum(along, 0), last)
    if not LINEAR:
        place = _round_to_even(place)
    place = tl.minimum(tl.maximum(place - tl.load(row + _ORIGIN + axis).to(tl.float64), 0), held - 1)
    below = tl.minimum(tl.floor(place), tl.maximum(held - 2, 0)) if LINEAR else place
    return below.to(tl.int64) * tl.load(row + 8 + axis), (place - below).to(tl.float32), weight


@triton.jit
def _step(row: tl.tensor, axis: tl.constexpr) -> Any:
    return tl.load(row + 8 + axis) * (tl.load(row + _HELD + axis) > 1).to(tl.int64)


@triton.jit
def _on_line(first: tl.tensor, step: tl.tensor, share: tl.tensor, valid: tl.tensor) -> Any:
    low = tl.load(first, mask=valid).to(tl.float32)
    return low + (tl.load(first + step, mask=valid).to(tl.float32) - low) * share


@triton.jit
def _on_plane(row: tl.tensor, first: tl.tensor, share_y: tl.tensor, share_z: tl.tensor, valid: tl.tensor) -> Any:
    low = _on_line(first, _step(row, 2), share_z, valid)
    return low + (_on_line(first + _step(row, 1), _step(row, 2), share_z, valid) - low) * share_y


@triton.jit
def _after_points(row: tl.tensor, values: tl.tensor) -> Any:
    at = 0
    while at < whole(row + _FILL + 1):
        words = row + _FILL + 2 + 5 * at
        code = whole(words)
        first = tl.broadcast_to(number(words + 1).to(tl.float32), values.shape)
        second = tl.broadcast_to(number(words + 3).to(tl.float32), values.shape)
        if code == _ADD:
            values = values + first
        elif code == _MULTIPLY:
            values = values * first
        elif code == _DIVIDE:
            values = tl.div_rn(values, first)
        elif code == _CLIP:
            values = tl.where(values < first, first, values)
            values = tl.where(values > second, second, values)
        elif code == _STANDARDIZE_NONZERO:
            values = tl.where(values != 0, tl.div_rn(values - first, second), values)
        elif code == _AT_LEAST:
            values = (values >= first).to(tl.float32)
        else:
            values = (tl.where(values < 0, tl.ceil(values), tl.floor(values)) == first).to(tl.float32)
        at += 1
    return values


@triton.jit
def _converted(values: tl.tensor, like: tl.tensor, TO_BOOL: tl.constexpr) -> Any:
    """As torch does on the host, where a float reaches a narrow integer by way of a wide one."""
    if TO_BOOL:
        result = (values != 0).to(like.dtype.element_ty)
    elif like.dtype.element_ty == values.dtype:
        result = values
    elif like.dtype.element_ty == tl.float64:
        result = (values.to(tl.float32) if values.dtype == tl.bfloat16 else values).to(tl.float64)
    elif like.dtype.element_ty.is_floating():
        result = values.to(tl.float32).to(like.dtype.element_ty)
    else:
        result = (values.to(tl.float32) if values.dtype == tl.bfloat16 else values).to(tl.int64)
        result = result.to(like.dtype.element_ty)
    return result


@triton.jit(do_not_specialize=["first"])
def job_kernel(
    table: tl.tensor,
    first: tl.tensor,
    sources: tl.tensor,
    outs: tl.tensor,
    floats: tl.tensor,
    PATH: tl.constexpr,
    LINEAR: tl.constexpr,
    TO_BOOL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = own_row(table, first)
    if tl.program_id(0) * BLOCK < voxel_count(row):
        positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        valid = positions < voxel_count(row)
        i, j, k = voxels_at(row, positions)
        source = tl.load(row + 7).to(sources.dtype)
        if PATH == _MOVE:
            at_x, inside_x = _moved(row, 0, i, j, k)
            at_y, inside_y = _moved(row, 1, i, j, k)
            at_z, inside_z = _moved(row, 2, i, j, k)
            weight = (inside_x & inside_y & inside_z).to(tl.float32)
        else:
            x = _term(row, floats, 0, i, j, k, valid, PATH)
            y = _term(row, floats, 1, i, j, k, valid, PATH)
            z = _term(row, floats, 2, i, j, k, valid, PATH)
            at_x, share_x, weight_x = _placed(row, 0, _coordinates(row, 0, i, j, k, x, y, z, PATH), LINEAR)
            at_y, share_y, weight_y = _placed(row, 1, _coordinates(row, 1, i, j, k, x, y, z, PATH), LINEAR)
            at_z, share_z, weight_z = _placed(row, 2, _coordinates(row, 2, i, j, k, x, y, z, PATH), LINEAR)
            weight = weight_x * weight_y * weight_z
        voxels = source + at_x + at_y + at_z
        if LINEAR:
            values = _on_plane(row, voxels, share_y, share_z, valid)
            values += (_on_plane(row, voxels + _step(row, 0), share_y, share_z, valid) - values) * share_x
        else:
            values = _converted(tl.load(voxels, mask=valid), outs, TO_BOOL)
        fill = _converted(tl.broadcast_to(real(row + _FILL), weight.shape), outs, TO_BOOL)
        if outs.dtype.element_ty == tl.float32:
            values = _after_points(row, values)
        if LINEAR:
            values = tl.where(weight == 1, values, values * weight + (1 - weight) * fill)
        tl.store(tl.load(row + 3).to(outs.dtype) + positions, tl.where(weight == 0, fill, values), mask=valid)


@triton.jit
def _corners(row: tl.tensor, axis: tl.constexpr, i: tl.tensor, j: tl.tensor, k: tl.tensor, up: tl.tensor) -> Any:
    """On one axis, for each corner: its offset, whether it is inside, its weight, and whether it is the nearest."""
    along = _coordinates(row, axis, i, j, k, i, j, k, _MOVE)[:, None]
    voxel = tl.floor(along) + up.to(tl.float64)
    inside = (voxel >= 0) & (voxel < tl.load(row + _SHAPE + axis).to(tl.float64))
    weight = tl.abs((1 - up).to(tl.float64) - (along - tl.floor(along)))
    return voxel.to(tl.int64) * tl.load(row + 8 + axis), inside, weight, voxel == _round_to_even(along)


@triton.jit(do_not_specialize=["first"])
def vote_kernel(table: tl.tensor, first: tl.tensor, sources: tl.tensor, outs: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = own_row(table, first)
    if tl.program_id(0) * BLOCK < voxel_count(row):
        positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        valid = positions < voxel_count(row)
        i, j, k = voxels_at(row, positions)
        corner = tl.arange(0, 8)[None, :]
        at_x, inside_x, weight_x, near_x = _corners(row, 0, i, j, k, corner >> 2)
        at_y, inside_y, weight_y, near_y = _corners(row, 1, i, j, k, (corner >> 1) & 1)
        at_z, inside_z, weight_z, near_z = _corners(row, 2, i, j, k, corner & 1)
        inside = inside_x & inside_y & inside_z & valid[:, None]
        labels = tl.load(tl.load(row + 7).to(sources.dtype) + at_x + at_y + at_z, mask=inside).to(tl.int32)
        labels = tl.where(inside, labels, real(row + _FILL).to(tl.int32))
        weights = weight_x * weight_y * weight_z
        totals = tl.zeros((BLOCK, 8), tl.float64)
        for other in tl.static_range(8):
            same = labels == tl.sum(tl.where(corner == other, labels, 0), 1)[:, None]
            totals += tl.where(same, tl.sum(tl.where(corner == other, weights, 0.0), 1)[:, None], 0.0)
        is_nearest = labels == tl.sum(tl.where(near_x & near_y & near_z, labels, 0), 1)[:, None]
        steps = _round_to_even(totals * _VOTE_STEPS).to(tl.int32)
        best = tl.max((steps * 2 + is_nearest.to(tl.int32)) * 65536 + (32767 - labels), 1)
        tl.store(tl.load(row + 3).to(outs.dtype) + positions, (32767 - best % 65536).to(tl.int16), mask=valid)
