"""`Scores`, which stands for a MetaTensor between two folded steps of post-processing, and making it slab by slab."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta

from .._core.arrays import numpy_dtype, plain
from .._core.checks import require
from .._core.interop import meta_state, with_meta_state
from ..arrays.actions import Action, Cast, Move, Warp, merged
from ..arrays.lazy_array import why_not_lazy
from ..arrays.renderer import render
from ..arrays.views import Block, Input, Pass, View, plain_view, whole
from ..geometry.grid import Shape
from ..geometry.plan import Window
from ..preparation import scan as scans
from ..preparation.sampling_grid import Sampling, sampled_window

SLAB_VALUES = {"cpu": 1 << 21, "cuda": 1 << 25}  # the first stays in the cache, and the second fills a GPU
_LOWEST_LOGIT = -1e4  # its sigmoid is exactly 0, and float16 holds it


@dataclass(frozen=True)
class Activation(Pass):
    """A softmax over the channels, or else a sigmoid. As in MONAI, it works in float32 and rounds back to `dtype`."""

    is_softmax: bool
    dtype: torch.dtype

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return (values.float().softmax(0) if self.is_softmax else values.float().sigmoid()).to(self.dtype)

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        return Block(self(given.floats(window)).float())


@dataclass(frozen=True, eq=False)
class Nearest(Pass):
    """Nearest neighbor with torch's own ties. It reads `values`, which `view_of` sets to all of its input."""

    sampling: Sampling
    values: torch.Tensor | None = None

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, self.sampling.size, torch.float32

    def needs(self, window: Window, size: Shape) -> Window:
        return whole(size)

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        assert self.values is not None
        return Block(sampled_window(self.values, self.sampling, window))


class Unseen(NamedTuple):
    """The `mask` of the voxels that the network never saw. If it `has_background`, the first class wins there."""

    mask: torch.Tensor
    has_background: bool

    def filled(self, logits: torch.Tensor, planes: slice) -> torch.Tensor:
        """A copy of the `logits` of these `planes`, which any activation and threshold make background where unseen."""
        mask = self.mask[planes].to(logits.device)
        result = logits.masked_fill(mask, _LOWEST_LOGIT)
        if self.has_background:
            result[0].masked_fill_(mask, 0)
        return result


class Scores(NamedTuple):
    """`source` after the activations `before`, the `spatial` actions and the activations `after`, on `device`.

    `header` has the metadata, the dtype and the spatial shape of that result, but no channel.
    """

    header: MetaTensor
    source: torch.Tensor
    device: torch.device
    before: tuple[Activation, ...] = ()
    spatial: tuple[Action, ...] = ()
    after: tuple[Activation, ...] = ()
    unseen: Unseen | None = None  # after the spatial actions

    def stand_in(self) -> MetaTensor:
        """A MetaTensor like `header`, for a step of MONAI to write its metadata on."""
        return with_meta_state(plain(self.header), dict(meta_state(self.header)))


def scores_of(value: Any) -> Scores:
    """`value` as `Scores` that share its memory. If it cannot be that, an `UnsupportedError` says why."""
    if isinstance(value, Scores):
        return value
    require(type(value) in (torch.Tensor, MetaTensor), "its input is not a tensor")
    require(not getattr(value, "is_batch", False), "its input is a whole batch")
    require(not (reason := why_not_lazy(value)), str(reason))
    require(value.numel() >= scans.SMALLEST, "its input is small")
    empty = torch.empty(0, *value.shape[1:], dtype=value.dtype, device="cpu")
    header = with_meta_state(empty, dict(meta_state(value))) if type(value) is MetaTensor else MetaTensor(empty)
    return Scores(header, plain(value), value.device)


def activated(values: torch.Tensor, activations: Sequence[Activation]) -> torch.Tensor:
    """`values` after each of `activations`."""
    return reduce(lambda result, activation: activation(result), activations, values)


def view_of(scores: Scores) -> View:
    """The view of `scores` after its spatial actions."""
    if scores.source.is_cpu:
        view = reduce(View.then, scores.before, plain_view(scores.source))
    else:  # on a GPU the passes of a view are only queued, so torch cannot work on what they give
        view = plain_view(activated(scores.source, scores.before))
    for action in scores.spatial:
        if isinstance(action, Nearest):
            is_as_given = view.source is scores.source and not view.is_moved
            action = Nearest(action.sampling, scores.source if is_as_given else render([view])[0])
        elif not isinstance(action, (Move, Warp)):
            view = merged(view, Cast(torch.float32))
        view = merged(view, action)
    return view


def slab_windows(view: View, device: torch.device, scale: int = 1) -> list[Window]:
    """Windows that cover `view` along its first axis, each `scale` times the size that suits `device`."""
    planes = max(scale * SLAB_VALUES[device.type] // (view.channels * math.prod(view.size[1:])), 1)
    return [(slice(at, min(at + planes, view.size[0])), *whole(view.size[1:])) for at in range(0, view.size[0], planes)]


def slabs(scores: Scores) -> Iterator[tuple[slice, torch.Tensor]]:
    """All values of `scores`, a few planes at a time, on the device of its source. They are only for reading."""
    view = view_of(scores)
    for window in slab_windows(view, scores.source.device):
        is_plain = not (scores.before or scores.spatial)
        values = scores.source[:, window[0]] if is_plain else render([view.within(window)])[0]
        values = values if scores.unseen is None else scores.unseen.filled(values, window[0])
        yield window[0], activated(values, scores.after)


def new_tensor(shape: Shape, dtype: torch.dtype, device: torch.device, zeroed: bool = False) -> torch.Tensor:
    """Memory for a result. NumPy asks for huge pages, which take far less time to touch, and gets zeros for free."""
    if device.type == "cpu" and dtype is not torch.bfloat16:
        return torch.from_numpy((np.zeros if zeroed else np.empty)(shape, numpy_dtype(dtype)))
    return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=device)


def written(
    scores: Scores, channels: int, dtype: torch.dtype, change: Callable[[torch.Tensor], torch.Tensor] = lambda own: own
) -> torch.Tensor:
    """A tensor with the metadata of `scores` and so many `channels`, which holds a `change` of each slab."""
    out = new_tensor((channels, *scores.header.shape[1:]), dtype, scores.device)
    for planes, values in slabs(scores):
        out[:, planes] = change(values)
    return _with_metadata(out, scores)


def one_hot(labels: Scores, classes: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor with the metadata of `labels` and a channel for each class. Only its ones are written."""
    out = new_tensor((classes, *labels.header.shape[1:]), dtype, labels.device, zeroed=True)
    for planes, values in slabs(labels):
        low, high = torch.stack(values.aminmax()).tolist()
        require(low > -1 and high < classes, "its input has values that are no class")
        out[:, planes].scatter_(0, values.to(out.device).long(), 1)
    return _with_metadata(out, labels)


def _with_metadata(values: torch.Tensor, scores: Scores) -> torch.Tensor:
    return with_meta_state(values, dict(meta_state(scores.header))) if get_track_meta() else values


def as_tensor(value: Any) -> Any:
    """The MetaTensor that `Scores` stand for. Any other value stays as it is."""
    if not isinstance(value, Scores):
        return value
    if value.before or value.spatial:
        return written(value, len(value.source), value.header.dtype)
    return _with_metadata(activated(value.source, value.after).to(value.device, value.header.dtype), value)
