"""Jobs in plain torch, on any device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import grid_sample

from ..._core.arrays import copy_as_tensor, copy_into, tensor_for_reading, torch_can_view, torch_dtype
from ...geometry.maps import extent
from .job import CONSTANT, FARTHEST, Job, Tone, as_strides, folded

SLAB_VOXELS = {"cpu": 1 << 16}  # bounds the coordinates that exist at once
DEFAULT_SLAB_VOXELS = 1 << 21


def run(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if (strides := as_strides(job)) is not None and _only_permutes(strides[1]):
            _copy(job, *strides)
        else:
            _warp(job)


def _only_permutes(moves: list[list[int]]) -> bool:
    return sorted(tuple(map(abs, move)) for move in moves) == [(0, 0, 1), (0, 1, 0), (1, 0, 0)]


def _copy(job: Job, first: list[int], moves: list[list[int]]) -> None:
    """For flips and quarter turns."""
    axes = [next(axis for axis, step in enumerate(move) if step) for move in moves]
    window: list[Any] = [slice(None)] * 4
    for axis, move, length in zip(axes, moves, job.out.shape[1:]):
        low = first[axis] - (length - 1) * (move[axis] < 0)
        window[1 + axis] = slice(low, low + length)
    order = (0, *(1 + axis for axis in axes))
    flipped = tuple(1 + number for number, move in enumerate(moves) if min(move) < 0)
    box = job.source[tuple(window)]
    if isinstance(box, np.ndarray):  # which can flip without a copy
        copy_into(job.out, np.flip(box.transpose(order), flipped))
    else:
        job.out.copy_(box.permute(order).flip(flipped) if flipped else box.permute(order))
    _apply_tone(job.out, job.tone)


def _warp(job: Job) -> None:
    out, device = job.out, job.out.device
    source = job.source
    if isinstance(source, np.ndarray):
        viewable = torch_can_view(source) and (source.dtype.kind != "u" or source.itemsize == 1)
        source = tensor_for_reading(source) if viewable else copy_as_tensor(source, torch_dtype(source.dtype))
    if job.linear:
        source = source.float()
    lines = max(SLAB_VOXELS.get(device.type, DEFAULT_SLAB_VOXELS) // out.shape[3], 1)
    planes = max(lines // out.shape[2], 1)
    steps = [torch.arange(length, dtype=torch.float64, device=device) for length in out.shape[1:]]
    for plane, line in itertools.product(range(0, out.shape[1], planes), range(0, out.shape[2], lines)):
        slab = out[:, plane : plane + planes, line : line + lines]
        i, j, k = steps[0][plane : plane + planes, None, None], steps[1][line : line + lines, None], steps[2]
        _sample(job, source, [(a * i + d + b * j) + c * k for a, b, c, d in job.matrix.tolist()], slab)


def _sample(job: Job, source: torch.Tensor, coordinates: list[torch.Tensor], out: torch.Tensor) -> None:
    ranges = extent(job.matrix, job.out.shape[1:])
    places: list[Any] = []
    inside: Any = None
    for along, (low, high), length, first, held in zip(coordinates, ranges, job.shape, job.origin, source.shape[1:]):
        if low < 0 or high > length - 1:
            along = along.clip(-FARTHEST, FARTHEST)
            place = folded(along, length, job.padding)
            if job.padding == CONSTANT:
                weight = (1 - ((along if job.linear else along.round()) - place.round()).abs()).clip(0)
                weight = torch.where(along == place, 1, weight).float()
                inside = weight if inside is None else inside * weight
            along = place
        places.append(
            (along - first) * (2 / max(held - 1, 1)) - 1
            if job.linear
            else (along.round().long() - first).clip(0, held - 1)
        )
    if job.linear:
        grid = torch.stack([place.float() for place in places[::-1]], dim=-1)
        out.copy_(grid_sample(source[None], grid[None], padding_mode="border", align_corners=True)[0])
    else:
        out.copy_(source[:, places[0], places[1], places[2]])
    _apply_tone(out, job.tone)
    for channel, fill in zip(out, job.fill.tolist()) if inside is not None else ():
        if job.linear:
            channel.mul_(inside).add_((1 - inside) * fill)
        channel.masked_fill_(inside == 0, fill)


def _apply_tone(out: torch.Tensor, tone: Tone | None) -> None:
    for channel, (scale, shift, low, high) in zip(out, np.transpose(tone).tolist()) if tone else ():
        channel.mul_(scale).add_(shift)
        if low > -math.inf or high < math.inf:
            channel.clamp_(low, high)
