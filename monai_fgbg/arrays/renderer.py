"""From views to voxels. Each asks its source for the box that it needs, so no pass makes more than a patch shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from .._core.arrays import Array, copy_as_tensor, numpy_dtype, numpy_if_on_host, plain, torch_dtype
from .._core.buffers import new_like, new_patch
from .._core.compiled import is_compilable
from .._core.limits import require_loadable
from .._core.names import describe
from .._core.threads import map_in_threads, thread_count
from ..geometry.maps import as_whole_steps, extent, identity_map, shifted_window, turn_of, turned_map
from ..geometry.plan import Window, all_channels
from ..kernels.job import CONSTANT, EDGED, MIRROR, SYMMETRIC, Displacement, Job, PointOps, SamplingGrid
from ..kernels.operations import after_point_ops, apply_point_ops, as_volumes, batched, run_jobs
from ..kernels.transfers import is_on_host
from ..volumes.formats.memory import MemoryReader
from ..volumes.sources import Source
from ..volumes.volume import Volume
from .views import Block, FusionBarrier, PassOutput, Turn, View, origin_of, plain_view, whole

Readers = Mapping[int, Callable[[Window], Array]]  # by the id of a Volume whose windows are best read together
_HOST = torch.device("cpu")


def render(views: Sequence[View], out: Sequence[torch.Tensor | None] | None = None) -> list[torch.Tensor]:
    """A tensor for each of `views`: the one in `out`, which must fit the view, or else one of its own.

    A view is made on the device of its tensor. To a GPU go only the boxes that it reads, as they are stored.
    """
    patches, jobs, others = [], [], []
    for view, patch in zip(views, out or [None] * len(views)):
        if patch is None:
            require_loadable(view.shape, "a patch")
            patch = new_patch(view.shape, view.dtype, device_of(origin_of(view)))
        patches.append(patch)
        if (job := _job_on_a_volume(view, patch)) is None:
            others.append((view, patch))
        else:
            jobs.append(job)
    origins = [origin_of(view) for view, _ in others]
    # A patch for the host, of voxels that are on a GPU, is made there.
    targets = [
        torch.empty_like(patch, device=device_of(origin)) if patch.is_cpu and not is_stored_on_host(origin) else patch
        for origin, (_, patch) in zip(origins, others)
    ]
    with batched():
        run_jobs([*jobs, *(_last_jobs([view for view, _ in others], origins, targets) if others else ())])
    for (_, patch), target in zip(others, targets):
        if target is not patch:
            patch.copy_(target)
    return patches


def _last_jobs(views: Sequence[View], origins: Sequence[Source], outs: Sequence[torch.Tensor]) -> list[Job]:
    takes_long = any(isinstance(view.source, PassOutput) or _is_in_a_file(view.source) for view in views)
    threads = len(views) if takes_long and all(out.is_cpu for out in outs) else 1  # a stream is a thread's
    readers = _readers(views, origins)
    return [*filter(None, map_in_threads(lambda pair: _last_job(*pair, readers), list(zip(views, outs)), threads))]


def _job_on_a_volume(view: View, out: torch.Tensor) -> Job | None:
    """The job of a view that only moves a Volume in memory, or warps a crop of one. Most patches are such.

    It is None for any other, which `_last_job` takes through its passes.
    """
    source, crop, matrix = view.source, None, view.matrix
    if type(source) is PassOutput and type(source.work) is FusionBarrier:
        crop, source = source.given, source.given.source
    elif view.linear is not None or view.is_padded:  # then not all of the volume is wanted
        return None
    if type(source) is not Volume or view.path is not None or view.dtype is not out.dtype:
        return None
    block, on_host = source._derived.get("block") or _kernel_block(source)
    if block is None or not (view.dtype is source._dtype or view.dtype is torch.float32):
        return None
    origin: tuple[int, ...]
    shape, origin, linear = source._shape[1:], (0, 0, 0), bool(view.linear)
    if crop is not None:
        if (
            crop.point_ops
            or crop.linear
            or crop.path
            or crop.dtype is not source._dtype
            or not math.isfinite(matrix.sum())
        ):
            return None
        if (window := shifted_window(crop.matrix, crop.size, shape)) is None or (
            linear and as_whole_steps(matrix) is not None
        ):
            return None
        block, shape = block[(..., *window)], crop.size
    if on_host != out.is_cpu:
        if not on_host:
            return None
        window = source_window(view)  # only this box is sent
        block, origin = block[(..., *window)], (0, *map(attrgetter("start"), window))[-3:]
    if len(shape) == 2:  # a volume of one plane
        shape, matrix, out = (1, *shape), _with_first_axis(matrix, 1), out.unsqueeze(1)
    fill = fill_of(view) if view.padding in (CONSTANT, EDGED) else _zeros(view.channels)
    return Job(block, origin, shape, matrix[:-1], out, linear, view.padding, fill, view.point_ops)


def _kernel_block(volume: Volume) -> tuple[Any, bool]:
    """All voxels as a block, if the kernels can read them in place, and whether they are on the host."""
    held = volume._in_memory()
    suits = held is not None and _holds(volume.dtype, held.dtype) and (is_compilable(held) or not is_on_host(held))
    found = (as_volumes(held), is_on_host(held)) if suits and held is not None else (None, True)
    return cast(tuple[Any, bool], volume._derived.setdefault("block", found))


_zeros = cache(np.zeros)


def values_of(view: View) -> Array:
    """The voxels of `view`, only for reading: in any layout, and in the smallest dtype that is at hand."""
    with batched():
        values = _Input(view, {}, _home_of(view)).values(whole(view.size))
    return values.int() if values.dtype is torch.uint16 else values


def with_point_ops(block: Array, point_ops: PointOps, out: torch.Tensor | None = None) -> torch.Tensor:
    """`block` as float32, after `point_ops`: a copy, or else `out`, which may be `block` itself."""
    values = numpy_if_on_host(block)
    is_flat = isinstance(values, np.ndarray) and values.dtype == np.float32 and values.flags.carray
    if is_flat and thread_count() == 1:  # a job would take longer
        out = new_like(values, values.shape, torch.float32) if out is None else out
        apply_point_ops(values, point_ops, out)
        return out
    view = plain_view(block)._replace(dtype=torch.float32, point_ops=point_ops)
    return _Input(view, {}, device_of(block)).floats(whole(view.size), out)


def device_of(source: Source) -> torch.device:
    """The device on which the patches of `source` are made."""
    return _HOST if isinstance(source, np.ndarray) else plain(source).device


def is_stored_on_host(source: Source) -> bool:
    """Whether the voxels of a source are in the host's memory or in a file, whatever the device of its patches."""
    in_a_file = isinstance(source, Volume) and not isinstance(source._reader, MemoryReader)
    return in_a_file or device_of(source).type == "cpu"


