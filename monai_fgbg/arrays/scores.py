"""A network's scores as views: their activations, and their argmax.

The argmax is taken as early as the values allow, so that later passes move one channel of labels. Crops, flips and
nearest neighbor only pick voxels, and a pad adds zeros, where the first class wins in any case.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch

from .._core.arrays import as_tensor_for_reading, numpy_if_on_host
from .._core.threads import map_in_threads
from ..geometry.grid import Shape
from ..geometry.maps import shift_map
from ..geometry.plan import Window
from ..kernels.job import BORDER
from ..kernels.operations import computed
from ..kernels.winners import FLOAT32_DIGITS, find_winners, has_kernels_for, warp_winners
from .actions import source_dtype
from .renderer import device_of, source_window, values_of
from .values import Mapped
from .views import Block, FusionBarrier, Input, Pass, PassOutput, View, origin_of, plain_view, whole, whole_view_of
from .volumes import slab_windows

_LOWEST_LOGIT = -1e4  # its sigmoid is exactly 0, and float16 holds it
_THREADS = 4  # each holds a slab of all classes


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.softmax(0)


def activation(is_softmax: bool, channels: int, dtype: torch.dtype) -> Mapped:
    """A softmax over the channels, or else a sigmoid. As in MONAI, it works in float32 and rounds back to `dtype`."""
    return Mapped(_softmax if is_softmax else torch.sigmoid, torch.float32, channels, dtype, is_softmax)


def _is_activation(work: Pass) -> bool:
    return isinstance(work, Mapped) and work.change in (_softmax, torch.sigmoid)


def _ends_in_softmax(activations: Sequence[Mapped]) -> bool:
    """One in float32 keeps the order of the scores. A sigmoid does not, since it rounds large ones to 1."""
    return bool(activations) and activations[-1].change is _softmax and activations[-1].dtype is torch.float32


@dataclass(frozen=True, eq=False)
class Unseen(Pass):
    """Where the `mask` says that the network never saw a voxel, gives logits that any activation makes background.

    If the scores have a channel for the background, that wins there.
    """

    mask: torch.Tensor
    has_background: bool

    def output_spec(self, given: View) -> tuple[int, Shape, torch.dtype]:
        return given.channels, given.size, given.dtype

    def run(self, given: Input, window: Window, out: torch.Tensor | None) -> Block:
        logits = given.values(window)
        return Block(computed(partial(self.filled, window=window), logits, tuple(logits.shape)))

    def filled(self, logits: np.ndarray | torch.Tensor, window: Window = ()) -> torch.Tensor:
        """A copy of the `logits` of a `window`, with those that were not seen replaced."""
        logits = as_tensor_for_reading(logits)
        mask = self.mask[window].to(logits.device)
        result = logits.masked_fill(mask, _LOWEST_LOGIT)
        if self.has_background:
            result[0].masked_fill_(mask, 0)
        return result


def argmax(view: View, digits: int = FLOAT32_DIGITS) -> View:
    """The class with the highest score at each voxel of `view`. What a last warp blends has so many binary `digits`."""
    scores, activations, pick = _before_picks(view)
    device = device_of(origin_of(view))
    dtype = torch.uint8 if view.channels < 256 else torch.int16 if view.channels < 1 << 15 else torch.int32
    out = torch.empty(1, *scores.size, dtype=dtype, device=device)
    after_softmax = _ends_in_softmax(activations)
    activations = activations[:-1] if after_softmax else activations
    is_warp = scores.linear and scores.padding == BORDER and not (scores.path or scores.point_ops)
    if is_warp and not activations and has_kernels_for(device):
        _fill_after_warp(scores, after_softmax, digits, out.numpy()[0])
        return pick(plain_view(out.numpy()))

    def find(window: Window) -> None:
        values = reduce(lambda result, step: step(result), activations, _tensor_of(scores.within(window)))
        find_winners(values, after_softmax, out[0, window[0]])

    # Torch has threads of its own, so ours take only slabs that need none of its work.
    is_stored = not (activations or isinstance(scores.source, PassOutput)) and has_kernels_for(device)
    map_in_threads(find, slab_windows(scores, device), _THREADS if is_stored else 1)
    return pick(plain_view(numpy_if_on_host(out)))


def _tensor_of(view: View) -> torch.Tensor:
    values = as_tensor_for_reading(values_of(view))
    return values if values.is_floating_point() == view.dtype.is_floating_point else values.to(view.dtype)


def _before_picks(view: View) -> tuple[View, list[Mapped], Callable[[View], View]]:
    """Split `view` into scores, their activations, and a function that picks from any view as `view` then does."""
    source, dtype = view.source, source_dtype(view)
    keeps_order = torch.promote_types(dtype, view.dtype) is view.dtype and (
        dtype.is_floating_point or dtype.itemsize < 4
    )
    if view.linear or view.path or view.point_ops or np.any(view.fill) or not (keeps_order or dtype is view.dtype):
        return view, [], lambda picked: picked

    def moved(below: View) -> View:
        is_source = not (below.is_moved or below.point_ops) and below.dtype is source_dtype(below)
        base = below if is_source else below.then(FusionBarrier())
        return view._replace(source=base.source, channels=below.channels, dtype=below.dtype)

    if not (isinstance(source, PassOutput) and (source.work.only_picks or _is_activation(source.work))):
        return whole_view_of(view), [], moved
    work, (scores, activations, pick) = source.work, _before_picks(source.given)
    if isinstance(work, Mapped):
        return scores, [*activations, work], lambda picked: moved(pick(picked))
    return scores, activations, lambda picked: moved(pick(picked).then(work))


def _fill_after_warp(warped: View, after_softmax: bool, digits: int, out: np.ndarray) -> None:
    given = whole_view_of(warped)
    logits, activations, pick = _before_picks(given)
    # The same classes win before a softmax, so that is needed only where scores are blended.
    softmax = activations[0] if len(activations) == 1 and _ends_in_softmax(activations) else None
    given = given if softmax is None else pick(logits)

    def fill(window: Window) -> None:
        part = warped.within(window)
        box = (source_window(part)[0], *whole(given.size[1:]))
        matrix = shift_map([-axis.start for axis in box]) @ part.matrix
        warp_winners(_tensor_of(given.within(box)), matrix, out[window], softmax, after_softmax, digits)

    # A slab of the result is sized by what it reads, since only that has all classes.
    reading = warped._replace(size=(warped.size[0], *given.size[1:]))
    scale = max(8 * warped.size[0] // given.size[0], 1)
    windows = [(window[0], *whole(warped.size[1:])) for window in slab_windows(reading, torch.device("cpu"), scale)]
    map_in_threads(fill, windows, _THREADS)
