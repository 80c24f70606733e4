"""The `Backend` protocol, and the one place that picks a backend for some arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Protocol, cast

import numpy as np
import torch

from .._core.arrays import Array, numpy_if_on_host
from .._core.compiled import has_numba, import_kernels, is_compilable
from ..geometry.grid import Shape
from .backends.torch import TORCH
from .backends.triton import TRITON
from .backends.triton.validation import WRONG_VALUES, is_validated, usual_variants, verdicts
from .job import Job, PointOps, Taps
from .tasks import Combine, Numbers
from .transfers import is_on_host


class Backend(Protocol):
    """What fills patches. All backends give the same values, to float32 rounding.

    A block is channel-first with three spatial axes. On a GPU the work is only queued: it runs at the end of the
    enclosing `batched`, and until then only other work of the backend may use its results.
    """

    def run(self, jobs: Sequence[Job]) -> None:
        """Fill the result of each of `jobs`, none of which needs another."""

    def smooth(self, block: Array, weights: Sequence[np.ndarray], out: Array) -> None:
        """Filter the last axes of the contiguous float32 `block`, each with its `weights`. Outside there are zeros."""

    def resize(self, block: Array, taps: Sequence[Taps], mode: int, out: Array) -> None:
        """Resample the last axes of `block`, each by its `taps`."""

    def combine(self, task: Combine) -> None:
        """Change the result of `task` in place, voxel by voxel."""

    def measure(self, block: Array, groups: int, nonzero: bool, moments: bool, extremes: bool) -> Numbers:
        """The numbers of a `Reduction`, for 1 group or one for each channel. Those not asked for may be zeros."""

    def apply_point_ops(self, block: Array, point_ops: PointOps, out: torch.Tensor) -> None:
        """Write the contiguous float32 `block`, after `point_ops`, to `out`, which may be `block` itself."""

    def flip_each(self, batch: torch.Tensor, flips: np.ndarray, out: torch.Tensor) -> None:
        """Mirror each block of the contiguous `batch` on the axes that are True in its row of `flips`."""

    def warp(self, block: Array, matrix: np.ndarray, fill: int, votes: bool, out: Array) -> None:
        """Do the linear `Job` that reads all of `block`, beyond which is `fill`."""

    def normal(self, random: np.random.RandomState, mean: float, deviation: float, shape: Shape) -> np.ndarray:
        """``random.normal`` as float32, on the host."""

    def uniform(self, random: np.random.RandomState, low: float, high: float, shape: Shape, keep: bool) -> np.ndarray:
        """``random.uniform`` as float32, on the host. Without `keep`, it is enough that the generator moves on."""


def backend_for(out: Array, *inputs: Array) -> Backend:
    """Triton if `out` is on a GPU. On the host it is Numba, if that is installed and can read all these arrays."""
    if not is_on_host(out):
        return TRITON
    return host_backend() if all(map(is_compilable, map(numpy_if_on_host, (out, *inputs)))) else TORCH


def host_backend() -> Backend:
    """Numba, which this imports, or plain torch where that is not to be had."""
    return _numba() if has_numba() else TORCH


@cache
def _numba() -> Backend:
    return cast(Backend, import_kernels(f"{__package__}.backends.numba.backend"))


def kernels_in_use(device: torch.device) -> tuple[dict[str, str], dict[str, str]]:
    """For each kind of kernel on `device`, what does its work; and the faults of those that gave wrong values."""
    for variant in usual_variants() if device.type == "cuda" else ():
        is_validated(variant, device)
    found = {str(variant): fault for (variant, where), fault in verdicts.items() if where == device}
    in_use = {name: f"plain torch, because {fault}" if fault else "Triton" for name, fault in found.items()}
    on_host = "Numba" if has_numba() else "plain torch, since Numba is not installed or is turned off"
    return {"on the host": on_host} | in_use, {name: fault for name, fault in found.items() if fault == WRONG_VALUES}
