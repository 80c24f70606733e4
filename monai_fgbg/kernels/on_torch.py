"""Tasks in plain torch, on any device."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import grid_sample, pad

from .._core.arrays import (
    as_tensor_for_reading,
    copy_into,
)
from ..geometry.grid import Shape
from ..geometry.maps import extent
from .combining import combine_now
from .job import (
    ADD,
    BORDER,
    CLIP,
    CONSTANT,
    DIVIDE,
    EDGED,
    FARTHEST,
    IS_CLASS,
    MIRROR,
    MULTIPLY,
    STANDARDIZE_NONZERO,
    SYMMETRIC,
    VOTE_STEPS,
    Job,
    Lattice,
    Points,
    as_strides,
    folded,
)
from .tasks import Combine, Derive, Measure, Mix, Task, of_channel

SLAB_VOXELS = {"cpu": 1 << 16}  # bounds the coordinates that exist at once
DEFAULT_SLAB_VOXELS = 1 << 21


def run(tasks: Sequence[Task]) -> None:
    """Tasks of one type, of which none needs another. All that they read is on the device of their result."""
    if tasks and isinstance(tasks[0], Derive):
        _derive(tasks)
        return
    for task in tasks:
        if isinstance(task, Job):
            if (strides := as_strides(task)) is not None and _only_permutes(strides[1]):
                _copy(task, *strides)
            else:
                _warp(task)
        else:
            {Mix: _mix, Measure: _measure, Combine: combine_now}[type(task)](task)  # type: ignore[operator]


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
        box = _indexable(box).permute(order)
        job.out.copy_(box.flip(flipped) if flipped else box)
    apply_points(job.out, job.points)


def _indexable(source: torch.Tensor) -> torch.Tensor:
    return source.int() if source.dtype is torch.uint16 else source


def _warp(job: Job) -> None:
    out, device, path = job.out, job.out.device, job.path
    source = _indexable(as_tensor_for_reading(job.source))
    if job.linear and not job.votes:
        source = source.float()
    lines = max(SLAB_VOXELS.get(device.type, DEFAULT_SLAB_VOXELS) // out.shape[3], 1)
    planes = max(lines // out.shape[2], 1)
    steps = [torch.arange(length, dtype=torch.float64, device=device) for length in out.shape[1:]]
    for plane, line in itertools.product(range(0, out.shape[1], planes), range(0, out.shape[2], lines)):
        slab = out[:, plane : plane + planes, line : line + lines]
        i, j, k = steps[0][plane : plane + planes, None, None], steps[1][line : line + lines, None], steps[2]
        matrix = path.matrix[:3] if isinstance(path, Lattice) else job.matrix
        coordinates = [(a * i + d + b * j) + c * k for a, b, c, d in matrix.tolist()]
        if isinstance(path, Lattice):
            coordinates = _on_lattice(path, coordinates, job.shape, job.padding)
        elif path is not None:
            field = as_tensor_for_reading(path.field[:, plane : plane + planes, line : line + lines]).double()
            pulls = path.pull[:, -len(field) :].tolist()
            coordinates = [sum(map(operator.mul, pull, field), along) for along, pull in zip(coordinates, pulls)]
        (_vote if job.votes else _sample)(job, source, coordinates, slab)


def _on_lattice(path: Lattice, voxels: list[torch.Tensor], shape: Shape, padding: int) -> list[torch.Tensor]:
    device = voxels[0].device
    ticks = [as_tensor_for_reading(own)[at.round().long()].double() for own, at in zip(path.ticks, voxels)]
    coordinates = []
    for weights, scale, length in zip(path.weights.tolist(), path.scales.tolist(), shape):
        grid: Any = torch.zeros((), device=device)
        for axis in path.order:
            grid = (grid.double() + weights[axis] * ticks[axis]).float()
        grid = (grid + weights[3]).to(torch.float32 if path.is_float32 else torch.float64) * scale + 1
        place = grid * (length - 1) / 2 if path.align_corners else (grid * length - 1) / 2
        low, span = (0, length - 1) if padding == MIRROR else (-0.5, length)
        if span and padding in (MIRROR, SYMMETRIC):
            turns, rest = (place - low).abs() // span, (place - low).abs() % span
            place = torch.where(turns % 2 == 0, rest, span - rest) + low
        coordinates.append(place.double())
    return coordinates


def _sample(job: Job, source: torch.Tensor, coordinates: list[torch.Tensor], out: torch.Tensor) -> None:
    ranges = extent(job.matrix, job.out.shape[1:])
    places: list[Any] = []
    inside: Any = None
    for along, (low, high), length, first, held in zip(coordinates, ranges, job.shape, job.origin, source.shape[1:]):
        if job.path is not None or low < 0 or high > length - 1:
            along = along.clip(-FARTHEST, FARTHEST)
            place = folded(along, length, BORDER if isinstance(job.path, Lattice) else job.padding)
            if job.padding in (CONSTANT, EDGED):
                blends = job.linear and job.padding == CONSTANT
                weight = (1 - ((along if blends else along.round()) - place.round()).abs()).clip(0)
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
    apply_points(out, job.points)
    for channel, fill in zip(out, job.fill.tolist()) if inside is not None else ():
        if job.linear:
            channel.mul_(inside).add_((1 - inside) * fill)
        channel.masked_fill_(inside == 0, fill)


def _vote(job: Job, source: torch.Tensor, coordinates: list[torch.Tensor], out: torch.Tensor) -> None:
    def label_at(channel: int, voxel: Sequence[torch.Tensor]) -> torch.Tensor:
        x, y, z = inside = [along.clip(0, length - 1) for along, length in zip(voxel, job.shape)]
        is_inside = (inside[0] == voxel[0]) & (inside[1] == voxel[1]) & (inside[2] == voxel[2])
        return torch.where(is_inside, source[channel, x.long(), y.long(), z.long()].int(), int(job.fill[channel]))

    below = [along.floor() for along in coordinates]
    corners = list(itertools.product((0, 1), repeat=3))
    shares = [[(1 - up - (along - low)).abs() for up in (0, 1)] for along, low in zip(coordinates, below)]
    weights = [shares[0][x] * shares[1][y] * shares[2][z] for x, y, z in corners]
    for channel in range(len(out)):
        labels = torch.stack([label_at(channel, [low + up for low, up in zip(below, own)]) for own in corners])
        totals: Any = sum(weight * (labels == label) for weight, label in zip(weights, labels))
        is_nearest = labels == label_at(channel, [along.round() for along in coordinates])
        ranks = ((totals * VOTE_STEPS).round().int() * 2 + is_nearest) * 65536 + (32767 - labels)
        out[channel].copy_(32767 - ranks.amax(0) % 65536)


def apply_points(out: torch.Tensor, points: Points) -> None:
    for (number, channel), (code, *numbers) in itertools.product(enumerate(out), points) if points else ():
        own = [of_channel(each, number) for each in numbers]
        first, second = (each.float() if isinstance(each, torch.Tensor) else float(np.float32(each)) for each in own)
        if code in (ADD, MULTIPLY, DIVIDE):
            {ADD: channel.add_, MULTIPLY: channel.mul_, DIVIDE: channel.div_}[code](first)
        elif code == CLIP:
            channel.clamp_(min=first).clamp_(max=second)
        elif code == STANDARDIZE_NONZERO:
            channel.copy_(torch.where(channel != 0, (channel - first) / second, channel))
        else:
            channel.copy_(channel.trunc() == first if code == IS_CLASS else channel >= first)


def _mix(task: Mix) -> None:
    values, axis = as_tensor_for_reading(task.source).float(), 1 + task.axis
    weights = as_tensor_for_reading(task.weights)
    if task.starts is None:
        reach, length = len(weights) // 2, values.shape[axis]
        padded, total = pad(values, [0, 0] * (3 - axis) + [reach, reach]), torch.zeros_like(values)
        for tap, weight in enumerate(weights):
            total.addcmul_(padded.narrow(axis, tap, length), weight)
    else:
        starts = as_tensor_for_reading(task.starts)
        total = anchor = values.index_select(axis, starts)
        for tap, weight in enumerate(weights.T, 1):
            later = values.index_select(axis, (starts + tap).clamp_(max=values.shape[axis] - 1))
            weight = weight.view(-1, *[1] * (3 - axis))
            total = total + torch.where(weight != 0, (later - anchor) * weight, 0)
    task.out.copy_(total)


def _measure(task: Measure) -> None:
    """Sums about a value of the block lose nothing to a large mean, and give a constant block no variance."""
    values = as_tensor_for_reading(task.source).float().reshape(len(task.out), -1)
    pivot = values[:, values.shape[1] // 2].double()
    counts = values != 0 if task.nonzero else torch.ones_like(values, dtype=torch.bool)
    count, deviations = counts.sum(1).double(), (values - pivot[:, None]) * counts
    mean, square = deviations.sum(1) / count.clamp(min=1), deviations.square().sum(1) / count.clamp(min=1)
    variance = square - mean**2
    moments = count, torch.where(count > 0, pivot + mean, 0), torch.where(variance < 1e-14 * square, 0, variance)
    torch.stack([*moments, values.amin(1).double(), values.amax(1).double()], 1, out=task.out)


def _derive(tasks: Sequence[Any]) -> None:
    """All have one formula, which runs once."""
    inputs = [torch.cat(column).T for column in zip(*(task.inputs for task in tasks))]
    results = torch.stack(list(tasks[0].formula(torch, *inputs)), 1)
    torch._foreach_copy_([task.out for task in tasks], results.split([len(task.out) for task in tasks]))
