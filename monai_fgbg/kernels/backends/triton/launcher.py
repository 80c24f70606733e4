"""One launch of a Triton kernel, over blocks of voxels and rows of the table."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import triton

from ...job import Job
from ...tasks import AxisFilter, Reduction
from .jobs import job_kernel, vote_kernel
from .launch_table import DISPLACED_VOTE, VOTES, Variant
from .passes import combine_kernel, mix_kernel, sum_kernel, summary_kernel

BLOCK = 512
VOTE_BLOCK = 128  # one voxel for each thread
PARTS = 64
MAX_ROWS = 65535  # of the second axis of a launch


@cache
def _like(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An argument that gives its type to pointers. It is never read."""
    return torch.empty(1, dtype=torch.uint8 if dtype is torch.bool else dtype, device=device)


def launch(variant: Variant, table: torch.Tensor, first: int, count: int, voxels: int) -> None:
    """Run `count` rows from the `first`, of which none has more `voxels`."""
    sources, outs, floats = (_like(dtype, table.device) for dtype in (variant.source, variant.out, torch.float32))
    for start in range(first, first + count, MAX_ROWS):
        rows = min(first + count - start, MAX_ROWS)
        grid, given = (triton.cdiv(voxels, BLOCK), rows), (table, start, sources)
        if variant.path in VOTES:
            grid, bends = (triton.cdiv(voxels, VOTE_BLOCK), rows), variant.path == DISPLACED_VOTE
            _start(vote_kernel, grid, *given, outs, floats, BENDS=bends, BLOCK=VOTE_BLOCK)
        elif variant.task is Job:
            settings = {"PATH": variant.path, "LINEAR": variant.linear, "TO_BOOL": variant.out is torch.bool}
            _start(job_kernel, grid, *given, outs, floats, **settings, BLOCK=BLOCK)
        elif variant.task is Reduction:
            sums = torch.empty(rows, 6, PARTS, dtype=torch.float64, device=table.device)
            _start(sum_kernel, (PARTS, rows), *given, sums, PARTS=PARTS, BLOCK=BLOCK)
            _start(summary_kernel, (1, rows), *given, sums, PARTS=PARTS)
        else:
            _start(mix_kernel if variant.task is AxisFilter else combine_kernel, grid, *given, floats, BLOCK=BLOCK)


def _start(kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
    """A fused multiply and add would round some coordinates to another voxel than the CPU takes."""
    kernel[grid](*arguments, **constants, enable_fp_fusion=False)
