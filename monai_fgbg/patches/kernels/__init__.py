"""Three implementations of a `Job`, and the choice between them."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..._core.arrays import copy_into
from ..._core.compiled import has_numba
from ..._core.doubts import warn, warn_once
from . import on_torch
from .job import Job, is_plain_picture

_triton_failed: list[BaseException] = []


def run(jobs: Sequence[Job]) -> None:
    by_device: dict[torch.device, list[Job]] = {}
    for job in jobs:
        if job.out.is_cpu and is_plain_picture(job):  # as fast as a kernel, and loading Numba takes 90 MB
            copy_into(job.out, job.source)
        else:
            by_device.setdefault(job.out.device, []).append(job)
    for device, own in by_device.items():
        if device.type == "cpu":
            _run_on_host(own)
        elif not (device.type == "cuda" and _ran_on_triton(own)):
            on_torch.run(own)


def numba_kernels() -> Any:
    """The module, or None where Numba is not installed."""
    return importlib.import_module(f"{__name__}.on_numba") if has_numba() else None


def _run_on_host(jobs: Sequence[Job]) -> None:
    compiled = numba_kernels()
    if compiled is None and any(job.linear for job in jobs):
        warn_once(run, "numba", "Warps run several times faster with Numba: install the extra monai_fgbg[numba].")
    suited = [compiled is not None and compiled.takes(job) for job in jobs]
    if any(suited):
        compiled.run(list(itertools.compress(jobs, suited)))
    on_torch.run([job for job, taken in zip(jobs, suited) if not taken])


def _ran_on_triton(jobs: Sequence[Job]) -> bool:
    if _triton_failed:
        return False
    try:
        kernels = importlib.import_module(f"{__name__}.on_triton")
        if not all(map(kernels.takes, jobs)):
            return False
        kernels.run(jobs)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # it is absent, or it lacks its C compiler, or it does not know this GPU
        _triton_failed.append(error)
        warn(f"Patches are cut with plain torch, which is slower, because Triton failed: {error}", stacklevel=2)
        return False
    return True