def _home_of(view: View) -> torch.device:
    return _HOST if is_stored_on_host(origin := origin_of(view)) else device_of(origin)


def _is_in_a_file(source: Source | PassOutput) -> bool:
    return isinstance(source, Volume) and not source._is_direct()


def _readers(views: Sequence[View], origins: Sequence[Source]) -> Readers:
    packed = {id(each): each for each in origins if isinstance(each, Volume) and not each._reader.seekable}
    return {
        name: volume._reading([_bottom_window(view) for view, origin in zip(views, origins) if origin is volume])
        for name, volume in packed.items()
    }


def _bottom_window(view: View) -> Window:
    window, source = source_window(view), view.source
    if not isinstance(source, PassOutput):
        return window
    return _bottom_window(source.given.within(source.work.needs(window, source.given.size)))


def source_window(view: View) -> Window:
    """The voxels that `view` can read, with those that interpolation and padding add."""
    if not math.isfinite(view.matrix.sum()):
        raise ValueError(f"A transform of the {describe('input', origin_of(view))} has parameters that are not finite.")
    ranges = extent(view.matrix, view.size)
    if isinstance(view.path, Displacement):
        reach = np.abs(view.path.pull).sum(axis=1) * view.path.largest
        ranges = [(low - further, high + further) for (low, high), further in zip(ranges, reach.tolist())]
    window, margin = [], int(bool(view.linear))
    for (low, high), length in zip(ranges, view.source_size):
        if view.padding in (MIRROR, SYMMETRIC):
            low, high = min(low, 2 * (length - 1) - high), max(high, -low)
        first = min(max(math.floor(low) - margin, 0), length - 1)
        window.append(slice(first, min(max(math.ceil(high) + margin, first), length - 1) + 1))
    return tuple(window)


