"""The functions of the `Backend` protocol, which describes them. They take arrays that `is_compilable` accepts."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...._core.arrays import in_memory_order, slabs_of
from ...._core.buffers import new_patch
from ...._core.compiled import flat_view
from ...._core.compiling import on_kernels_if
from ...._core.threads import map_in_threads, thread_count
from ....geometry.grid import Shape
from ...job import Job, PointOps, Taps, as_strides, point_table
from ...tasks import COUNT, HIGH, LOW, NOISE, PIECEWISE, POWER, Combine, line_numbers, of_channel
from ..torch import TORCH
from . import batches, filters, noise
from . import point_ops as point_kernels
from .copies import copier
from .jobs import calls_for

_MIN_THREADED_VOXELS = 1 << 17
_ONE_PLANE = Taps(np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(1, np.float32))
_NO_FILTER = np.ones(1, np.float32)


def run(jobs: Sequence[Job]) -> None:
    """Fill the results of `jobs`, on several threads if they are large."""
    threads = thread_count()
    if threads > 1 and sum([job.out.numel() for job in jobs]) < _MIN_THREADED_VOXELS:
        threads = 1
    by_dtypes: dict[Hashable, list[Job]] = {}
    for job in jobs:
        may_copy = not job.linear and job.path is None
        by_dtypes.setdefault(may_copy and (job.source.dtype, job.out.dtype), []).append(job)
    calls: list[Callable[[], None]] = []
    others, shares = by_dtypes.pop(False, []), 1 if threads == 1 else 2 * threads
    for alike in by_dtypes.values():
        are_copies, copy = on_kernels_if(True, partial(_copier, alike))
        others += itertools.compress(alike, ~are_copies)
        calls += [partial(copy, part, shares) for part in range(shares)] if are_copies.any() else []
    for job in others:
        calls += calls_for(job, -(-shares // len(others)))
    map_in_threads(operator.methodcaller("__call__"), calls, threads)


def _copier(jobs: Sequence[Job], on_kernel: bool) -> tuple[np.ndarray, Callable[[int, int], None]]:
    """As `copier`. Plain code makes the copies at once, and leaves nothing to be shared out."""
    if on_kernel:
        return copier(jobs)
    are_copies = np.array([as_strides(job) is not None for job in jobs])
    TORCH.run(list(itertools.compress(jobs, are_copies)))
    return are_copies, lambda part, parts: None


def smooth(block: np.ndarray, weights: Sequence[np.ndarray], out: np.ndarray) -> None:
    for channel, own in zip(block, out):
        filters.smooth(channel, *(_NO_FILTER, *weights)[-3:], own)


def resize(block: np.ndarray, taps: Sequence[Taps], mode: int, out: np.ndarray) -> None:
    filters.resample(block, (_ONE_PLANE, *taps)[-3:], mode, (), out)


def combine(task: Combine) -> None:
    if task.kind not in (POWER, PIECEWISE, NOISE):  # which NumPy does as fast
        TORCH.combine(task)
        return
    values, numbers = task.out, [float(of_channel(number, 0)) for number in task.numbers]
    if task.kind == POWER:
        point_kernels.power(values.reshape(-1), np.float32(numbers[0]))
    elif task.kind == PIECEWISE:
        heights, low, span = np.asarray(task.tables[0]), numbers[0], numbers[1] - numbers[0]
        pieces = len(heights) - 1
        slopes, density = np.diff(heights) * np.float32(pieces), np.float32(pieces / (span + (span == 0)))
        offsets = (heights[:-1] * span + low) - slopes * (np.arange(pieces) * (span / pieces) + low)
        point_kernels.piecewise(values.reshape(-1), np.float32(low), density, slopes, offsets.astype(np.float32))
    else:
        rows, lines = values.reshape(-1, values.shape[-1]), line_numbers(values.shape, numbers, np.arange)
        noise.add_counted(
            rows, lines, int(numbers[7]), np.array(numbers[2:4], np.uint32), *map(np.float32, numbers[:2])
        )


def measure(block: np.ndarray, groups: int, nonzero: bool, moments: bool, extremes: bool) -> np.ndarray:
    found = np.zeros((groups, HIGH + 1))
    for row, own in zip(found, block[:, None] if groups > 1 else [block]):
        own = in_memory_order(own)
        if moments:
            row[COUNT:LOW] = _moments(own, nonzero)
        if extremes:
            row[LOW:] = _extremes(own)
    return found


def _moments(values: np.ndarray, nonzero: bool) -> tuple[float, float, float]:
    pivot = float(values[(*(length // 2 for length in values.shape),)])
    flat, _, steps = flat_view(values if values.strides[3] == values.itemsize else values.copy())
    sums = [
        point_kernels.moments(flat, at * steps[0], values.shape[1:], steps[1:], nonzero, pivot)
        for at in range(len(values))
    ]
    count, total, squares = map(sum, zip(*sums))
    if not count:
        return 0, 0, 0
    variance = squares / count - (total / count) ** 2
    return count, pivot + total / count, 0.0 if variance < 1e-14 * squares / count else variance


def _extremes(values: np.ndarray) -> tuple[np.float32, np.float32]:
    if values.dtype == np.float32 and values.strides[3] == values.itemsize:
        bits, _, steps = flat_view(values.view(np.int32))
        found = [
            point_kernels.extreme_bits(bits, at * steps[0], values.shape[1:], steps[1:]) for at in range(len(values))
        ]
        ends = np.array(found, np.int32).view(np.float32)
    else:
        ends = np.array([(own.min().item(), own.max().item()) for own in slabs_of(values)], np.float32)
    return ends.min(), ends.max()


def apply_point_ops(block: np.ndarray, point_ops: PointOps, out: torch.Tensor) -> None:
    count = len(block)
    point_kernels.copy_with_point_ops(
        block.reshape(count, -1), point_table(point_ops, count), out.numpy().reshape(count, -1)
    )


def flip_each(batch: torch.Tensor, flips: np.ndarray, out: torch.Tensor) -> None:
    batches.mirror(batch.numpy(), flips, out.numpy())


def warp(block: np.ndarray, matrix: np.ndarray, fill: int, votes: bool, out: np.ndarray) -> None:
    (batches.warp_label if votes else batches.warp_image)(np.ascontiguousarray(block), matrix, fill, out)


def _state_of(random: np.random.RandomState) -> dict[str, Any] | None:
    """None for another generator than the one that our kernels repeat."""
    state: Any = random.get_state(legacy=False)
    return state if state["bit_generator"] == "MT19937" else None


def _restore(random: np.random.RandomState, state: dict[str, Any]) -> None:
    """NumPy reads the words one by one, which takes a quarter of the time from a list."""
    random.set_state(state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}})


def normal(random: np.random.RandomState, mean: float, deviation: float, shape: Shape) -> np.ndarray:
    if (state := _state_of(random)) is None:
        return TORCH.normal(random, mean, deviation, shape)
    field = new_patch(shape, torch.float32, torch.device("cpu")).numpy()
    flat = field.reshape(-1)
    # NumPy draws two at a time and keeps the second, so it gives the odd ones at each end.
    first = state["has_gauss"]
    last = first + (len(flat) - first) // 2 * 2
    flat[:first] = random.normal(mean, deviation, first)
    state |= {"has_gauss": 0, "gauss": 0.0}
    stream = state["state"]
    stream["pos"] = noise.normal_pairs(stream["key"], stream["pos"], float(mean), float(deviation), flat[first:last])
    _restore(random, state)
    flat[last:] = random.normal(mean, deviation, len(flat) - last)
    return field


def uniform(random: np.random.RandomState, low: float, high: float, shape: Shape, keep: bool) -> np.ndarray:
    if (state := _state_of(random)) is None:
        return TORCH.uniform(random, low, high, shape, keep)
    values, stream = new_patch(shape if keep else (0,), torch.float32, torch.device("cpu")).numpy(), state["state"]
    stream["pos"] = noise.uniforms(
        stream["key"], stream["pos"], math.prod(shape), float(low), float(high - low), values.reshape(-1)
    )
    _restore(random, state)
    return values
