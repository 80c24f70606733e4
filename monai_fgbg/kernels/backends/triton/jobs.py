"""The Triton kernels of a `Job`.

Coordinates are summed in float64, in the order of the Numba kernels, so that labels are equal. Most GPUs are slow at
float64, so each is split at once into its nearest voxel and a float32 remainder, and padding works on those.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from ... import job
from . import launch_table
from .rows import number, offsets_of, own_row, real, voxel_count, voxels_at, whole

_PADDING, _ORIGIN, _HELD, _SHAPE, _MATRIX, _PATH = map(tl.constexpr, (11, 12, 15, 18, 21, 33))
_FILL = tl.constexpr(_PATH.value + launch_table.PATH_WORDS)
_MOVE, _DISPLACED, _GRID = map(tl.constexpr, (launch_table.MOVE, launch_table.DISPLACED, launch_table.GRID))
_CONSTANT, _MIRROR, _SYMMETRIC, _EDGED = map(tl.constexpr, (job.CONSTANT, job.MIRROR, job.SYMMETRIC, job.EDGED))
_ADD, _MULTIPLY, _DIVIDE, _CLIP = map(tl.constexpr, (job.ADD, job.MULTIPLY, job.DIVIDE, job.CLIP))
_STANDARDIZE_NONZERO, _AT_LEAST = map(tl.constexpr, (job.STANDARDIZE_NONZERO, job.AT_LEAST))
_VOTE_STEPS = tl.constexpr(job.VOTE_STEPS)
_ROUNDER = tl.constexpr(1.5 * 2.0**52)  # a float64 of this size has no fraction
_HALF_BITS = tl.constexpr(0x3FE0 << 48)  # those of the float64 0.5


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
    if PATH == _DISPLACED:
        at = offsets_of(row + _PATH + 3, i, j, k)
        values = tl.load(tl.load(row + _PATH + term).to(floats.dtype) + at, mask=valid, other=0.0)
    elif PATH == _GRID:
        at = _whole_steps(row + _MATRIX + 4 * term, i, j, k)
        values = tl.load(tl.load(row + _PATH + term).to(floats.dtype) + at, mask=valid, other=0.0)
    else:
        values = i
    return values.to(tl.float64)


@triton.jit
def _affine(row: tl.tensor, axis: tl.constexpr, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    """The coordinates on one axis of the volume, from the matrix alone."""
    words = row + _MATRIX + 4 * axis
    along = real(words) * i.to(tl.float64) + real(words + 3) + real(words + 1) * j.to(tl.float64)
    return along + real(words + 2) * k.to(tl.float64)


@triton.jit
def _on_sampling_grid(row: tl.tensor, axis: tl.constexpr, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> Any:
    """The coordinates on one axis of the volume, rounded and reflected as by torch's `grid_sample`."""
    padding = whole(row + _PADDING)
    length = tl.load(row + _SHAPE + axis).to(tl.float64)
    edge = (padding == _SYMMETRIC).to(tl.float64) * 0.5
    span = length - 1 + 2 * edge
    weights = row + _PATH + 3 + 4 * axis
    narrow = tl.load(row + _PATH + 18) != 0
    aligned = (tl.load(row + _PATH + 19) != 0).to(tl.float64)
    grid = _float32(_float32(_float32(real(weights) * x) + real(weights + 1) * y) + real(weights + 2) * z)
    grid = _narrowed(_float32(grid + real(weights + 3)) * real(row + _PATH + 15 + axis), narrow)
    grid = _narrowed(_narrowed(grid + 1, narrow) * (length - aligned), narrow)
    along = _narrowed(grid - (1 - aligned), narrow) * 0.5
    if ((padding == _MIRROR) | (padding == _SYMMETRIC)) & (span > 0):
        distance = tl.abs(_narrowed(along + edge, narrow))
        turns = tl.floor(distance / span)
        rest = distance - turns * span
        rest = tl.where(turns == 2 * tl.floor(turns * 0.5), rest, _narrowed(span - rest, narrow))
        along = _narrowed(rest - edge, narrow)
    return along


@triton.jit
def _split(along: tl.tensor) -> Any:
    """The nearest voxel, with halves to even; the float32 remainder; and whether that is exactly a half."""
    rounder = tl.full((), _ROUNDER, tl.float64)
    shifted = along + rounder  # whose low bits are the voxel
    rest = along - (shifted - rounder)
    is_half = (rest.to(tl.int64, bitcast=True) << 1) == (_HALF_BITS << 1)
    return shifted.to(tl.int64, bitcast=True).to(tl.int32), rest.to(tl.float32), is_half


