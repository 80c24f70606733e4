"""Three implementations of a `Job`, and the choice between them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from .._core.arrays import copy_into
from .._core.compiled import is_on_plain_torch, numba_module
from .._core.doubts import warn_once
from . import on_torch
from .job import Job, is_plain_picture
from .queue import submit


def run(jobs: Sequence[Job]) -> None:
    """Those on the host run now, and those on a GPU at the end of `queue.batched`."""
    on_host = []
    for job in jobs:
        if not job.out.is_cpu:
            submit(job)
        elif is_plain_picture(job):  # as fast as a kernel, and loading Numba takes 90 MB
            copy_into(job.out, job.source)
        else:
            on_host.append(job)
    if on_host:
        _run_on_host(on_host)


def _run_on_host(jobs: Sequence[Job]) -> None:
    compiled = numba_module("on_numba")
    if compiled is None and not is_on_plain_torch() and any(job.linear for job in jobs):
        warn_once(run, "numba", "Warps run several times faster with Numba: install the extra monai_fgbg[numba].")
    suited = [compiled is not None and compiled.takes(job) for job in jobs]
    if any(suited):
        compiled.run(list(itertools.compress(jobs, suited)))
    on_torch.run([job for job, taken in zip(jobs, suited) if not taken])
