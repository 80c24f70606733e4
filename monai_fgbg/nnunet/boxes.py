"""Where nnU-Net puts the box from which a patch is made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._core.warnings import warn_once
from .cases import PreprocessedCase
from .patches import Random


@dataclass(frozen=True)
class Boxes:
    """Draws the boxes that nnU-Net cuts from its cases.

    Sizes have three axes; a 2D patch is one plane. A box is larger than its patch, to leave room for a warp.
    """

    size: tuple[int, ...]
    patch_size: tuple[int, ...]
    forced_share: float
    forces_by_chance: bool
    # With an ignore label, the entry of a case that lists the voxels which have another. Before 2.6 it lacked the -1.
    annotated: tuple[int, ...] | None

    def forced(self, random: Random, count: int) -> np.ndarray:
        """Which samples must show foreground. The trainer has worked out the share of this rank."""
        if self.forces_by_chance:
            return random.random(count) < self.forced_share
        return np.arange(count) >= round(count * (1 - self.forced_share))

    def starts(self, random: Random, cases: Sequence[PreprocessedCase], forced: np.ndarray) -> np.ndarray:
        """A box may leave its volume by half of that room. One around a voxel is held back only at the low end."""
        shapes, size = np.array([case.shape for case in cases]), np.array(self.size)
        room = np.maximum(size - self.patch_size, size - shapes)
        lowest = -room // 2
        starts = random.integers(lowest, shapes - size - lowest, endpoint=True)
        centered = np.flatnonzero(forced | (self.annotated is not None))
        centers = starts + size // 2
        for at, (first, second) in zip(centered.tolist(), random.random((len(centered), 2)).tolist()):
            if choices := self._choices(cases[at], forced[at]):
                voxels = choices[int(first * len(choices))]
                centers[at] = voxels[int(second * len(voxels))]
        return np.asarray(np.maximum(centers - size // 2, lowest))

    def _choices(self, case: PreprocessedCase, is_forced: bool) -> list[np.ndarray]:
        keys = () if self.annotated is None else (self.annotated, self.annotated[1:])
        if is_forced and (classes := [own for name, own in case.classes.items() if name not in set(keys)]):
            return classes
        annotated = [case.classes[key] for key in keys if key in case.classes]
        if keys and not annotated:
            warn_once(self, "annotated", "A case has only the ignore label, so its patches teach nothing.")
        return annotated
