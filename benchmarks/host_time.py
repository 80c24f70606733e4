"""The host's time for a batch on a GPU, without one.

Torch's meta device stands in for the GPU: its tensors have shapes and no memory. So all of our Python runs, with the
copies into staging memory and the table of each launch, and only the launches are left out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from monai.transforms import Compose

import monai_fgbg as ours
from monai_fgbg.kernels.backends.triton import launch_table, queue
from monai_fgbg.loader.gpu_cache import move_to_device
from monai_fgbg.loader.worker import BatchMaker

from .cases import Case
from .measure import Job

META = torch.device("meta")


@contextmanager
def without_launches() -> Iterator[None]:
    def address(tensor: torch.Tensor, real: Any = torch.Tensor.data_ptr) -> int:
        """Launches are ordered by the addresses that they use, and on the meta device each storage begins at 0."""
        return int(real(tensor) + (tensor.untyped_storage()._cdata % 2**28 << 32 if tensor.is_meta else 0))

    with ExitStack() as stack:
        stack.enter_context(patch.object(launch_table, "_triton", lambda: SimpleNamespace(launch=lambda *_: None)))
        stack.enter_context(patch.object(launch_table, "TORCH", SimpleNamespace(run=lambda _: None)))
        stack.enter_context(patch.object(torch.Tensor, "data_ptr", address))
        stack.enter_context(patch.object(torch.cuda, "device", nullcontext))
        stack.enter_context(patch.object(queue, "is_validated", lambda *_: True))
        stack.enter_context(patch("monai_fgbg.arrays.lazy_array.DEVICES", ("cpu", "meta")))
        yield


def batch_job(case: Case, steps: Any, device: torch.device, is_resident: bool, size: int = 1) -> Job:
    """Makes one batch of `size` times `case` on the calling thread, as a thread of the loader does."""
    loader = ours.PatchLoader([case], steps, progress=False)
    setup = replace(loader._batches.setup, device=device)
    if device == META:
        move_to_device(setup.prepared, setup.rest.transforms[0], META, 1e12 * is_resident)
    make, seeds = BatchMaker(setup, Compose()).make, itertools.count()
    return lambda: make([next(seeds)], [0] * size)
