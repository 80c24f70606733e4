"""Tasks in plain torch, on any device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from ...._core.arrays import as_tensor_for_reading, copy_into
from ...job import Job, as_strides
from ...tasks import AxisFilter, Call, Combine, Derive, Reduction, Task
from .elementwise import combine_now
from .point_ops import apply_point_ops
from .warps import kind_of, warp


def run(tasks: Sequence[Task]) -> None:
    """Carry out tasks of one type, of which none needs another. All that they read is on the device of their result."""
    if tasks and isinstance(tasks[0], Derive):
        _derive(tasks)
        return
    warps: dict[Hashable, list[Job]] = defaultdict(list)
    for task in tasks:
        if isinstance(task, Call):
            task.function(task.out, *map(as_tensor_for_reading, task.inputs))
        elif not isinstance(task, Job):
            {AxisFilter: _mix, Reduction: _measure, Combine: combine_now}[type(task)](task)  # type: ignore[operator]
        elif (strides := as_strides(task)) is not None and _only_permutes(strides[1]):
            _copy(task, *strides)
        else:  # on the host, one job at a time stays in the processor's cache
            warps[id(task) if task.out.is_cpu else kind_of(task)].append(task)
    for jobs in warps.values():
        warp(jobs)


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
        box = (box.int() if box.dtype is torch.uint16 else box).permute(order)
        job.out.copy_(box.flip(flipped) if flipped else box)
    apply_point_ops(job.out, job.point_ops)


def _mix(task: AxisFilter) -> None:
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


def _measure(task: Reduction) -> None:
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
