"""Passes that give each voxel from that voxel alone. Moves commute with them, so they can run on a table of values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from .._core.arrays import as_tensor_for_reading, plain
from .._core.names import digits
from ..geometry.grid import Shape
from ..geometry.plan import Window
from ..kernels.coded import Coded, decoded
from ..kernels.job import IS_CLASS, PointOp
from ..kernels.operations import check_when_ready, computed, measured, with_point_ops_in_torch
from ..kernels.tasks import LOW
from .actions import source_dtype
from .renderer import shows_a_box
from .views import Block, FusionBarrier, Input, Pass, PassOutput, Turn, View, plain_view

Change = Callable[[torch.Tensor], torch.Tensor]  # of channel-first values, which it must not write to


@dataclass(frozen=True)
class Mapped(Pass):
    """Any `change` of values of the dtype that it `takes`, whose result has so many `channels` and this `dtype`.

    Unless it `mixes_channels`, each channel of the result depends on only one of its input.
    """

    change: Change
    takes: torch.dtype
    channels: int
    dtype: torch.dtype
    mixes_channels: bool = False

    def __call__(self, values: np.ndarray | torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = plain(self.change(as_tensor_for_reading(values).to(self.takes)))
        return result.to(self.dtype)

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return self.channels, given.size, self.dtype

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        values = given.values(window)
        return Block(computed(self, values, (self.channels, *values.shape[1:]), self.dtype))

    def turned(self, turn: Turn, size: Shape) -> Pass:
        return self


@dataclass(frozen=True, eq=False)
class Lookup(Pass):
    """Gives the values for which the codes of its input stand in the `table` of a `Coded` volume."""

    table: np.ndarray

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return max(given.channels, len(self.table)), given.size, torch.from_numpy(self.table).dtype

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return Block(decoded(Coded(np.asarray(given.values(window)), self.table)))


@dataclass(frozen=True)
class OneHot(Pass):
    """Turns one channel of class numbers into one channel for each of so many `classes`."""

    classes: int

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return self.classes, given.size, torch.float32

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        labels = given.values(window)
        check_when_ready(measured(labels, moments=False), lambda found: self.require_classes(*found[0, LOW:].tolist()))
        shape = (self.classes, *labels.shape[1:])
        repeated = np.broadcast_to(labels, shape) if isinstance(labels, np.ndarray) else labels.expand(shape)
        return Block(repeated, (PointOp(IS_CLASS, np.arange(self.classes)),))

    def require_classes(self, *extremes: float) -> None:
        """Raise a ValueError unless a label with these `extremes` can be encoded."""
        for extreme in extremes:
            if not -1 < extreme < self.classes:
                raise ValueError(f"to_onehot={self.classes} has no class for the label value {digits(extreme)}.")

    def turned(self, turn: Turn, size: Shape) -> Pass:
        return self


def view_of_coded(coded: Coded) -> View:
    """The view that shows the values of `coded`."""
    return plain_view(coded.voxels) if coded.table is None else plain_view(coded.voxels).then(Lookup(coded.table))


def without_changes(view: View) -> tuple[View, list[Mapped]]:
    """A view and the changes of its values that make `view`. The moves of `view` come before those changes."""
    changes: list[Mapped] = []
    while shows_a_box(view):
        source, dtype = view.source, source_dtype(view)
        if view.point_ops:
            change = partial(with_point_ops_in_torch, point_ops=view.point_ops)
            changes.insert(0, Mapped(change, torch.float32, view.channels, view.dtype))
        elif view.dtype is not dtype:
            changes.insert(0, Mapped(_unchanged, view.dtype, view.channels, view.dtype))
        if not (isinstance(source, PassOutput) and isinstance(source.work, (Mapped, FusionBarrier))):
            return View(source, view.matrix, view.size, view.channels, dtype), changes
        if isinstance(source.work, Mapped):
            changes.insert(0, source.work)
        view = source.given.moved(view.matrix, view.size)
    return view, changes


def _unchanged(values: torch.Tensor) -> torch.Tensor:
    return values
