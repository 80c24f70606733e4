"""A batch on its way through the steps. Each step draws for all samples at once, since a 2D batch has hundreds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

Random = np.random.Generator


class Patches(NamedTuple):
    """Contiguous tensors with an axis of samples and one of channels, which a step may change in place."""

    images: torch.Tensor
    labels: Any  # a tensor, or a list of them for deep supervision
    extras: Sequence[dict[str, Any]] = ()  # for each sample, the further keys that a step of the trainer has added


class BatchStep(Protocol):
    """A step that draws from `random` for all samples of a batch at once, and returns the changed `patches`."""

    def __call__(self, patches: Patches, random: Random) -> Patches: ...


class Amount(NamedTuple):
    """A uniform range. If it `parts_at_one`, half of the draws lie below 1, as far as the range has such values."""

    low: float
    high: float
    parts_at_one: bool = False

    def draw(self, random: Random, *shape: int) -> np.ndarray:
        if not self.parts_at_one:
            return random.uniform(self.low, self.high, shape)
        is_below = (random.random(shape) < 0.5) & (self.low < 1)
        low, high = np.where(is_below, self.low, max(self.low, 1)), np.where(is_below, 1, self.high)
        return np.asarray(low + (high - low) * random.random(shape))
