"""Keeping the volumes of prepared cases on a GPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._core.names import root_cause
from .._core.warnings import log
from ..arrays.views import whole
from ..cache.slides import is_slide
from ..runtime.fused import Fused
from ..volumes.narrow_dtypes import for_a_gpu, with_storage
from ..volumes.volume import Volume, volume_of_array
from .devices import on_device
from .gpu import HOST, cuda_tensors
from .prepared import PreparedCases

_taken: WeakKeyDictionary[PreparedCases, tuple[torch.device, int]] = WeakKeyDictionary()  # by each loader that is alive


def default_budget(device: torch.device, taken: int = 0) -> float:
    """The bytes that one more loader may take: all loaders together leave nine tenths of `device` to the network."""
    free, total = torch.cuda.mem_get_info(device)
    return float(min(total / 10 - taken - sum(size for own, size in _taken.values() if own == device), free / 2))


def move_to_device(prepared: PreparedCases, stage: object, device: torch.device, budget: float | None) -> list[str]:
    """Move the volumes that `stage` cuts to `device`, until the `budget` in bytes is spent. Say what is where.

    Those that stay in the host's memory get the dtype in which their boxes are smallest. Those that are there already
    count towards the budget.
    """
    _taken.pop(prepared, None)
    kept, moved, taken = prepared.held, 0, prepared.bytes_on_gpus
    left = default_budget(device, taken) if budget is None else budget - taken
    counts, sizes = Counter[torch.device](), Counter[torch.device]()
    keys, unread = _cut_by(stage), (*stage.array_keys, *stage.index_keys) if isinstance(stage, Fused) else ()
    for position in kept if unread else ():
        sample, _ = prepared.open(position, unread)
        volumes = {key: sample[key] for key in keys if isinstance(sample, dict) and _may_move(sample.get(key), sample)}
        narrow = {key: for_a_gpu(volume) for key, volume in volumes.items()}
        if sum(math.prod(volume.shape) for volume in volumes.values()) <= left:  # as bytes, at least
            voxels = {key: _narrowest(volume) for key, volume in volumes.items()}
            if (left := left - (size := sum(each.nbytes for each in voxels.values()))) >= 0:
                moved, taken = moved + bool(size), taken + size
                narrow = {key: with_storage(volumes[key], each.to(device)) for key, each in voxels.items()}
        if changed := {key: volume for key, volume in narrow.items() if volume is not volumes[key]}:
            prepared.replace(position, changed)
        held = [*cuda_tensors([sample, changed])]
        counts.update({tensor.device for tensor in held})
        for tensor in held:
            sizes[tensor.device] += tensor.nbytes
    _taken[prepared], prepared.are_new = (device, taken), False
    if moved and budget is None:
        what = f"{moved:,} of {len(kept):,} cases on {device}, in {taken / 1e6:,.1f} MB"
        log(f"monai_fgbg keeps {what}. PatchLoader(gpu_memory=0) leaves that to the network.")
    return [f"The volumes of {count:,} are on {own} ({sizes[own] / 1e6:,.1f} MB)." for own, count in counts.items()]


def on_the_host(prepared: PreparedCases, position: int, sample: Any, for_good: bool) -> Any:
    """The `sample` that `prepared` has opened, with nothing on a GPU. Its Volumes may stay on the host `for_good`."""
    if not isinstance(sample, dict):
        return on_device(sample, HOST)
    held = {key: [*cuda_tensors(value)] for key, value in sample.items() if isinstance(value, Volume)}
    volumes = {key: with_storage(sample[key], tensors[0].cpu()) for key, tensors in held.items() if tensors}
    if volumes and for_good:
        prepared.replace(position, volumes)
        _taken.pop(prepared, None)
    return on_device(sample | volumes, HOST)


def _may_move(value: object, sample: dict[Hashable, object]) -> bool:
    return isinstance(value, Volume) and not [*cuda_tensors(value)] and not is_slide(value, sample)


def _cut_by(stage: object) -> Sequence[Hashable]:
    """Without what a cropper may scan for its centers, since a draw from the device would wait for it."""
    if not isinstance(stage, Fused):
        return ()
    scanned = {key for crop in stage.crops if not crop.given_index_keys for key in crop.scanned}
    return [key for key in stage.array_keys if key not in scanned]


def _narrowest(volume: Volume) -> torch.Tensor:
    voxels = volume._view(whole(volume.shape[1:]))
    return for_a_gpu(volume_of_array(voxels))._reader.tensor.contiguous()  # type: ignore[attr-defined, no-any-return]


@contextmanager
def naming_gpu_memory() -> Iterator[None]:
    """A context that adds the way out, a smaller `gpu_memory`, to an error for want of GPU memory."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(root_cause(error), torch.cuda.OutOfMemoryError):
            raise
        raise torch.cuda.OutOfMemoryError(
            "The loader ran out of GPU memory. Give it a smaller gpu_memory, or 0 to keep all cases on the host, "
            f"or fewer num_threads, each of which works on a batch of its own. {root_cause(error)}"
        ) from error
