"""Jobs on a GPU: one launch of one Triton kernel, over blocks of voxels and a table with a row for each channel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from .job import FARTHEST, Job, point_table

BLOCK = 512
MAX_ROWS = 65535  # of the second axis of a launch
# A row of the table holds so many int64 fields, then as many float64 fields, and then three for each point.
_FIELDS = tl.constexpr(24)
_POINTS = tl.constexpr(8)
_ROW = tl.constexpr(2 * _FIELDS.value + 3 * _POINTS.value)
_FARTHEST = tl.constexpr(FARTHEST)
_CONVERTED = (
    torch.float32,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int8,
)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def takes(job: Job) -> bool:
    readable = isinstance(job.source, torch.Tensor) and job.source.dtype in (*_CONVERTED, torch.bool)
    return readable and job.path is None and len(job.points) <= _POINTS.value


def run(jobs: Sequence[Job]) -> None:
    device = jobs[0].out.device
    table = torch.from_numpy(np.concatenate([_rows(job) for job in jobs]))
    blocks = triton.cdiv(max(job.out[0].numel() for job in jobs), BLOCK)
    if device.type == "cuda":
        table = table.pin_memory().to(device, non_blocking=True)  # a copy from pageable memory would wait
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        for rows in table.split(MAX_ROWS):
            cut_kernel[blocks, len(rows)](rows, BLOCK=BLOCK)


def _rows(job: Job) -> np.ndarray:
    source: Any = job.source
    out, channels = job.out, len(job.out)
    rows = np.zeros((channels, _ROW.value), np.int64)
    reals = rows[:, _FIELDS.value :].view(np.float64)
    if out.dtype is torch.float32:
        kind = _CONVERTED.index(torch.uint8 if source.dtype is torch.bool else source.dtype)
    else:  # moved as bits, which loses nothing of any dtype
        kind = -out.itemsize
        rows[:, 20] = torch.from_numpy(job.fill).to(out.dtype).view(_BITS[out.itemsize]).tolist()
    rows[:, :20] = (
        source.data_ptr(),
        out.data_ptr(),
        kind,
        job.linear,
        job.padding,
        *out.shape[1:],
        *source.stride()[1:],
        *job.origin,
        *source.shape[1:],
        *job.shape,
    )
    rows[:, :2] += np.arange(channels)[:, None] * (source.stride(0) * source.itemsize, out.stride(0) * out.itemsize)
    reals[:, :12] = job.matrix.ravel()
    reals[:, 12] = job.fill
    rows[:, 21] = len(job.points)
    reals[:, _FIELDS.value :][:, : 3 * len(job.points)] = point_table(job.points, channels).reshape(channels, -1)
    return rows


# Triton evaluates the annotations of arguments when it compiles, so those must be its own types.
@triton.jit
def _real(row: tl.tensor, field: tl.tensor) -> Any:
    return tl.load(row + _FIELDS + field).to(tl.float64, bitcast=True)


@triton.jit
def _round_to_even(values: tl.tensor) -> Any:
    up = tl.floor(values + 0.5)
    return tl.where((up - values == 0.5) & (up - 2 * tl.floor(up * 0.5) != 0), up - 1, up)


@triton.jit
def _axis(row: tl.tensor, axis: tl.constexpr, i: tl.tensor, j: tl.tensor, k: tl.tensor, linear: tl.tensor) -> Any:
    """The offset of the voxel below, the step to the one above, the share of that, and the weight of the volume."""
    along = (
        _real(row, 4 * axis) * i
        + _real(row, 4 * axis + 3)
        + _real(row, 4 * axis + 1) * j
        + _real(row, 4 * axis + 2) * k
    )
    along = tl.minimum(tl.maximum(along, -_FARTHEST), _FARTHEST)
    padding, step = tl.load(row + 4), tl.load(row + 8 + axis)
    origin, held = tl.load(row + 11 + axis).to(tl.float64), tl.load(row + 14 + axis).to(tl.float64)
    last = tl.load(row + 17 + axis).to(tl.float64) - 1
    weight = tl.full(along.shape, 1, tl.float32)
    if (padding == 0) | (padding == 4):
        place = tl.where(linear & (padding == 0), along, _round_to_even(along))
        weight = tl.maximum(1 - tl.maximum(tl.maximum(-place, place - last), 0), 0).to(tl.float32)
    elif (padding > 1) & (last > 0):
        edge = (padding - 2).to(tl.float64) * 0.5
        half, moved = last + 2 * edge, along + edge
        along = half - edge - tl.abs(moved - 2 * half * tl.floor(moved / (2 * half)) - half)
    along = tl.minimum(tl.maximum(along, 0), last)
    place = tl.minimum(tl.maximum(tl.where(linear, along, _round_to_even(along)) - origin, 0), held - 1)
    below = tl.where(linear, tl.minimum(tl.floor(place), tl.maximum(held - 2, 0)), place)
    return below.to(tl.int64) * step, step * (held > 1).to(tl.int64), (place - below).to(tl.float32), weight


@triton.jit
def _between(first: tl.tensor, step: tl.tensor, share: tl.tensor, valid: tl.tensor) -> Any:
    low = tl.load(first, mask=valid).to(tl.float32)
    return low + (tl.load(first + step, mask=valid).to(tl.float32) - low) * share


@triton.jit
def _sample(
    row: tl.tensor,
    dtype: tl.constexpr,
    offsets: tl.tensor,
    steps: tl.tensor,
    shares: tl.tensor,
    linear: tl.tensor,
    valid: tl.tensor,
) -> Any:
    voxels = tl.load(row).to(tl.pointer_type(dtype)) + offsets
    if linear:
        first = _between(voxels, steps[2], shares[2], valid)
        second = _between(voxels + steps[1], steps[2], shares[2], valid)
        third = _between(voxels + steps[0], steps[2], shares[2], valid)
        fourth = _between(voxels + steps[0] + steps[1], steps[2], shares[2], valid)
        front, back = first + (second - first) * shares[1], third + (fourth - third) * shares[1]
        values = front + (back - front) * shares[0]
    else:
        values = tl.load(voxels, mask=valid).to(tl.float32)
    return values


@triton.jit
def _move_bits(
    row: tl.tensor, dtype: tl.constexpr, offsets: tl.tensor, positions: tl.tensor, weight: tl.tensor, valid: tl.tensor
) -> None:
    bits = tl.load(tl.load(row).to(tl.pointer_type(dtype)) + offsets, mask=valid)
    bits = tl.where(weight > 0, bits, tl.load(row + 20).to(dtype))
    tl.store(tl.load(row + 1).to(tl.pointer_type(dtype)) + positions, bits, mask=valid)


@triton.jit
def _point(row: tl.tensor, field: tl.constexpr, values: tl.tensor) -> Any:
    """The codes are in the order of `job.Point`'s."""
    code = _real(row, field)
    first = tl.zeros_like(values) + _real(row, field + 1).to(tl.float32)
    second = tl.zeros_like(values) + _real(row, field + 2).to(tl.float32)
    if code == 0:
        values = values + first
    elif code == 1:
        values = values * first
    elif code == 2:
        values = tl.div_rn(values, first)
    elif code == 3:
        values = tl.where(values < first, first, values)
        values = tl.where(values > second, second, values)
    elif code == 4:
        values = tl.where(values != 0, tl.div_rn(values - first, second), values)
    else:
        values = (values >= first).to(tl.float32)
    return values


