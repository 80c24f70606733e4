"""Keeping the volumes of prepared cases on a GPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch

from .._core.naming import root_cause
from ..cache.slides import is_slide
from ..chains.fused import Fused
from ..patches.views import whole
from ..volumes.compacting import for_a_gpu, with_storage
from ..volumes.volume import Volume, volume_of_array
from .moving import cuda_tensors
from .prepared import Prepared


def move_to_device(
    prepared: Prepared, kept: Sequence[int], stage: object, device: torch.device, budget: float
) -> list[str]:
    """Move the volumes that `stage` cuts to `device`, until the `budget` in bytes is spent. Say what is where.

    Those that stay in the host's memory get the dtype in which their boxes are smallest.
    """
    counts, sizes = Counter[torch.device](), Counter[torch.device]()
    keys, unread = _cut_by(stage), (*stage.array_keys, *stage.index_keys) if isinstance(stage, Fused) else ()
    for position in kept if unread else ():
        sample, _ = prepared.open(position, unread)
        volumes = {key: sample[key] for key in keys if isinstance(sample, dict) and _may_move(sample.get(key), sample)}
        narrow = {key: for_a_gpu(volume) for key, volume in volumes.items()}
        if sum(math.prod(volume.shape) for volume in volumes.values()) <= budget:  # as bytes, at least
            voxels = {key: _narrowest(volume) for key, volume in volumes.items()}
            if (budget := budget - sum(each.nbytes for each in voxels.values())) >= 0:
                narrow = {key: with_storage(volumes[key], each.to(device)) for key, each in voxels.items()}
        if changed := {key: volume for key, volume in narrow.items() if volume is not volumes[key]}:
            prepared.replace(position, changed)
        held = [*cuda_tensors([sample, changed])]
        counts.update({tensor.device for tensor in held})
        for tensor in held:
            sizes[tensor.device] += tensor.nbytes
    return [f"The volumes of {count:,} are on {own} ({sizes[own] / 1e6:,.1f} MB)." for own, count in counts.items()]


def _may_move(value: object, sample: dict[Hashable, object]) -> bool:
    return isinstance(value, Volume) and not [*cuda_tensors(value)] and not is_slide(value, sample)


def _cut_by(stage: object) -> Sequence[Hashable]:
    """Without what a cropper may scan for its centers, since a draw from the device would wait for it."""
    if not isinstance(stage, Fused):
        return ()
    scanned = {key for crop in stage.crops if crop.indexed or not crop.index_keys for key in crop.scanned}
    return [key for key in stage.array_keys if key not in scanned]


def _narrowest(volume: Volume) -> torch.Tensor:
    voxels = volume._view(whole(volume.shape[1:]))
    return for_a_gpu(volume_of_array(voxels))._reader.tensor.contiguous()  # type: ignore[attr-defined, no-any-return]


@contextmanager
def naming_gpu_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(root_cause(error), torch.cuda.OutOfMemoryError):
            raise
        raise torch.cuda.OutOfMemoryError(
            "The loader ran out of GPU memory. Give it a smaller gpu_memory, or 0 to keep all cases on the host, "
            f"or fewer num_threads, each of which works on a batch of its own. {root_cause(error)}"
        ) from error
