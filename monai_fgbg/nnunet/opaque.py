"""Steps of a trainer that run as they are: on the host, one sample at a time."""

from __future__ import annotations

import copy
import ctypes
import gc
import threading
import types
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..kernels.transfers import uploaded
from ..runtime.hidden_draws import GENERATORS
from .patches import Patches, Random

_NOT_COPIED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_SHARED = (*GENERATORS, type(threading.Lock()), type(threading.RLock()), ctypes.Array, ctypes._SimpleCData)


class AsTheyAre:
    """Runs transforms of nnU-Net's that have no op, sample by sample.

    With a `prob`, only the samples for which they fire are touched. No two threads run one copy of the `steps` at a
    time. Copies last through all epochs, and share the generators, so that no draw is repeated.
    """

    def __init__(self, steps: Sequence[Any], prob: float | None = None) -> None:
        self.steps, self.prob = steps, prob
        self._idle = deque[Sequence[Any]]()

    def __call__(self, patches: Patches, random: Random) -> Patches:
        count = len(patches.images)
        fired = np.ones(count, bool) if self.prob is None else random.random(count) < self.prob
        if not fired.any():
            return patches
        try:
            steps = self._idle.pop()
        except IndexError:
            steps = copy.deepcopy(self.steps, _shared_parts(self.steps))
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
            for step in steps if fires else ():
                sample = step(**sample)
            samples.append(sample)
        self._idle.append(steps)
        images, labels = ([sample.pop(key) for sample in samples] for key in ("image", "segmentation"))
        if isinstance(labels[0], list):
            targets: Any = [_stacked(own, patches.images) for own in zip(*labels)]
        else:
            targets = _stacked(labels, patches.images if isinstance(patches.labels, list) else patches.labels)
        return Patches(_stacked(images, patches.images).float(), targets, samples if any(samples) else ())


def _shared_parts(steps: Any) -> dict[int, Any]:
    """A memo for `deepcopy`, which keeps the generators and what nnU-Net's worker processes would share."""
    shared, seen, waiting = {}, set(), [steps]
    while waiting:
        if id(part := waiting.pop()) in seen or isinstance(part, _NOT_COPIED):
            continue
        seen.add(id(part))
        is_of_processes = any(kind.__module__.startswith("multiprocessing.") for kind in type(part).__mro__)
        if is_of_processes or isinstance(part, _SHARED) or (isinstance(part, torch.Tensor) and part.is_shared()):
            shared[id(part)] = part
        else:
            waiting += gc.get_referents(part)
    return shared


def _stacked(tensors: Sequence[torch.Tensor], batch: torch.Tensor) -> torch.Tensor:
    """`tensors` on the device of `batch`. It is `batch` itself if they are its samples, as after a step in place."""
    if all(
        mine.device == batch.device and mine.dtype == batch.dtype and mine.is_set_to(own)
        for mine, own in zip(tensors, batch)
    ):
        return batch
    return torch.stack([own if own.device == batch.device else uploaded([own], batch.device)[0] for own in tensors])