@triton.jit
def cut_kernel(table: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = table + tl.program_id(1).to(tl.int64) * _ROW
    kind, linear = tl.load(row + 2), tl.load(row + 3) != 0
    height, width = tl.load(row + 6), tl.load(row + 7)
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = positions < tl.load(row + 5) * height * width
    # A GPU divides floats faster than 64-bit integers; the half keeps the quotient clear of whole numbers.
    lines = tl.floor((positions.to(tl.float64) + 0.5) * (1 / width.to(tl.float64)))
    i = tl.floor((lines + 0.5) * (1 / height.to(tl.float64)))
    j, k = lines - i * height.to(tl.float64), positions.to(tl.float64) - lines * width.to(tl.float64)
    x, step_x, share_x, weight_x = _axis(row, 0, i, j, k, linear)
    y, step_y, share_y, weight_y = _axis(row, 1, i, j, k, linear)
    z, step_z, share_z, weight_z = _axis(row, 2, i, j, k, linear)
    offsets, weight = x + y + z, weight_x * weight_y * weight_z
    steps, shares = (step_x, step_y, step_z), (share_x, share_y, share_z)
    if kind == -1:
        _move_bits(row, tl.int8, offsets, positions, weight, valid)
    elif kind == -2:
        _move_bits(row, tl.int16, offsets, positions, weight, valid)
    elif kind == -4:
        _move_bits(row, tl.int32, offsets, positions, weight, valid)
    elif kind == -8:
        _move_bits(row, tl.int64, offsets, positions, weight, valid)
    else:
        if kind == 0:
            values = _sample(row, tl.float32, offsets, steps, shares, linear, valid)
        elif kind == 1:
            values = _sample(row, tl.uint8, offsets, steps, shares, linear, valid)
        elif kind == 2:
            values = _sample(row, tl.int16, offsets, steps, shares, linear, valid)
        elif kind == 3:
            values = _sample(row, tl.int32, offsets, steps, shares, linear, valid)
        elif kind == 4:
            values = _sample(row, tl.int64, offsets, steps, shares, linear, valid)
        elif kind == 5:
            values = _sample(row, tl.float16, offsets, steps, shares, linear, valid)
        elif kind == 6:
            values = _sample(row, tl.bfloat16, offsets, steps, shares, linear, valid)
        elif kind == 7:
            values = _sample(row, tl.float64, offsets, steps, shares, linear, valid)
        else:
            values = _sample(row, tl.int8, offsets, steps, shares, linear, valid)
        for number in tl.static_range(_POINTS):
            if number < tl.load(row + 21):
                values = _point(row, _FIELDS + 3 * number, values)
        fill = _real(row, 12).to(tl.float32)
        values = tl.where(weight == 1, values, tl.where(weight == 0, fill, values * weight + (1 - weight) * fill))
        tl.store(tl.load(row + 1).to(tl.pointer_type(tl.float32)) + positions, values, mask=valid)