class _Input(NamedTuple):
    """The `Input` of a pass, which renders windows of `view`."""

    view: View
    readers: Readers
    device: torch.device

    @property
    def size(self) -> tuple[int, ...]:
        return self.view.size

    def floats(self, window: Window, out: torch.Tensor | None = None) -> torch.Tensor:
        view = self.view.within(window)
        out = new_patch(view.shape, torch.float32, self.device) if out is None else out
        run_jobs([job] if (job := _last_job(view, out, self.readers)) else [])
        return out

    def values(self, window: Window) -> Array:
        view = _with_turn_sunk(self.view.within(window))
        box = source_window(view)
        block, point_ops = _source_block(self._replace(view=view), box, None, to_float32=False)
        turn = (
            None
            if point_ops or view.point_ops or is_on_host(block) != (self.device == _HOST)
            else _turn_onto(view, box)
        )
        if turn is not None and (isinstance(block, np.ndarray) or not any(turn.flipped)):
            order = (0, *[axis + 1 for axis in turn.axes])
            block = block.transpose(order) if isinstance(block, np.ndarray) else block.permute(order)
            return block[all_channels(slice(None, None, -1 if flipped else 1) for flipped in turn.flipped)]
        keeps_values = not (point_ops or view.point_ops or view.linear or np.any(view.fill))
        out = new_patch(view.shape, torch_dtype(block.dtype) if keeps_values else view.dtype, self.device)
        run_jobs([_job(view, box, Block(block, point_ops), out)])
        return numpy_if_on_host(out)


def shows_a_box(view: View) -> bool:
    """Whether `view` shows a box inside its source, which it only flips and turns."""
    if view.linear or view.path is not None or turn_of(view.matrix) is None:
        return False
    ranges = extent(np.rint(view.matrix), view.size)
    return all(low >= 0 and high < length for (low, high), length in zip(ranges, view.source_size))


def _turn_onto(view: View, window: Window) -> Turn | None:
    """How `view` turns `window` of its source, if it shows all of that and nothing else."""
    if view.path is not None or (turn := turn_of(view.matrix)) is None:
        return None
    ranges = [(axis.start, axis.stop - 1) for axis in window]
    return Turn(*turn) if extent(np.rint(view.matrix), view.size) == ranges else None


def _with_turn_sunk(view: View) -> View:
    """An equal view whose flips and turns come before its last pass, where they cost nothing."""
    result = view.source
    if (
        not isinstance(result, PassOutput)
        or not view.is_moved
        or (turn := _turn_onto(view, whole(result.size))) is None
    ):
        return view
    if (work := result.work.turned(turn, result.given.size)) is None:
        return view
    turned = result.given.moved(*turned_map(result.given.size, *turn)).then(work)
    return view._replace(source=turned.source, matrix=turned.matrix, linear=None)


def _last_job(view: View, out: torch.Tensor, readers: Readers) -> Job | None:
    """Run the passes below `view`, and return what remains to be done for `out` to hold it."""
    if not out.numel():
        return None
    offered = None
    if isinstance(view.source, PassOutput):
        view = _with_turn_sunk(view)
        if view.linear and view.path is None and as_whole_steps(view.matrix) is not None:
            view = view._replace(linear=None)
    window = source_window(view)
    if isinstance(view.source, PassOutput) and view.source.dtype is view.dtype is out.dtype:
        turn = _turn_onto(view, window)
        offered = out if turn == (tuple(range(len(window))), (False,) * len(window)) else None
    pulled = _source_block(_Input(view, readers, out.device), window, offered, to_float32=out.dtype is torch.float32)
    return None if pulled.block is out and not (pulled.point_ops or view.point_ops) else _job(view, window, pulled, out)


def _source_block(given: _Input, window: Window, out: torch.Tensor | None, to_float32: bool) -> Block:
    """The `window` of the source. A kernel that writes float32 does the rounding to that dtype as it reads."""
    view, readers, device = given
    source, point_ops = view.source, ()
    if isinstance(source, PassOutput):
        block, point_ops = _pulled(source, _Input(source.given, readers, device), window, out)  # type: ignore[assignment]
        if point_ops and (view.linear or view.dtype is not torch.float32):
            block, point_ops = with_point_ops(block, point_ops), ()
    elif not isinstance(source, Volume):
        block = numpy_if_on_host(source)[all_channels(window)]
    elif (held := source._in_memory()) is not None:
        block = held[all_channels(window)]
    else:
        block = readers.get(id(source), source._stored)(window)
    if block is out:
        return Block(block, point_ops)
    dtypes = [source.dtype, view.dtype] if isinstance(source, (Volume, PassOutput)) else [view.dtype]
    while to_float32 and dtypes and dtypes[-1] is torch.float32:
        dtypes.pop()
    for dtype in dtypes:
        block = block if _holds(dtype, block.dtype) else _converted(block, dtype)
    return Block(numpy_if_on_host(block), point_ops)


