"""A view: what one pass makes of its source. Merging a step into it changes only a few numbers."""

from __future__ import annotations

import operator
import threading
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch

from .._core.arrays import Array, plain, torch_dtype
from ..geometry.grid import Shape
from ..geometry.maps import identity_map, shift_map
from ..geometry.plan import Window
from ..kernels.job import BORDER, Displacement, PointOps, SamplingGrid
from ..volumes.sources import Source, spatial_shape
from ..volumes.volume import Volume

_START, _STOP = operator.attrgetter("start"), operator.attrgetter("stop")


class View(NamedTuple):
    """A patch that has not been made yet: `size` voxels of `source`, which `matrix` leads to, after `point_ops`.

    It copies where `linear` is None, and else interpolates. Beyond the source it follows `padding`.
    """

    source: Source | PassOutput
    matrix: np.ndarray  # from a voxel of the view to one of the source; never changed in place
    size: Shape
    channels: int
    dtype: torch.dtype
    linear: bool | None = None  # None until a warp asks for a mode
    padding: int = BORDER
    fill: Any = 0.0  # one number, or one per channel
    is_padded: bool = False  # by a pad, whose padding later warps then see instead of their own
    point_ops: PointOps = ()
    ops_before_fill: int = 0  # so many of them came before the padding, and so do not apply to it
    path: Displacement | SamplingGrid | None = None

    @property
    def shape(self) -> Shape:
        return (self.channels, *self.size)

    @property
    def source_size(self) -> Shape:
        if type(source := self.source) is Volume:
            return source._shape[1:]
        return source.size if isinstance(source, PassOutput) else spatial_shape(source, "input")

    @property
    def is_moved(self) -> bool:
        identity = identity_map(len(self.size))
        same = self.matrix is identity or self.matrix.tolist() == identity.tolist()
        return not same or self.path is not None or self.size != self.source_size

    def moved(self, matrix: np.ndarray, size: Shape) -> View:
        """After a step whose `matrix` leads from its result to its input."""
        path = self.path and self.path._replace(matrix=self.path.matrix @ matrix)
        return View(self.source, self.matrix @ matrix, size, *self[3:-1], path)

    def within(self, window: Window) -> View:
        starts = tuple(map(_START, window))
        size = tuple(map(operator.sub, map(_STOP, window), starts))
        return self if size == self.size else self.moved(shift_map(starts), size)

    def then(self, work: Pass) -> View:
        """All of what `work` makes of this view."""
        channels, size, dtype = work.output_spec(self)
        return View(PassOutput(self, work, size, dtype), identity_map(len(size)), size, channels, dtype)


def plain_view(source: Source) -> View:
    """The view that shows all of `source` as it is."""
    size = spatial_shape(source, "input")
    values = source if isinstance(source, Volume) else plain(source)
    return View(source, identity_map(len(size)), size, values.shape[0], torch_dtype(values.dtype))


def whole_view_of(view: View) -> View:
    """The view that shows all of the source of `view` as it is."""
    if not isinstance(source := view.source, PassOutput):
        return plain_view(source)
    return View(source, identity_map(len(source.size)), source.size, view.channels, source.dtype)


def whole(size: Shape) -> Window:
    """The window of all of a volume of `size`."""
    return tuple(map(slice, (0,) * len(size), size))


class Input(Protocol):
    """What a pass reads. Only the windows that it asks for are made."""

    @property
    def size(self) -> Shape: ...

    def values(self, window: Window) -> Array:
        """Only for reading, in any layout, and in any dtype that holds them."""

    def floats(self, window: Window, out: torch.Tensor | None = None) -> torch.Tensor:
        """In `out`, or else as contiguous float32 in memory of their own."""


class Block(NamedTuple):
    """Voxels, and `point_ops` that are still to be applied to them. Those join the pass that reads them."""

    block: Array
    point_ops: PointOps = ()


class Turn(NamedTuple):
    """For each axis of a result, the axis of the input that it runs along, and whether backwards."""

    axes: tuple[int, ...]
    flipped: tuple[bool, ...]


class Pass:
    """Work that no view can express. By default it gives float32 of the shape of its input, voxel by voxel."""

    needs_whole_input: ClassVar[bool] = False  # then it runs once, for the whole, however many patches read it

    @property
    def only_picks(self) -> bool:
        """Whether each voxel of its result is one of its input, or zero, and from the same place in all channels."""
        return False

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, given.size, torch.float32

    def needs(self, window: Window, size: Shape) -> Window:
        """The part of an input of `size` on which `window` of the result depends."""
        return whole(size) if self.needs_whole_input else window

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        """The `window` of the result. It may be written to `out`."""
        raise NotImplementedError

    def turned(self, turn: Turn, size: Shape) -> Pass | None:
        """One that gives the turned result from a turned input of `size`, so that the turn joins an earlier copy."""
        return None


@dataclass(frozen=True)
class FusionBarrier(Pass):
    """A pass that gives its input as it is. To later steps, the edges of that input are the edges of the volume."""

    only_picks = True

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, given.size, given.dtype

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return Block(given.values(window) if out is None else given.floats(window, out))

    def turned(self, turn: Turn, size: Shape) -> Pass:
        return self


@dataclass(eq=False)
class PassOutput:
    """What `work` makes of `given`, as the source of later views."""

    given: View
    work: Pass
    size: Shape
    dtype: torch.dtype
    kept: dict[torch.device, Block] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


def origin_of(view: View) -> Source:
    """The array or Volume at the bottom of all passes."""
    source = view.source
    return origin_of(source.given) if isinstance(source, PassOutput) else source
