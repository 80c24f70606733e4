"""Making all of a view, as a fixed step needs it: from the voxels as they are stored, or else slab by slab.

A NumPy array at the bottom of a view is writeable only if nobody else holds it. The functions that say so use such an
array up, by changing it in place, and their caller must forget the view.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from .._core.arrays import Array, as_tensor_for_reading, memory_order, numpy_dtype, numpy_if_on_host, torch_dtype
from ..geometry.grid import Shape
from ..geometry.maps import extent, turn_of
from ..geometry.plan import Window, all_channels
from ..kernels.coded import Coded, decoded, encoded
from ..kernels.job import CONSTANT
from ..kernels.winners import mark_classes
from .renderer import device_of, fill_of, render, shows_a_box
from .values import Lookup, Mapped, OneHot, view_of_coded, without_changes
from .views import PassOutput, View, origin_of, plain_view, whole

SLAB_VALUES = {"cpu": 1 << 21, "cuda": 1 << 25}  # the first stays in the cache, and the second fills a GPU
_CHANGED_VALUES = 1 << 18  # at a time, so that what torch makes on the way stays in the cache
_MOST_TABLE_ROWS = 16


def stored(view: View) -> tuple[Coded, list[Mapped]] | None:
    """The stored voxels that `view` shows, and the changes that do not fit into their table. Nothing is copied.

    It is None unless `view` only moves an array on the host and changes its values.
    """
    bottom, changes = without_changes(view)
    source, table = bottom.source, None
    if isinstance(source, PassOutput) and isinstance(source.work, Lookup):
        table, source = source.work.table, source.given.source
    if not (isinstance(source, np.ndarray) and shows_a_box(bottom)):
        return None
    axes, flips = turn_of(bottom.matrix) or ((), ())
    box = source[all_channels(slice(round(low), round(high) + 1) for low, high in extent(bottom.matrix, bottom.size))]
    voxels = np.flip(box.transpose(0, *(axis + 1 for axis in axes)), tuple(np.flatnonzero(flips) + 1))
    if any(torch.bfloat16 is change.dtype for change in changes):
        return None
    coded = encoded(voxels) if changes and table is None else Coded(voxels, table)
    while changes and coded.table is not None and _suits_table(changes[0], coded):
        rows = np.broadcast_to(coded.table, (coded.shape[0], coded.table.shape[1]))
        with np.errstate(all="ignore"):  # a table also has values that no voxel has
            table = changes.pop(0)(rows.reshape(*rows.shape, *[1] * (voxels.ndim - 2))).flatten(1).numpy()
        coded = Coded(coded.voxels, np.array(table, order="C"))
    return coded, changes


def _suits_table(change: Mapped, coded: Coded) -> bool:
    return coded.shape[0] <= _MOST_TABLE_ROWS and (len(coded.voxels) == 1 or not change.mixes_channels)


def coded_of(view: View) -> Coded:
    """The values of a `view` on the host, with the least work. This uses up its array."""
    if (found := stored(view)) is None:
        return Coded(np.asarray(numpy_if_on_host(_made(view, view.dtype, torch.device("cpu")))))
    coded, changes = found
    return _changed(coded.voxels if coded.table is None else decoded(coded), changes) if changes else coded


def settled(view: View) -> View:
    """An equal view with no work left in it but moves and a lookup. This uses up the array of `view`."""
    is_on_host = device_of(origin_of(view)).type == "cpu" and view.dtype is not torch.bfloat16
    return view_of_coded(coded_of(view)) if is_on_host else plain_view(rendered_whole(view))


def _changed(voxels: np.ndarray, changes: Sequence[Mapped]) -> Coded:
    channels, dtype = changes[-1].channels, numpy_dtype(changes[-1].dtype)
    in_place = voxels.flags.writeable and (len(voxels), voxels.dtype) == (channels, dtype)
    order = memory_order(voxels, 1)
    source = voxels.transpose(order)
    target = source if in_place else np.empty((channels, *source.shape[1:]), dtype)
    planes = max(_CHANGED_VALUES // math.prod(source.shape[2:]), 1)
    for first in range(0, source.shape[1], planes):
        values: Array = source[:, first : first + planes]
        for change in changes:
            values = change(values)
        target[:, first : first + planes] = numpy_if_on_host(values)
    return Coded(target.transpose(np.argsort(order)))


def rendered_whole(view: View, device: torch.device | None = None) -> torch.Tensor:
    """All of `view` as a contiguous tensor that nobody else holds, on `device` or its own. This uses up its array."""
    home = device_of(origin_of(view))
    if (device or home).type != "cpu" or stored(view) is None:
        return _made(view, view.dtype, device or home)
    voxels, table = coded = coded_of(view)
    owner = voxels if voxels.base is None else voxels.base  # a small part of an array would keep all of it alive
    is_ready = table is None and voxels.flags.carray and voxels.nbytes == getattr(owner, "nbytes", 0)
    return torch.from_numpy(voxels if is_ready else decoded(coded))


def narrow_values(view: View) -> Array:
    """The values of `view`, only for reading, in the smallest dtype that is known to hold them."""
    if (found := stored(view)) is not None and not found[1]:
        voxels, table = found[0]
        if table is not None and table.dtype.kind in "bf" and np.array_equal(table, table.round().clip(0, 255)):
            table = table.astype(np.uint8)
        is_identity = table is None or (table.dtype == voxels.dtype and np.array_equal(table, [np.arange(256)]))
        return voxels if is_identity else decoded(Coded(voxels, table))
    dtype = _narrowest(view)
    return numpy_if_on_host(_made(view, torch.uint8 if dtype is torch.bool else dtype, device_of(origin_of(view))))


def narrowed(view: View) -> View:
    """An equal view that reads its `narrow_values`, so that those are made only once."""
    if (found := stored(view)) is not None and not found[1]:
        return view
    return plain_view(narrow_values(view))._replace(dtype=view.dtype)


def _narrowest(view: View) -> torch.dtype:
    source = view.source
    if view.point_ops or view.linear or np.any(view.fill):
        return view.dtype
    if not isinstance(source, PassOutput):
        below = torch_dtype(source.dtype)
    elif isinstance(source.work, OneHot):
        below = torch.bool
    else:
        below = _narrowest(source.given) if source.work.only_picks else source.dtype
    return below if torch.promote_types(below, view.dtype) is view.dtype and below.itemsize <= 2 else view.dtype


def slab_windows(view: View, device: torch.device, scale: int = 1) -> list[Window]:
    """Windows that cover `view` along its first axis, each `scale` times the size that suits `device`."""
    planes = max(scale * SLAB_VALUES[device.type] // (view.channels * math.prod(view.size[1:])), 1)
    return [(slice(at, min(at + planes, view.size[0])), *whole(view.size[1:])) for at in range(0, view.size[0], planes)]


def new_tensor(shape: Shape, dtype: torch.dtype, device: torch.device, zeroed: bool = False) -> torch.Tensor:
    """Memory for a result. NumPy asks for huge pages, which take far less time to touch, and gets zeros for free."""
    if device.type == "cpu" and dtype is not torch.bfloat16:
        return torch.from_numpy((np.zeros if zeroed else np.empty)(shape, numpy_dtype(dtype)))
    return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=device)


def _made(view: View, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """All of `view` in new memory of this `dtype`, which must hold its values."""
    source, home = view.source, device_of(origin_of(view))
    if isinstance(source, PassOutput) and isinstance(source.work, OneHot) and not (view.is_moved or view.point_ops):
        out = new_tensor(view.shape, dtype, device, zeroed=True)  # of which only the ones are written
        mark_classes(as_tensor_for_reading(narrow_values(source.given)), out)
        return out
    out = new_tensor(view.shape, dtype, device)
    inside = _unpadded(view) if device.type == "cpu" and dtype is view.dtype else None
    if inside is not None and (found := stored(view.within(inside))) is not None and not found[1]:
        for channel, value in zip(out, fill_of(view).tolist()):
            channel.fill_(value)
        return torch.from_numpy(decoded(found[0], out.numpy(), inside))
    view = view if view.point_ops or view.linear else view._replace(dtype=_narrowest(view))
    for window in slab_windows(view, home):
        slab = out[all_channels(window)]
        is_direct = slab.is_contiguous() and (dtype, device.type) == (view.dtype, home.type)
        (values,) = render([view.within(window)], [slab if is_direct else None])
        if not is_direct:
            slab.copy_(values)
    return out


def _unpadded(view: View) -> Window | None:
    """Of a view that moves its source and pads it with a constant, the window that shows the source."""
    if view.padding != CONSTANT or view.linear or view.path or turn_of(view.matrix) is None:
        return None
    ranges = extent(np.linalg.inv(view.matrix), view.source_size)
    window = tuple(slice(max(round(low), 0), min(round(high) + 1, n)) for (low, high), n in zip(ranges, view.size))
    return window if all(axis.start < axis.stop for axis in window) else None