def _converted(block: Array, dtype: torch.dtype) -> torch.Tensor:
    if is_on_host(block):
        return copy_as_tensor(block, dtype)
    view, out = plain_view(block), new_like(block, block.shape, dtype)
    run_jobs([_job(view, whole(view.size), Block(block), out)])
    return out


def _pulled(result: PassOutput, given: _Input, window: Window, out: torch.Tensor | None) -> Block:
    is_whole = window == whole(result.size)
    if not result.work.needs_whole_input or (out is not None and is_whole and not result.kept):
        return result.work.run(given, window, out)
    with result.lock:
        # All of a volume is not sent to a GPU for the sake of a box.
        device = _HOST if _HOST in result.kept else given.device if is_whole else _home_of(given.view)
        device = given.device if given.device in result.kept else device
        if device not in result.kept:
            result.kept[device] = result.work.run(given._replace(device=device), whole(result.size), None)
    block, point_ops = result.kept[device]
    return Block(numpy_if_on_host(block)[all_channels(window)], point_ops)


@cache
def _holds(dtype: torch.dtype, stored: Any) -> bool:
    """Whether `dtype` holds every value of the NumPy or torch dtype `stored`."""
    if torch_dtype(stored) is dtype:
        return True
    exact = numpy_dtype(stored) if isinstance(stored, torch.dtype) else stored
    return dtype is not torch.bfloat16 and np.can_cast(exact, numpy_dtype(dtype))


def _job(view: View, window: Window, pulled: Block, out: torch.Tensor) -> Job:
    block: Any = numpy_if_on_host(pulled.block)
    if out.is_cpu and not is_compilable(block):
        block = numpy_if_on_host(copy_as_tensor(block, out.dtype))
    shape, origin = view.source_size, tuple([axis.start for axis in window])
    matrix, linear, path = view.matrix, bool(view.linear), view.path
    if linear and path is None and (steps := as_whole_steps(matrix)) is not None:
        matrix, linear = steps.astype(np.float64), False
    if isinstance(path, Displacement):
        on_grid = path.field._replace(linear=True).moved(path.matrix, view.size)
        path = path._replace(field=as_volumes(_Input(on_grid, {}, out.device).values(whole(view.size))))
    if len(shape) == 2:  # a volume of one plane
        block, out, shape, origin = block[:, None], out.unsqueeze(1), (1, *shape), (0, *origin)
        matrix, path = _with_first_axis(matrix, 1), path and _as_one_plane(path)
    point_ops: PointOps = (*pulled.point_ops, *view.point_ops)
    return Job(block, origin, shape, matrix[:-1], out, linear, view.padding, fill_of(view), point_ops, path)


def _with_first_axis(matrix: np.ndarray, corner: float) -> np.ndarray:
    larger = np.zeros((len(matrix) + 1, matrix.shape[1] + 1), matrix.dtype)
    larger[0, 0], larger[1:, 1:] = corner, matrix
    return larger


def _as_one_plane(path: Displacement | SamplingGrid) -> Displacement | SamplingGrid:
    if isinstance(path, Displacement):
        return path._replace(matrix=identity_map(3), pull=_with_first_axis(path.pull, 0))
    return path._replace(
        matrix=_with_first_axis(path.matrix, 1),
        ticks=(np.zeros(1, np.float32), *path.ticks),
        order=(0, *[axis + 1 for axis in path.order]),
        weights=_with_first_axis(path.weights, 0),
        scales=np.array([1.0, *path.scales]),
    )


def fill_of(view: View) -> np.ndarray:
    """The value of each channel of `view` beyond its source, after the point operations that follow the padding."""
    fill = np.full(view.channels, view.fill, np.float64)
    if view.padding in (CONSTANT, EDGED) and (point_ops := view.point_ops[view.ops_before_fill :]):
        return after_point_ops(fill[:, None], point_ops)[:, 0].astype(np.float64)
    return fill
