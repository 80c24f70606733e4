"""Each method of a `Backend` as tasks, which is how the backends of Triton and of plain torch do their work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._core.arrays import Array, numpy_if_on_host
from ..geometry.grid import Shape
from ..geometry.maps import flip_map
from .job import AREA, BORDER, CONSTANT, LINEAR, Job, PointOps, Taps
from .tasks import HIGH, AxisFilter, Combine, Numbers, Reduction


@dataclass(frozen=True)
class TaskBackend:
    """A `Backend` that hands tasks of one type, none of which needs another, to `run`."""

    run: Callable[[Sequence[Any]], None]

    def smooth(self, block: Array, weights: Sequence[np.ndarray], out: Array) -> None:
        self._filter_each_axis(block, [(own, None) for own in weights], out)

    def resize(self, block: Array, taps: Sequence[Taps], mode: int, out: Array) -> None:
        self._filter_each_axis(block, [(_weights_of(own, mode), own.low) for own in taps], out)

    def _filter_each_axis(self, block: Array, filters: Sequence[tuple[np.ndarray, Any]], out: Array) -> None:
        out = torch.as_tensor(out)
        for axis, (weights, starts) in enumerate(filters, 3 - len(filters)):
            shape = (*out.shape[: axis + 2], *block.shape[axis + 2 :])
            task = AxisFilter(
                block, out if axis == 2 else out.new_empty(shape, dtype=torch.float32), axis, weights, starts
            )
            self.run([task])
            block = task.out

    def combine(self, task: Combine) -> None:
        self.run([task])

    def measure(self, block: Array, groups: int, nonzero: bool, moments: bool, extremes: bool) -> Numbers:
        device = "cpu" if isinstance(block, np.ndarray) else block.device
        self.run([task := Reduction(block, torch.empty(groups, HIGH + 1, dtype=torch.float64, device=device), nonzero)])
        return numpy_if_on_host(task.out)

    def apply_point_ops(self, block: Array, point_ops: PointOps, out: torch.Tensor) -> None:
        self.run([_whole(block, np.eye(3, 4), out)._replace(point_ops=point_ops)])

    def flip_each(self, batch: torch.Tensor, flips: np.ndarray, out: torch.Tensor) -> None:
        matrices = [flip_map(tuple(batch.shape[2:]), tuple(np.flatnonzero(row).tolist()))[:3] for row in flips]
        self.run(list(map(_whole, batch, matrices, out)))

    def warp(self, block: Array, matrix: np.ndarray, fill: int, votes: bool, out: Array) -> None:
        job = _whole(block, matrix, torch.as_tensor(out))
        self.run([job._replace(linear=True, padding=CONSTANT, fill=job.fill + fill, votes=votes)])

    def normal(self, random: np.random.RandomState, mean: float, deviation: float, shape: Shape) -> np.ndarray:
        return random.normal(mean, deviation, shape).astype(np.float32)

    def uniform(self, random: np.random.RandomState, low: float, high: float, shape: Shape, keep: bool) -> np.ndarray:
        return random.uniform(low, high, shape).astype(np.float32)


def _whole(block: Array, matrix: np.ndarray, out: torch.Tensor) -> Job:
    return Job(block, (0, 0, 0), tuple(block.shape[1:]), matrix, out, False, BORDER, np.zeros(len(block)))


def _weights_of(taps: Taps, mode: int) -> np.ndarray:
    further = (taps.high - taps.low)[:, None]
    if mode == AREA:
        return np.asarray((np.arange(max(further.max(), 1)) < further) / (further + 1), np.float32)
    return np.asarray(taps.share[:, None] * (further > 0) * (mode == LINEAR), np.float32)
