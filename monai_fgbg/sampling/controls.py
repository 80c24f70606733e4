"""What a sampler is asked for: how many patches, how large, and the options that change how they are placed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._core.checks import number
from ..geometry.grid import Shape


@dataclass(frozen=True)
class Controls:
    """The options that steer where a cropper places patches. With all at their defaults, draws are MONAI's."""

    padded: bool = False
    keep_center: bool = False
    jitter: float = 0.0
    exact_ratio: bool = False
    uniform: float = 0.0
    on_empty: str = "raise"
    aimed: bool = False  # the loader has chosen the group, so a case that lacks the other is no surprise

    def __post_init__(self) -> None:
        number(self.jitter, "jitter", 0, 1)
        number(self.uniform, "uniform")
        if self.on_empty not in ("raise", "uniform"):
            raise ValueError(f"on_empty must be 'raise' or 'uniform', got {self.on_empty!r}.")

    def uniform_share(self, other_weights: float) -> float:
        """The share of patches that are placed anywhere."""
        return self.uniform / (self.uniform + other_weights) if self.uniform else 0.0


NO_CONTROLS = Controls()


class MovedGrid(NamedTuple):
    """A grid of `size` that earlier steps make of the indexed one. `matrix` leads from voxels of that to its own."""

    matrix: np.ndarray
    size: Shape


class DrawOptions(NamedTuple):
    """A generator and settings for one draw, in the place of a cropper's own."""

    random: np.random.RandomState | None = None
    aim: tuple[int, int] | None = None  # the group that all patches come from, and their number
    single_voxels: bool = False  # the caller places the patches around them
    moved_by: MovedGrid | None = None  # the patches are cut from this grid, around voxels of the indexed one


DEFAULT_DRAW = DrawOptions()


class Request(NamedTuple):
    """So many `patches` of `size` from a source of `shape`."""

    shape: Shape
    size: Shape
    patches: int
    allow_smaller: bool = False
    controls: Controls = NO_CONTROLS
