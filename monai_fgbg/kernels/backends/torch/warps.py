"""Warps in plain torch. Jobs that are alike share each operation, so the launches do not grow with their number."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import grid_sample

from ...._core.arrays import as_tensor_for_reading
from ....geometry.maps import extent
from ...job import BORDER, CONSTANT, EDGED, FARTHEST, MIRROR, SYMMETRIC, VOTE_STEPS, Displacement, Job, SamplingGrid
from ...transfers import uploaded
from .point_ops import apply_point_ops_to_each

SLAB_VOXELS = {"cpu": 1 << 16}  # of each job; this bounds the coordinates that exist at once
DEFAULT_SLAB_VOXELS = 1 << 18

Coordinates = list[torch.Tensor]  # for each axis of the source, float64 in the shape (jobs, planes, lines, length)


class _Numbers(NamedTuple):
    """The numbers of all jobs as float64, with the jobs on the fourth axis from the end, so that they broadcast."""

    matrix: torch.Tensor  # 3x4
    shape: torch.Tensor  # and the next two: one for each axis
    origin: torch.Tensor
    held: torch.Tensor
    pull: torch.Tensor  # 3x3
    fill: torch.Tensor  # one for each channel


def kind_of(job: Job) -> Hashable:
    """A key that is equal for jobs that `warp` can take together."""
    path = id(job) if isinstance(job.path, SamplingGrid) else job.path and len(job.path.field)
    return job.out.shape, job.out.dtype, job.source.dtype, job.linear, job.padding, job.votes, path


def warp(jobs: Sequence[Job]) -> None:
    """Fill the results of `jobs`, which are of one kind."""
    jobs = sorted(jobs, key=lambda job: [point.code for point in job.point_ops])
    first, size = jobs[0], jobs[0].out.shape[1:]
    device, path = first.out.device, first.path
    sources, numbers = _packed(jobs), _numbers_of(jobs)
    dtype = _widened(first.out.dtype)
    is_in_place = len(jobs) == 1 and dtype is first.out.dtype
    outs = first.out[None] if is_in_place else first.out.new_empty((len(jobs), *first.out.shape), dtype=dtype)
    fields = _stacked([job.path.field for job in jobs if isinstance(job.path, Displacement)])
    leaving = [path is not None or any(_leaves(job, axis) for job in jobs) for axis in range(3)]
    lines = max(SLAB_VOXELS.get(device.type, DEFAULT_SLAB_VOXELS) // size[2], 1)
    planes = max(lines // size[1], 1)
    steps = [torch.arange(length, dtype=torch.float64, device=device) for length in size]
    for plane, line in itertools.product(range(0, size[0], planes), range(0, size[1], lines)):
        slab = (slice(None), slice(None), slice(plane, plane + planes), slice(line, line + lines))
        i, j, k = steps[0][slab[2], None, None], steps[1][slab[3], None], steps[2]
        coordinates = [(a * i + d + b * j) + c * k for a, b, c, d in numbers.matrix]
        if isinstance(path, SamplingGrid):
            coordinates = _on_sampling_grid(path, coordinates, first)
        elif fields is not None:
            for along, pull in zip(coordinates, numbers.pull[:, -fields.shape[1] :]):
                for factor, field in zip(pull, fields[slab].unbind(1)):
                    along += factor * field
        if first.votes:
            outs[slab] = _vote(sources, numbers, coordinates)
        else:
            _sample(jobs, sources, numbers, coordinates, leaving, outs[slab])
    if not is_in_place:
        _copy_each([job.out for job in jobs], outs.unbind())


def _widened(dtype: torch.dtype) -> torch.dtype:
    """Torch can only copy uint16."""
    return torch.int32 if dtype is torch.uint16 else dtype


def _copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if torch.uint16 in (targets[0].dtype, sources[0].dtype):
        for target, source in zip(targets, sources):
            target.copy_(source)
    else:
        torch._foreach_copy_(list(targets), list(sources))


def _leaves(job: Job, axis: int) -> bool:
    low, high = extent(job.matrix, job.out.shape[1:])[axis]
    return low < 0 or high > job.shape[axis] - 1


def _stacked(arrays: Sequence[Any]) -> torch.Tensor | None:
    tensors = list(map(as_tensor_for_reading, arrays))
    return None if not tensors else tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def _packed(jobs: Sequence[Job]) -> torch.Tensor:
    """The sources, each in the low corner of one row of a contiguous tensor."""
    boxes = [as_tensor_for_reading(job.source) for job in jobs]
    dtype = torch.float32 if jobs[0].linear and not jobs[0].votes else _widened(boxes[0].dtype)
    if len(boxes) == 1:
        return boxes[0].to(dtype).contiguous()[None]
    packed = boxes[0].new_zeros((len(boxes), *map(max, zip(*(box.shape for box in boxes)))), dtype=dtype)
    _copy_each([row[tuple(map(slice, box.shape))] for row, box in zip(packed, boxes)], boxes)
    return packed


def _numbers_of(jobs: Sequence[Job]) -> _Numbers:
    def of(job: Job) -> list[Any]:
        matrix = job.path.matrix[:3] if isinstance(job.path, SamplingGrid) else job.matrix
        pull = job.path.pull if isinstance(job.path, Displacement) else np.zeros((3, 3))
        return [matrix, job.shape, job.origin, job.source.shape[1:], pull, job.fill]

    columns = [np.stack(own, -1).astype(np.float64)[..., None, None, None] for own in zip(*map(of, jobs))]
    return _Numbers(*uploaded(columns, jobs[0].out.device))


def _on_sampling_grid(path: SamplingGrid, voxels: Coordinates, job: Job) -> Coordinates:
    ticks = [as_tensor_for_reading(own)[at.round().long()].double() for own, at in zip(path.ticks, voxels)]
    coordinates = []
    for weights, scale, length in zip(path.weights.tolist(), path.scales.tolist(), job.shape):
        grid: Any = torch.zeros((), device=job.out.device)
        for axis in path.order:
            grid = (grid.double() + weights[axis] * ticks[axis]).float()
        grid = (grid + weights[3]).to(torch.float32 if path.is_float32 else torch.float64) * scale + 1
        place = grid * (length - 1) / 2 if path.align_corners else (grid * length - 1) / 2
        low, span = (0, length - 1) if job.padding == MIRROR else (-0.5, length)
        if span and job.padding in (MIRROR, SYMMETRIC):
            turns, rest = (place - low).abs() // span, (place - low).abs() % span
            place = torch.where(turns % 2 == 0, rest, span - rest) + low
        coordinates.append(place.double())
    return coordinates


def _reflected(along: torch.Tensor, length: torch.Tensor, padding: int) -> torch.Tensor:
    if padding == MIRROR:
        return length - 1 - (along % (2 * length - 2).clamp(min=1) - (length - 1)).abs()
    return length - 0.5 - ((along + 0.5) % (2 * length) - length).abs() if padding == SYMMETRIC else along


def _sample(
    jobs: Sequence[Job],
    sources: torch.Tensor,
    numbers: _Numbers,
    coordinates: Coordinates,
    leaving: Sequence[bool],
    outs: torch.Tensor,
) -> None:
    linear, padding = jobs[0].linear, jobs[0].padding
    places: Coordinates = []
    inside: Any = None
    for along, leaves, length, origin, held in zip(coordinates, leaving, *numbers[1:4]):
        if leaves and padding in (CONSTANT, EDGED):
            counted = along if linear and padding == CONSTANT else along.round()
            weight = (1 - torch.maximum(-counted, counted - (length - 1))).clamp_(0, 1).float()
            inside = weight if inside is None else inside * weight
        elif leaves and padding != BORDER and not isinstance(jobs[0].path, SamplingGrid):
            along = _reflected(along.clamp(-FARTHEST, FARTHEST), length, padding)
        places.append(torch.minimum(((along if linear else along.round()) - origin).clamp_(min=0), held - 1))
    if linear:
        scaled = [(place * (2 / max(size - 1, 1)) - 1).float() for place, size in zip(places, sources.shape[2:])]
        outs.copy_(grid_sample(sources, torch.stack(scaled[::-1], -1), padding_mode="border", align_corners=True))
    else:
        outs.copy_(_gathered(sources, places))
    apply_point_ops_to_each(outs, [job.point_ops for job in jobs])
    if inside is not None:
        inside, fill = inside[:, None], numbers.fill.transpose(0, 1)
        if linear:
            outs.mul_(inside).add_((1 - inside) * fill.float())
        outs.copy_(torch.where(inside == 0, fill.to(outs.dtype), outs))


def _gathered(sources: torch.Tensor, voxels: Coordinates) -> torch.Tensor:
    """All channels at `voxels`, which are whole and inside."""
    x, y, z = voxels
    flat = ((x * sources.shape[3] + y) * sources.shape[4] + z).long().flatten(1)[:, None]
    return sources.flatten(2).gather(2, flat.expand(-1, sources.shape[1], -1)).unflatten(2, x.shape[1:])


def _vote(sources: torch.Tensor, numbers: _Numbers, coordinates: Coordinates) -> torch.Tensor:
    def labels_at(voxel: Coordinates) -> torch.Tensor:
        inside = [torch.minimum(along.clamp(min=0), length - 1) for along, length in zip(voxel, numbers.shape)]
        is_inside = (inside[0] == voxel[0]) & (inside[1] == voxel[1]) & (inside[2] == voxel[2])
        return torch.where(is_inside[:, None], _gathered(sources, inside).int(), numbers.fill.transpose(0, 1).int())

    below = [along.floor() for along in coordinates]
    corners = list(itertools.product((0, 1), repeat=3))
    shares = [[(1 - up - (along - low)).abs() for up in (0, 1)] for along, low in zip(coordinates, below)]
    weights = [(shares[0][x] * shares[1][y] * shares[2][z])[:, None] for x, y, z in corners]
    labels = torch.stack([labels_at([low + up for low, up in zip(below, own)]) for own in corners])
    totals: Any = sum(weight * (labels == label) for weight, label in zip(weights, labels))
    is_nearest = labels == labels_at([along.round() for along in coordinates])
    ranks: torch.Tensor = ((totals * VOTE_STEPS).round().int() * 2 + is_nearest) * 65536 + (32767 - labels)
    return 32767 - ranks.amax(0) % 65536
