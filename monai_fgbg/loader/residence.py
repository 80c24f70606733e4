"""Keeping the volumes of prepared cases on a GPU."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..cache.slides import is_slide
from ..chains.fused import Fused
from ..chains.indexing import scans_at_each_call
from ..volumes.compacting import compacted, with_storage
from ..volumes.volume import Volume
from .prepared import Prepared


def move_to_device(prepared: Prepared, cases: int, stage: Any, device: torch.device, budget: float) -> tuple[int, int]:
    """Move the volumes that `stage` cuts to `device`, until the `budget` in bytes is spent. Return cases and bytes."""
    cropper = getattr(stage, "cropper", None)
    if not isinstance(stage, Fused) or scans_at_each_call(cropper) or budget <= 0:
        return 0, 0
    keys = [key for key in stage.keys if key != getattr(cropper, "w_key", None)]  # a draw from the device would wait
    used = 0
    for position in range(cases):
        sample, _ = prepared.open(position, stage._consumed_keys())
        if not isinstance(sample, dict):
            return position, used
        volumes = {
            key: volume
            for key in keys
            if isinstance(volume := sample.get(key), Volume)
            and volume.device.type == "cpu"
            and not is_slide(volume, sample)
        }
        if used + sum(math.prod(volume.shape) for volume in volumes.values()) > budget:  # not even as bytes
            return position, used
        narrow = {key: _narrowest(volume) for key, volume in volumes.items()}
        if used + (size := sum(voxels.nbytes for voxels in narrow.values())) > budget:
            return position, used
        used += size
        prepared.replace(
            position, {key: with_storage(volumes[key], voxels.to(device)) for key, voxels in narrow.items()}
        )
    return cases, used


def _narrowest(volume: Volume) -> torch.Tensor:
    (voxels,) = volume._read([tuple(slice(0, length) for length in volume.shape[1:])])
    return compacted(Volume(voxels))._reader.tensor  # type: ignore[attr-defined]
