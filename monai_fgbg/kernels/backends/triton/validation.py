"""A kernel serves on a device only after it has given there, for a few small tasks, what plain torch gives."""

from __future__ import annotations

import importlib
import itertools
import threading
from collections.abc import Iterator

import numpy as np
import torch

from ...._core.compiled import on_plain_torch
from ...._core.startup import starting_up
from ...._core.warnings import log, warn
from ... import tasks
from ...job import IS_CLASS, Displacement, Job, PointOp, SamplingGrid
from ...tasks import AxisFilter, Combine, Reduction, Task, counted
from ...transfers import Download, uploaded
from ..torch import TORCH
from .launch_table import AFFINE, DISPLACED, DISPLACED_VOTE, GRID, MOVE, VOTES, Variant, launch, on_one_device

verdicts: dict[tuple[Variant, torch.device], str | None] = {}  # why the kernel is not used, or None if it is
WRONG_VALUES = "its kernel gave wrong values on a test input"
_lock = threading.Lock()  # the other threads wait for one, and do not all compile the same
_HOST, _SIZE = torch.device("cpu"), (3, 14, 15)  # more voxels than a block has


def usual_variants() -> list[Variant]:
    """Each kernel, for each of its paths, at the dtypes that scans and labels most often have."""
    floats, paths = torch.float32, (AFFINE, DISPLACED, GRID)
    return [
        *(Variant(Job, dtype, floats) for dtype in (floats, torch.uint8, torch.int16)),
        *(Variant(Job, floats, floats, path, linear) for path in paths for linear in (False, True)),
        *(Variant(Job, torch.int8, torch.int16, path, True) for path in VOTES),
        *(
            Variant(AxisFilter, floats, floats),
            Variant(Combine, floats, floats),
            Variant(Reduction, floats, torch.float64),
        ),
    ]


def is_validated(variant: Variant, device: torch.device) -> bool:
    """Whether the kernel for `variant` agrees with plain torch on `device`. The first call tries it."""
    if (variant, device) not in verdicts:
        with starting_up, _lock:
            if (variant, device) not in verdicts:
                _judge(variant, device)
    return verdicts[variant, device] is None


def _judge(variant: Variant, device: torch.device) -> None:
    which = "Patches are made"
    try:
        importlib.import_module(f"{__package__}.launcher")
        if not verdicts:
            log("monai_fgbg is compiling and checking its GPU kernels.")
        which = f"Each {variant} is made"
        fault = None if _agrees(variant, device) else WRONG_VALUES
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # it is absent, or it lacks its C compiler, or it does not know this GPU
        fault = f"Triton failed with {type(error).__name__}: {str(error).strip()[-300:]}"
    is_known = fault is None or (fault.startswith("Triton") and fault in verdicts.values())
    verdicts[variant, device] = fault
    if not is_known:
        warn(f"{which} on {device} with plain torch, which is slower, because {fault}. Run monai-fgbg selftest.")


def _agrees(variant: Variant, device: torch.device) -> bool:
    expected, found = list(trials(variant)), list(trials(variant))
    with on_plain_torch():
        TORCH.run(on_one_device(expected, _HOST))
    outs = uploaded([task.out for task in found], device)
    launch([(variant, on_one_device([task._replace(out=out) for task, out in zip(found, outs)], device))], device)
    results = [Download(out) for out in outs]
    tolerance = 1e-3 if variant.out in (torch.float32, torch.float64) else 0
    return all(
        torch.allclose(mine.result().double(), theirs.out.double(), tolerance / 10, tolerance)
        for mine, theirs in zip(results, expected)
    )


def trials(variant: Variant) -> Iterator[Task]:
    """Tasks on the host that take each branch of the kernel."""
    random = np.random.default_rng(0)

    def block(dtype: torch.dtype, size: tuple[int, ...] = _SIZE) -> torch.Tensor:
        return torch.from_numpy(random.integers(0, 2 if dtype is torch.bool else 9, (2, *size))).to(dtype)

    def fractions(*shape: int) -> np.ndarray:
        return random.random(shape, np.float32)

    source = block(variant.source)
    if variant.task is Job:
        for padding in range(1 if variant.path in VOTES else 5):
            yield _job(variant, source, block(variant.out), padding, fractions(3, *_SIZE))
    elif variant.task is Reduction:
        for groups, nonzero in itertools.product((1, 2), (False, True)):
            yield Reduction(source, torch.zeros(groups, 5, dtype=torch.float64, device=_HOST), nonzero)
    elif variant.task is AxisFilter:
        for axis, length in enumerate(_SIZE):
            yield AxisFilter(source, block(torch.float32), axis, fractions(5))
            yield AxisFilter(
                source, block(torch.float32), axis, fractions(length, 2), random.integers(0, length - 2, length)
            )
    else:
        tables = {tasks.PIECEWISE: [fractions(4)], tasks.BIAS: [fractions(*_SIZE[:2], 3), fractions(3, _SIZE[2])]}
        of_noise = counted(tuple(slice(1, 1 + n) for n in _SIZE), (20,) * 3, np.array([2**32 - 5, 7]), 1, 2)
        for kind in range(tasks.NOISE + 1):
            numbers = of_noise if kind == tasks.NOISE else (torch.from_numpy(np.array([0.5])), 2.0)
            yield Combine(kind, block(torch.float32) / 9 + 0.5, source, numbers, tables.get(kind, ()))


def _job(variant: Variant, source: torch.Tensor, out: torch.Tensor, padding: int, field: np.ndarray) -> Job:
    matrix = np.array([[0, 0, 1, -4], [0, -1, 0, 15], [2, 0, 0, 11]], np.float64)
    path: Displacement | SamplingGrid | None = None
    if variant.path != MOVE:
        matrix = np.array([[0.713, 0.119, -0.071, -0.331], [0.2, 1.137, 0.171, -1.913], [-0.3, 0.053, 1.213, -0.717]])
    if variant.path in (DISPLACED, DISPLACED_VOTE):
        path = Displacement(np.eye(4), matrix[:, :3], field, 1.0)
    elif variant.path == GRID:
        ticks = tuple(np.arange(length, dtype=np.float32) - (length - 1) / 2 for length in _SIZE)
        weights = matrix.astype(np.float32)
        path = SamplingGrid(np.eye(4), ticks, (2, 0, 1), weights, 2 / np.array(_SIZE), padding % 2 == 0, padding == 2)
    point_ops = [PointOp(code, torch.from_numpy(np.array([2.0, 3.0])), 7.0) for code in range(5)] if padding else []
    if not variant.linear and padding > 2:
        point_ops = [PointOp(IS_CLASS + 3 - padding, [2.0, 3.0])]
    point_ops = point_ops if variant.out is torch.float32 else []
    how = variant.linear, padding, np.array([1.0, 0]), tuple(point_ops), path, variant.path in VOTES
    return Job(source, (0, 0, 0), _SIZE, matrix, out, *how)
