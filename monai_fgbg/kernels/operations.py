"""What ops ask of the kernels. These take pictures and volumes, on any device, and hand them to their backend."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from .._core.arrays import Array, copy_into, numpy_if_on_host, slabs_of
from .._core.compiled import has_numba, import_kernels, is_on_plain_torch
from .._core.warnings import warn_once
from ..geometry.grid import Shape
from .backend import Backend, backend_for, host_backend
from .backends.torch import TORCH
from .backends.torch.point_ops import apply_point_ops as apply_in_torch
from .backends.triton import TRITON
from .backends.triton.queue import DeferredCheck as DeferredCheck
from .backends.triton.queue import batched as batched
from .backends.triton.queue import check_when_ready as check_when_ready
from .backends.triton.queue import deferred_checks as deferred_checks
from .job import Job, PointOps, Taps, plain_picture
from .tasks import COUNT, HIGH, LOW, MEAN, VARIANCE, Call, Combine, Derive, Formula, Numbers
from .transfers import is_on_host

_MANY_GROUPS = 16  # for more, a call of a kernel for each takes longer than NumPy
_MOST_WINDOW_VALUES = 1 << 24


def run_jobs(jobs: Sequence[Job]) -> None:
    """Fill the results of `jobs`: those on the host now, and those on a GPU at the end of `batched`.

    Sources on the host must be aligned, in its byte order, and not empty.
    """
    if not jobs:
        return
    # Plain crops of pictures are as fast without a kernel, and loading Numba takes 90 MB.
    pictures = list(itertools.takewhile(partial(operator.is_not, None), map(plain_picture, jobs)))
    if len(pictures) == len(jobs) and all(job.out.is_cpu for job in jobs):
        for job, picture in zip(jobs, pictures):
            copy_into(job.out, cast(Array, picture))
        return
    by_dtypes: dict[Hashable, list[Job]] = {}
    for job in jobs:
        by_dtypes.setdefault((job.source.dtype, job.out.dtype, job.out.is_cpu), []).append(job)
    by_backend: dict[Backend, list[Job]] = {}
    for alike in by_dtypes.values():
        by_backend.setdefault(backend_for(alike[0].out, alike[0].source), []).extend(alike)
    if any(job.linear for job in by_backend.get(TORCH, ())) and not (has_numba() or is_on_plain_torch()):
        warn_once(run_jobs, "numba", "Warps run several times faster with Numba: install the extra monai_fgbg[numba].")
    for backend, own in by_backend.items():
        backend.run(own)


def as_volumes(block: Array) -> Any:
    """`block` with three spatial axes, as NumPy where it is on the host. A picture is a volume of one plane."""
    block = numpy_if_on_host(block)
    return block if block.ndim == 4 else block[:, None]


def apply_point_ops(block: Array, point_ops: PointOps, out: torch.Tensor) -> None:
    """Write the contiguous float32 `block`, after `point_ops`, to `out`, which may be `block` itself."""
    backend_for(out, block).apply_point_ops(as_volumes(block), point_ops, out if out.ndim == 4 else out[:, None])


def after_point_ops(rows: np.ndarray, point_ops: PointOps) -> np.ndarray:
    """A few values, in a row for each channel, as float32 after `point_ops`. This needs no kernel."""
    return with_point_ops_in_torch(torch.tensor(rows, dtype=torch.float32, device="cpu"), point_ops).numpy()


def with_point_ops_in_torch(values: torch.Tensor, point_ops: PointOps) -> torch.Tensor:
    """A copy of the channel-first float32 `values` after `point_ops`. This needs no kernel."""
    apply_in_torch(result := values.clone(), point_ops)
    return result


def combine(kind: int, out: Array, *numbers: Any, source: Array | None = None, tables: Sequence[Array] = ()) -> None:
    """Change `out` in place, as the `Combine` with these fields says."""
    task = Combine(kind, as_volumes(out), None if source is None else as_volumes(source), numbers, tables)
    backend_for(task.out).combine(task)


def smooth(block: Array, weights: Sequence[np.ndarray], out: Array) -> None:
    """Filter each axis of the contiguous float32 `block` with its `weights`. Outside there are zeros."""
    block, out = as_volumes(block), as_volumes(out)
    backend_for(out, block).smooth(block, weights, out)


def resize(block: Array, taps: Sequence[Taps], mode: int, out: Array) -> None:
    """Resample each axis of `block` by its `taps`."""
    block, out = as_volumes(block), as_volumes(out)
    backend_for(out, block).resize(block, taps, mode, out)


def call(function: Callable[..., None], out: Array, *inputs: Array) -> None:
    """Have ``function(out, *inputs)`` change `out`: now and on NumPy arrays on the host, and in its turn on a GPU."""
    if not is_on_host(out):
        TRITON.run([Call(function, inputs, cast(torch.Tensor, out))])
        return
    with np.errstate(all="ignore"):  # as in torch
        function(*map(numpy_if_on_host, (out, *inputs)))


def computed(function: Callable[[Any], Array], values: Array, shape: Shape, dtype: torch.dtype | None = None) -> Array:
    """``function(values)``, which has this `shape` and `dtype`: now on the host, and in its turn on a GPU."""
    if is_on_host(values):
        return function(values)
    out = cast(torch.Tensor, values).new_empty(shape, dtype=dtype)
    call(lambda out, values: out.copy_(function(values)), out, values)
    return out


def median(block: Array, rank: int, out: Array) -> None:
    """Fill `out` with the value of this `rank`, from 0, in each window that fits into the larger `block`.

    NaN counts as the largest value.
    """
    block, out = as_volumes(block), as_volumes(out)
    if backend_for(out, block) in (TORCH, TRITON):
        call(partial(_median_in_torch, rank), out, block)
        return
    for channel, own in zip(block, out):
        import_kernels(f"{__package__}.backends.numba.medians").median(channel, rank, own)


def _median_in_torch(rank: int, out: Array, block: Array) -> None:
    windows, out = torch.as_tensor(block), torch.as_tensor(out)
    for axis in (1, 2, 3):
        windows = windows.unfold(axis, block.shape[axis] - out.shape[axis] + 1, 1)
    planes = max(_MOST_WINDOW_VALUES // windows[:, 0].numel(), 1)
    for slab, own in zip(windows.split(planes, 1), out.split(planes, 1)):
        own.copy_(slab.flatten(4).kthvalue(rank + 1).values)


def measured(
    block: Array, by_channel: bool = False, nonzero: bool = False, moments: bool = True, extremes: bool = True
) -> Numbers:
    """The numbers of a `Reduction` of `block`, on its device. Those that are not asked for may be zeros."""
    values, groups = as_volumes(block), len(block) if by_channel else 1
    if not math.prod(values.shape):
        return np.zeros((groups, HIGH + 1))
    if groups <= _MANY_GROUPS or nonzero or not isinstance(values, np.ndarray):
        return backend_for(values).measure(values, groups, nonzero, moments, extremes)
    found, rows = np.zeros((groups, HIGH + 1)), values.reshape(groups, -1)
    found[:, COUNT], found[:, LOW], found[:, HIGH] = rows.shape[1], rows.min(1), rows.max(1)
    if moments:
        found[:, MEAN], found[:, VARIANCE] = rows.mean(1, np.float64), rows.var(1, np.float64)
    return found


def derived(formula: Formula, count: int, *inputs: Numbers) -> Any:
    """The `count` results of `formula`, each with a number for each row of the `inputs`."""
    if isinstance(inputs[0], np.ndarray):
        with np.errstate(all="ignore"):
            return formula(np, *[each.T for each in inputs])
    TRITON.run([task := Derive(formula, inputs, inputs[0].new_empty((len(inputs[0]), count)))])
    return task.out.T


def as_float32(numbers: Any) -> Any:
    """Rounded to float32, and still float64."""
    return (
        numbers.astype(np.float32).astype(np.float64) if isinstance(numbers, np.ndarray) else numbers.float().double()
    )


def holds(block: Array, value: float) -> bool:
    """Whether some voxel is the float32 `value`."""
    return any(bool(operator.eq(own, np.float32(value)).any()) for own in slabs_of(numpy_if_on_host(block)))


_MIN_COMPILED = 1 << 14  # taking the state out of a generator costs as much as so many draws


def normal(random: np.random.RandomState, mean: float, deviation: float, shape: Shape) -> np.ndarray:
    """``random.normal`` as float32."""
    return (host_backend() if math.prod(shape) >= _MIN_COMPILED else TORCH).normal(random, mean, deviation, shape)


def uniform(random: np.random.RandomState, low: float, high: float, shape: Shape, keep: bool = True) -> np.ndarray:
    """``random.uniform`` as float32. Without `keep`, the generator only moves on."""
    return (host_backend() if math.prod(shape) >= _MIN_COMPILED else TORCH).uniform(random, low, high, shape, keep)