@triton.jit
def _placed(
    row: tl.tensor,
    axis: tl.constexpr,
    i: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    PATH: tl.constexpr,
    LINEAR: tl.constexpr,
) -> Any:
    """On one axis: the offset of the voxel below, the share of the one above, and the weight beside the fill."""
    if PATH == _MOVE:
        voxel = _whole_steps(row + _MATRIX + 4 * axis, i, j, k)
        rest = tl.zeros(voxel.shape, tl.float32)
        is_half = rest != 0
    elif PATH == _GRID:
        voxel, rest, is_half = _split(_on_sampling_grid(row, axis, x, y, z))
    elif PATH == _DISPLACED:
        pull = row + _PATH + 6 + 3 * axis
        bent = _affine(row, axis, i, j, k) + real(pull) * x + real(pull + 1) * y + real(pull + 2) * z
        voxel, rest, is_half = _split(bent)
    else:
        voxel, rest, is_half = _split(_affine(row, axis, i, j, k))
    padding = whole(row + _PADDING)
    last = whole(row + _SHAPE + axis) - 1
    weight = tl.full(voxel.shape, 1, tl.float32)
    if (padding == _CONSTANT) | (padding == _EDGED):
        counted = tl.where((padding == _CONSTANT) & LINEAR, rest, 0.0)
        beyond = tl.maximum(-(voxel.to(tl.float32) + counted), (voxel - last).to(tl.float32) + counted)
        weight = tl.maximum(1 - tl.maximum(beyond, 0), 0)
    if ((padding == _MIRROR) | (padding == _SYMMETRIC)) & (last > 0):
        edge = (padding == _SYMMETRIC).to(tl.int32)
        in_period = tl.where(voxel < 0, -voxel - edge, voxel) % (2 * (last + edge))
        rest = tl.where((voxel < 0) != (in_period > last), -rest, rest)
        voxel = tl.minimum(in_period, 2 * last + edge - in_period)
        if LINEAR:  # a mirror also turns back what lies just beyond its outer voxels
            rest = tl.where((edge == 0) & (((voxel == 0) & (rest < 0)) | ((voxel == last) & (rest > 0))), -rest, rest)
        else:  # a half goes to the even voxel after the reflection
            voxel += tl.where(is_half & ((voxel & 1) == 1), tl.where(rest < 0, -1, 1), 0)
    voxel -= whole(row + _ORIGIN + axis)
    highest = whole(row + _HELD + axis) - 1
    if LINEAR:
        voxel -= (rest < 0).to(tl.int32)
        highest = tl.maximum(highest - 1, 0)
        rest = tl.where(voxel < 0, 0.0, tl.where(voxel > highest, 1.0, tl.where(rest < 0, rest + 1, rest)))
    return tl.minimum(tl.maximum(voxel, 0), highest).to(tl.int64) * tl.load(row + 8 + axis), rest, weight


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
    """Fill a block of voxels of one channel of a job, by a copy or a warp, and apply its point operations."""
    row = own_row(table, first)
    if tl.program_id(0) * BLOCK < voxel_count(row):
        positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        valid = positions < voxel_count(row)
        i, j, k = voxels_at(row, positions)
        source = tl.load(row + 7).to(sources.dtype)
        x = _term(row, floats, 0, i, j, k, valid, PATH)
        y = _term(row, floats, 1, i, j, k, valid, PATH)
        z = _term(row, floats, 2, i, j, k, valid, PATH)
        at_x, share_x, weight_x = _placed(row, 0, i, j, k, x, y, z, PATH, LINEAR)
        at_y, share_y, weight_y = _placed(row, 1, i, j, k, x, y, z, PATH, LINEAR)
        at_z, share_z, weight_z = _placed(row, 2, i, j, k, x, y, z, PATH, LINEAR)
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
def _cell(
    row: tl.tensor,
    floats: tl.tensor,
    axis: tl.constexpr,
    i: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
    valid: tl.tensor,
    BENDS: tl.constexpr,
) -> Any:
    """On one axis: the voxel below, the share of the one above, and 1 if that one is the nearest."""
    along = _affine(row, axis, i, j, k)
    if BENDS:
        for term in tl.static_range(3):
            along += real(row + _PATH + 6 + 3 * axis + term) * _term(row, floats, term, i, j, k, valid, _DISPLACED)
    below = tl.floor(along)
    return below.to(tl.int32), along - below, (_round_to_even(along) > below).to(tl.int32)


@triton.jit
def _label(row: tl.tensor, source: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, valid: tl.tensor) -> Any:
    inside = valid & (x >= 0) & (x < whole(row + _SHAPE)) & (y >= 0) & (y < whole(row + _SHAPE + 1))
    inside = inside & (z >= 0) & (z < whole(row + _SHAPE + 2))
    stored = tl.load(source + offsets_of(row + 8, x, y, z), mask=inside)
    return tl.where(inside, stored.to(tl.int32), real(row + _FILL).to(tl.int32))


@triton.jit(do_not_specialize=["first"])
def vote_kernel(
    table: tl.tensor,
    first: tl.tensor,
    sources: tl.tensor,
    outs: tl.tensor,
    floats: tl.tensor,
    BENDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Warp a label by nnU-Net's vote.

    Each thread goes through the corners of its voxel. A tile of voxels by corners would not fit in registers.
    """
    row = own_row(table, first)
    if tl.program_id(0) * BLOCK < voxel_count(row):
        positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        valid = positions < voxel_count(row)
        i, j, k = voxels_at(row, positions)
        x, share_x, up_x = _cell(row, floats, 0, i, j, k, valid, BENDS)
        y, share_y, up_y = _cell(row, floats, 1, i, j, k, valid, BENDS)
        z, share_z, up_z = _cell(row, floats, 2, i, j, k, valid, BENDS)
        source = tl.load(row + 7).to(sources.dtype)
        nearest = _label(row, source, x + up_x, y + up_y, z + up_z, valid)
        best = tl.zeros((BLOCK,), tl.int32)
        for own in tl.static_range(8):
            label = _label(row, source, x + own // 4, y + own // 2 % 2, z + own % 2, valid)
            total = tl.zeros((BLOCK,), tl.float64)
            for other in tl.static_range(8):
                weight = tl.abs(1 - other // 4 - share_x) * tl.abs(1 - other // 2 % 2 - share_y)
                same = label == _label(row, source, x + other // 4, y + other // 2 % 2, z + other % 2, valid)
                total += tl.where(same, weight * tl.abs(1 - other % 2 - share_z), 0.0)
            steps = _round_to_even(total * _VOTE_STEPS).to(tl.int32)
            best = tl.maximum(best, (steps * 2 + (label == nearest).to(tl.int32)) * 65536 + (32767 - label))
        tl.store(tl.load(row + 3).to(outs.dtype) + positions, (32767 - best % 65536).to(tl.int16), mask=valid)
