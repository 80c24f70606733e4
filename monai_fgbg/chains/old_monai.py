"""A step of MONAI 1.5 that cannot run beside other threads."""

from __future__ import annotations

from typing import Any

import monai
import monai.transforms as mt
import torch
from monai.data import MetaTensor
from torch.nn.functional import interpolate

from .._core.arrays import plain
from .generators import reachable


class RandSimulateLowResolution(mt.RandSimulateLowResolution):
    """MONAI 1.5 turns `track_meta` off for the whole process while it resizes, and two threads can leave it off."""

    def __call__(self, img: Any, randomize: bool = True) -> Any:
        if randomize:
            self.randomize()
        if not self._do_transform:
            return img
        voxels = torch.as_tensor(plain(img)).float()[None]
        size = voxels.shape[2:]
        coarse = interpolate(
            voxels, [round(n * self.zoom_factor) for n in size], mode=_mode(self.downsample_mode, size)
        )
        up = _mode(self.upsample_mode, size)
        blends = up.endswith(("linear", "cubic"))
        result = MetaTensor(interpolate(coarse, size, mode=up, align_corners=self.align_corners if blends else None)[0])
        return result.copy_meta_from(img)


def _mode(mode: Any, size: torch.Size) -> str:
    return ("linear", "bilinear", "trilinear")[len(size) - 1] if str(mode).endswith("linear") else str(mode)


def make_thread_safe(own_step: Any) -> Any:
    """`own_step`, which must be our own copy, with that class in place of MONAI's."""
    if monai.__version__.startswith("1.5"):
        for part in reachable(own_step):
            if type(part) is mt.RandSimulateLowResolution:
                part.__class__ = RandSimulateLowResolution
    return own_step
