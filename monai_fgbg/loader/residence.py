"""Keeping the volumes of prepared cases on a GPU."""

from __future__ import annotations

import math

import torch

from ..cache.slides import is_slide
from ..chains.fused import Fused
from ..volumes.compacting import compacted, with_storage
from ..volumes.volume import Volume, volume_of_array
from .prepared import Prepared


def move_to_device(
    prepared: Prepared, cases: int, stage: object, device: torch.device, budget: float
) -> tuple[int, int]:
    """Move the volumes that `stage` cuts to `device`, until the `budget` in bytes is spent. Return cases and bytes."""
    if not isinstance(stage, Fused) or any(crop.scans_label for crop in stage.crops) or budget <= 0:
        return 0, 0
    weights = {crop.weights_key for crop in stage.crops}  # a draw from the device would wait
    keys = [key for key in stage.array_keys if key not in weights]
    used = 0
    for position in range(cases):
        sample, _ = prepared.open(position, stage.index_keys)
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
    return compacted(volume_of_array(voxels))._reader.tensor  # type: ignore[attr-defined, no-any-return]
