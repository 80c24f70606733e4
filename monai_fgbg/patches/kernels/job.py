"""What a kernel is asked to do. Every kernel gives the same result for a job, to float32 rounding."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ..._core.arrays import Array
from ...geometry.grid import Shape
from ...geometry.maps import as_whole_steps, extent

# What lies beyond the volume. MIRROR reflects about the outer voxels, and SYMMETRIC about the outer edges.
CONSTANT, BORDER, MIRROR, SYMMETRIC = range(4)
FARTHEST = 1e15  # coordinates are kept within this, where float64 still holds whole numbers


class Tone(NamedTuple):
    """``clip(value * scale + shift, low, high)``, with one float64 of each per channel."""

    scale: np.ndarray
    shift: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Job(NamedTuple):
    """Fill `out` from a volume of `shape`, of which `source` is the part that begins at `origin`.

    Both are channel-first with three spatial axes, and `out` is contiguous. It is float32 or, without `linear` and
    `tone`, of the dtype of `source`. Beyond the volume, CONSTANT blends toward `fill`, to which `tone` does not apply.
    Nearest neighbor rounds halves to even. A coordinate outside `source` reads its nearest voxel.
    """

    source: Array
    origin: tuple[int, ...]
    shape: Shape
    matrix: np.ndarray  # 3x4, from a voxel of `out` to one of the volume
    out: torch.Tensor
    linear: bool
    padding: int
    fill: np.ndarray
    tone: Tone | None


def folded(coordinates: Any, length: int, padding: int) -> Any:
    """Where in an axis of `length` the `coordinates`, an array or a tensor, are read."""
    if padding == MIRROR and length > 1:
        return length - 1 - abs(coordinates % (2 * length - 2) - (length - 1))
    if padding == SYMMETRIC:
        coordinates = length - 0.5 - abs((coordinates + 0.5) % (2 * length) - length)
    return coordinates.clip(0, length - 1)


def is_plain_picture(job: Job) -> bool:
    """Whether `out` is a single plane that shows all of `source`, as it is."""
    if job.shape[0] > 1 or job.tone is not None or job.source.shape != job.out.shape:
        return False
    x, y, z = job.origin
    return job.matrix.tolist() == [[1, 0, 0, x], [0, 1, 0, y], [0, 0, 1, z]]


def as_strides(job: Job) -> tuple[list[int], list[list[int]]] | None:
    """For a job that only copies from inside `source`: where it starts there, and how each axis of `out` moves."""
    if job.linear or (whole := as_whole_steps(job.matrix)) is None:
        return None
    bounds = zip(extent(whole, job.out.shape[1:]), job.origin, job.source.shape[1:])
    if not all(first <= low and high < first + length for (low, high), first, length in bounds):
        return None
    return (whole[:, 3] - job.origin).tolist(), whole[:, :3].T.tolist()
