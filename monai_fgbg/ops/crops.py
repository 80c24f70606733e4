"""The random crop, whose drawing is left to one of our croppers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from ..transforms.cropper import Cropperd
from .op import Kind, Op


@dataclass(frozen=True, kw_only=True)
class Crop(Op):
    """The `cropper` is given a generator for each draw and is never changed, so all threads share it."""

    cropper: Cropperd
    label_key: Hashable | None = None
    image_key: Hashable | None = None
    weights_key: Hashable | None = None
    indexed: Cropperd | None = None  # the same with cached indices, for as long as no step has changed what it scans
    turns_indices: bool = False  # whether those list all their voxels, so that they also serve after a flip or a turn
    casts: tuple[tuple[str, Hashable, torch.dtype], ...] = ()  # since those were made: a step's name, a key, a dtype
    kind = Kind.MOVE

    @property
    def scanned(self) -> frozenset[Hashable]:
        return frozenset({self.label_key, self.image_key, self.weights_key} - {None})

    @property
    def draws_centers(self) -> bool:
        return self.label_key is not None or self.weights_key is not None

    @property
    def index_keys(self) -> tuple[Hashable, ...]:
        return (self.indexed or self.cropper)._consumed_keys()

    @property
    def scans_label(self) -> bool:
        return self.label_key is not None and not self.index_keys
