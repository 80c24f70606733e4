"""Fixed spatial steps and their inverses on whole volumes.

MONAI's own step runs on stand-ins, which gives its metadata to the last bit. What it asks of torch there is not done,
but becomes actions. After a crop that would take too long, so the ops for patches write their records by hand.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core.checks import UnsupportedError, require
from ..arrays.actions import Action, Cast, Eager, Move, Warp, merged
from ..arrays.lazy_array import LazyArray
from ..arrays.padding import PADDINGS, Padding
from ..arrays.resampling import Kept, Picked, grid_sampled, interpolated, resizing
from ..arrays.samples import Sample
from ..arrays.views import FusionBarrier
from ..arrays.whole import lifted, require_on_host, stand_in_if_lazy, with_header
from ..geometry.grid import Shape
from ..geometry.maps import about_centers, flip_map, resize_map, shift_map, turn_map, turned_map
from ..kernels.grid_sample import Sampling
from ..kernels.job import BORDER, CONSTANT
from .op import Notes, Op, SampleOp

_RESAMPLINGS: dict[Callable[..., Any], tuple[str, ...]] = {
    functional.affine_grid: ("theta", "size", "align_corners"),
    functional.grid_sample: ("input", "grid", "mode", "padding_mode", "align_corners"),
    functional.interpolate: ("input", "size"),
}


class Tracer(TorchFunctionMode):
    """A context that lists the `actions` which this thread asks of torch for the stand-in at the present `key`.

    With `blends_exactly`, a resampling is done at once and with torch's rounding. Without, a linear one stays a warp,
    so that a later argmax need not blend all classes.
    """

    def __init__(self, blends_exactly: bool, key: Hashable = None) -> None:
        self.blends_exactly, self.key = blends_exactly, key
        self.actions: dict[Hashable, list[Action]] = defaultdict(list)
        self.sizes: dict[Hashable, Shape] = {}
        self.obstacle: str | None = None  # MONAI would answer an error by trying NumPy, or wrap it
        self._grid: dict[str, Any] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _RESAMPLINGS:
            given = dict(zip(_RESAMPLINGS[function], args)) | kwargs
            if function is functional.affine_grid:
                self._grid = given
                return None
            call = self._grid | given if function is functional.grid_sample else given
            before, size = tuple(call["input"].shape[2:]), _size_of(call)
            self._note(size, partial(_resampling, before, size, call, self.blends_exactly))
            return torch.empty(1, 0, *size, dtype=call["input"].dtype, device="cpu")
        if function not in _MOVES or args[0].ndim < 3 or args[0].numel():
            return function(*args, **kwargs)
        if function is functional.pad:  # torch takes no empty input for most modes
            move = _padded(tuple(args[0].shape[2:]), *args[1:], **kwargs)
            self._note(move.size, partial(_fitting, move, tuple(args[0].shape[2:])))
            return torch.empty(1, 0, *move.size, dtype=args[0].dtype, device="cpu")
        result, before = function(*args, **kwargs), tuple(args[0].shape[1:])
        self._note(tuple(result.shape[1:]), lambda: [_MOVES[function](before, *args[1:], **kwargs)])
        return result

    def _note(self, size: Shape, actions: Callable[[], Sequence[Action]]) -> None:
        self.sizes[self.key] = size
        try:
            self.actions[self.key] += actions()
        except UnsupportedError as error:
            self.obstacle = str(error)

    def run(self, step: Callable[[], Any]) -> Any:
        """The result of `step`, which works on stand-ins. If it fails there, an `UnsupportedError`."""
        try:
            with self:
                return step()
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            # If it fails on the voxels too, MONAI says why.
            raise UnsupportedError(f"it needs voxels ({error!r:.100})") from error

    def require_explained(self, key: Hashable, array: LazyArray, header: Any) -> None:
        """Raise an `UnsupportedError` unless the actions at `key` lead from `array` to the shape of `header`."""
        require(self.obstacle is None, str(self.obstacle))
        size = self.sizes.get(key, array.size)
        require(getattr(header, "shape", None) == (0, *size), "it does not move voxels as we know it to")
        require(all(size) and len(size) == len(array.size), "it leaves nothing of its input")

    def followed(self, key: Hashable, array: LazyArray, header: Any) -> LazyArray:
        """`array` after the actions at `key`, with the metadata of `header`. This may use it up."""
        view = reduce(merged, [*self.actions[key], Cast(header.dtype)], array.view)
        return with_header(view, header, device=array.metadata.device)


def _cropped(size: Shape, slices: Any) -> Move:
    require(isinstance(slices, tuple) and slices[0] == slice(None), "it picks channels")
    require(all(isinstance(axis, slice) and axis.step in (None, 1) for axis in slices), "it picks single planes")
    kept = [range(length)[axis] for length, axis in zip(size, (*slices[1:], *[slice(None)] * len(size)))]
    return Move(shift_map([axis.start for axis in kept]), tuple(map(len, kept)))


def _padded(size: Shape, pad: Any, mode: str = "constant", value: float | None = None) -> Move:
    widths = np.reshape([*pad, *[0] * (2 * len(size) - len(pad))], (-1, 2))[::-1]
    padding = Padding(PADDINGS.get(mode, -1), float(value or 0), "pad") if widths.any() else None
    return Move(shift_map((-widths[:, 0]).tolist()), tuple((widths.sum(axis=1) + size).tolist()), padding)


def _fitting(move: Move, before: Shape) -> list[Action]:
    if move.padding is not None:
        require(move.padding.mode >= 0, "the kernels lack its mode of padding")
        is_narrow = all(new - old < old for old, new in zip(before, move.size))
        require(move.padding.mode in (CONSTANT, BORDER) or is_narrow, "it reflects its input more than once")
    return [move]


_MOVES: dict[Callable[..., Any], Callable[..., Move]] = {
    torch.Tensor.__getitem__: _cropped,
    functional.pad: _padded,
    torch.flip: lambda size, dims: Move(flip_map(size, tuple(int(axis) - 1 for axis in dims)), size),
    torch.rot90: lambda size, k, dims: Move(*turn_map(size, (dims[0] - 1, dims[1] - 1), k % 4)),
    torch.Tensor.permute: lambda size, dims: Move(
        *turned_map(size, tuple(axis - 1 for axis in dims[1:]), (False,) * len(size))
    ),
}


def _size_of(call: Mapping[str, Any]) -> Shape:
    before = call["input"].shape[2:]
    if call["size"] is None:
        return tuple(math.floor(length * factor) for length, factor in zip(before, call["scale_factor"]))
    return tuple(map(int, call["size"][-len(before) :]))


def _resampling(before: Shape, size: Shape, call: Mapping[str, Any], is_exact: bool) -> list[Action]:
    mode, align_corners = str(call["mode"]), call["align_corners"]
    if "theta" in call:
        return _grid_sampling(before, size, call, is_exact)
    dtype = call["input"].dtype
    require(dtype in (torch.float32, torch.float64), f"it works in {dtype}")
    require(call["size"] is not None or call["recompute_scale_factor"], "it does not resample as we know it to")
    require(align_corners is None or mode.endswith(("linear", "cubic")), "torch refuses its align_corners")
    if is_exact:
        return [Eager(partial(interpolated, size, mode, align_corners, dtype))]
    require(mode != "bicubic", "its mode is bicubic")
    if mode.endswith("linear"):
        return [Warp(resize_map(before, size, bool(align_corners)), size, True, BORDER), FusionBarrier()]
    return [Cast(torch.float32), resizing(before, size, mode, False, dtype is torch.float64)]


def _grid_sampling(before: Shape, size: Shape, call: Mapping[str, Any], is_exact: bool) -> list[Action]:
    theta, mode, padding = call["theta"], str(call["mode"]), str(call["padding_mode"])
    require(mode in ("bilinear", "nearest"), f"its mode is {mode}")
    require(padding in ("border", "zeros"), f"its padding_mode is {padding}")
    require(theta.dtype in (torch.float32, torch.float64) and theta.isfinite().all(), "its matrix is not finite")
    sampling = Sampling(theta, size, mode == "bilinear", padding == "border", bool(call["align_corners"]))
    if is_exact:
        return [*[Cast(torch.float32)] * (theta.dtype is torch.float32), Eager(partial(grid_sampled, sampling))]
    if not sampling.is_linear:
        return [Kept(), Picked(sampling)]
    # Theta works on reversed axes, in coordinates that run from -1 to 1.
    order, rows = [*range(len(size))][::-1], theta[0].double().numpy()
    matrix = np.vstack([rows[order][:, [*order, -1]], np.eye(len(size) + 1)[-1]])
    halves = [np.array([*((length - sampling.align_corners) / 2 for length in each), 1]) for each in (before, size)]
    of_voxels = halves[0][:, None] * matrix / np.where(halves[1] == 0, np.inf, halves[1])
    beyond = BORDER if sampling.pads_border else CONSTANT
    return [Warp(about_centers(of_voxels, before, size), size, True, beyond), FusionBarrier()]


@dataclass(frozen=True, kw_only=True)
class Traced(SampleOp):
    """The op of a fixed spatial step on whole volumes."""

    reason: str = "it needs whole arrays"

    is_traceable = True

    def why_not_for_patches(self) -> str | None:
        return self.reason

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        return traced(self.step, sample, lambda step, stand_ins: step(stand_ins, lazy=False))


def traced(step: Any, sample: Sample, call: Callable[[Any, Sample], Sample]) -> Sample:
    """`sample` after ``call(step, sample)``, which must go through the keys of the dictionary transform `step`."""
    arrays = {key: require_on_host(lifted(sample[key])) for key in step.key_iterator(sample)}
    tracer, watched = Tracer(blends_exactly=True), copy.copy(step)

    def key_iterator(data: Sample, *options: Any) -> Iterator[Any]:
        for item in step.key_iterator(data, *options):
            tracer.key = item[0] if options else item
            yield item

    watched.key_iterator = key_iterator
    stand_ins = {key: stand_in_if_lazy(value) for key, value in (sample | arrays).items()}
    result: Sample = tracer.run(partial(call, watched, stand_ins))
    for key, array in arrays.items():
        tracer.require_explained(key, array, result[key])
    untouched = {key: value for key, value in sample.items() if type(value) is LazyArray}
    return result | untouched | {key: tracer.followed(key, array, result[key]) for key, array in arrays.items()}


def exact_form(op: Op, step: Any) -> Op:
    """The op that stands for a fixed `step` on whole volumes, or an `UnsupportedError`. `op` was read from it."""
    return Traced(keys=op.keys, step=step) if op.is_traceable and not isinstance(op, SampleOp) else op.exact(step)
