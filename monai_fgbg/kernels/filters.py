"""Work on whole channel-first blocks: on a Numba kernel where one takes the block, and else as tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._core.arrays import Array, numpy_if_on_host
from .._core.compiled import is_compilable, numba_module
from . import on_torch
from .combining import combine_now
from .job import AREA, LINEAR, Taps
from .queue import submit
from .tasks import Combine, Mix
from .transfers import is_on_host


def kernels_for(name: str, *blocks: Array) -> Any:
    return numba_module(name) if all(is_compilable(numpy_if_on_host(block)) for block in blocks) else None


def as_volumes(block: Array) -> Any:
    """A picture is a volume of one plane."""
    block = numpy_if_on_host(block)
    return block if block.ndim == 4 else block[:, None]


def combine(kind: int, out: Array, *numbers: Any, source: Array | None = None, tables: Sequence[Array] = ()) -> None:
    task = Combine(kind, as_volumes(out), None if source is None else as_volumes(source), numbers, tables)
    combine_now(task) if is_on_host(out) else submit(task)


def smooth(values: torch.Tensor, weights: Sequence[np.ndarray], out: torch.Tensor) -> None:
    """Filter each axis of contiguous float32 `values` with its `weights`. Outside there are zeros."""
    if (compiled := kernels_for("numba_filters", values)) is None:
        _mix_each_axis(values, [(own, None) for own in weights], out)
        return
    for channel, own in zip(as_volumes(values), as_volumes(out)):
        compiled.smooth(channel, *(np.ones(1, np.float32), *weights)[-3:], own)


def resample(block: Array, taps: Sequence[Taps], mode: int, out: torch.Tensor) -> None:
    if (compiled := kernels_for("numba_filters", block, out)) is None:
        _mix_each_axis(block, [(_weights_of(own, mode), own.low) for own in taps], out)
        return
    plane = Taps(np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(1, np.float32))
    compiled.resample(as_volumes(block), (plane, *taps)[-3:], mode, (), as_volumes(out))


def _weights_of(taps: Taps, mode: int) -> np.ndarray:
    further = (taps.high - taps.low)[:, None]
    if mode == AREA:
        return np.asarray((np.arange(max(further.max(), 1)) < further) / (further + 1), np.float32)
    return np.asarray(taps.share[:, None] * (further > 0) * (mode == LINEAR), np.float32)


def _mix_each_axis(block: Array, mixes: Sequence[tuple[np.ndarray, np.ndarray | None]], out: torch.Tensor) -> None:
    values, out = as_volumes(block), out if out.ndim == 4 else out[:, None]
    for axis, (weights, starts) in enumerate(mixes, 3 - len(mixes)):
        shape = (*out.shape[: axis + 2], *values.shape[axis + 2 :])
        task = Mix(values, out if axis == 2 else out.new_empty(shape, dtype=torch.float32), axis, weights, starts)
        on_torch.run([task]) if out.is_cpu else submit(task)
        values = task.out
