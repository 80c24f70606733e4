"""Steps of a trainer that run as they are: on the host, one sample at a time."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..kernels.transfers import uploaded
from .patches import Patches, Random


class AsTheyAre:
    """Runs transforms of nnU-Net's that have no op, sample by sample.

    Each thread has its own copy of the `steps`. With a `prob`, only the samples for which they fire are touched.
    """

    def __init__(self, steps: Sequence[Any], prob: float | None = None) -> None:
        self.steps, self.prob, self._copies = steps, prob, threading.local()

    def __call__(self, patches: Patches, random: Random) -> Patches:
        count = len(patches.images)
        fired = np.ones(count, bool) if self.prob is None else random.random(count) < self.prob
        if not fired.any():
            return patches
        if not hasattr(self._copies, "steps"):
            self._copies.steps = copy.deepcopy(self.steps)
        samples: list[dict[str, Any]] = []
        for at, fires in enumerate(fired):
            labels = [own[at] for own in patches.labels] if isinstance(patches.labels, list) else patches.labels[at]
            sample = {"image": patches.images[at], "segmentation": labels}
            if fires:
                sample = {
                    key: [each.cpu() for each in own] if isinstance(own, list) else own.cpu()
                    for key, own in sample.items()
                }
            sample |= patches.extras[at] if patches.extras else {}
            for step in self._copies.steps if fires else ():
                sample = step(**sample)
            samples.append(sample)
        images, labels = ([sample.pop(key) for sample in samples] for key in ("image", "segmentation"))
        device = patches.images.device
        targets = (
            [_stacked(own, device) for own in zip(*labels)] if isinstance(labels[0], list) else _stacked(labels, device)
        )
        return Patches(_stacked(images, device).float(), targets, samples if any(samples) else ())


def _stacked(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.stack([each if each.device == device else uploaded([each], device)[0] for each in tensors])
