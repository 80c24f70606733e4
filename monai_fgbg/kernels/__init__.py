"""Three implementations of a `Job`, and the choice between them."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Sequence

import torch

from .._core.arrays import copy_into
from .._core.compiled import is_on_plain_torch, numba_module
from .._core.doubts import warn, warn_once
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
        else:
            on_torch.run(_left_by_triton(own) if device.type == "cuda" else own)


def _run_on_host(jobs: Sequence[Job]) -> None:
    compiled = numba_module("on_numba")
    if compiled is None and not is_on_plain_torch() and any(job.linear for job in jobs):
        warn_once(run, "numba", "Warps run several times faster with Numba: install the extra monai_fgbg[numba].")
    suited = [compiled is not None and compiled.takes(job) for job in jobs]
    if any(suited):
        compiled.run(list(itertools.compress(jobs, suited)))
    on_torch.run([job for job, taken in zip(jobs, suited) if not taken])


def _left_by_triton(jobs: Sequence[Job]) -> Sequence[Job]:
    if _triton_failed:
        return jobs
    try:
        kernels = importlib.import_module(f"{__name__}.on_triton")
        if taken := list(filter(kernels.takes, jobs)):
            kernels.run(taken)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # it is absent, or it lacks its C compiler, or it does not know this GPU
        _triton_failed.append(error)
        warn(f"Patches are cut with plain torch, which is slower, because Triton failed: {error}", stacklevel=2)
        return jobs
    return list(itertools.filterfalse(kernels.takes, jobs))
