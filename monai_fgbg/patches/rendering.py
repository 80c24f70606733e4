"""From views to voxels, with one read of each source box and one write of each patch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.arrays import Array, copy_as_tensor, numpy_dtype, numpy_if_on_host, plain, torch_dtype
from .._core.buffers import new_patch
from .._core.compiled import is_compilable
from .._core.interop import meta_state, meta_tensor_like
from .._core.limits import require_loadable
from .._core.naming import describe
from .._core.threads import map_in_threads
from ..geometry.grid import Shape
from ..geometry.maps import as_whole_steps, extent, with_rank
from ..geometry.plan import Note, Window, all_channels
from ..volumes.formats.memory import MemoryReader
from ..volumes.sources import Source, header_of, spatial_shape
from ..volumes.volume import Volume
from . import kernels
from .kernels.job import MIRROR, SYMMETRIC, Job
from .metadata import add_note, template_of, with_spacing_of
from .records import Record
from .views import View, is_deferred


def render(views: Sequence[View], out: Sequence[torch.Tensor | None] | None = None) -> list[torch.Tensor]:
    """A tensor for each of `views`: the one in `out`, which must fit the view, or else one of its own."""
    for view in views:
        require_loadable(view.shape, "a patch")
    patches = [
        new_patch(view.shape, view.dtype, device_of(view.source)) if own is None else own
        for view, own in zip(views, out or [None] * len(views))
    ]
    # What lies on the host is cut there, into pinned memory, and goes to its GPU without a wait.
    targets = [
        torch.empty(view.shape, dtype=view.dtype, pin_memory=True)
        if patch.is_cuda and _is_on_host(view.source)
        else patch
        for view, patch in zip(views, patches)
    ]
    by_source: dict[int, list[int]] = {}
    for number, view in enumerate(views):
        if not np.isfinite(view.matrix).all():
            raise ValueError(f"A transform of the {describe('input', view.source)} has parameters that are not finite.")
        by_source.setdefault(id(view.source), []).append(number)
    jobs: list[Job] = []
    for numbers in by_source.values():
        own = [views[number] for number in numbers]
        jobs += map(_job, own, _boxes(own), (targets[number] for number in numbers))
    kernels.run([job for job in jobs if job.out.numel()])
    for patch, target in zip(patches, targets):
        if target is not patch:
            patch.copy_(target, non_blocking=True)
    return patches


def _is_on_host(source: Source) -> bool:
    """A Volume in a file is, whatever the device of its patches."""
    if isinstance(source, Volume) and not isinstance(source._reader, MemoryReader):
        return True
    return device_of(source).type == "cpu"


def device_of(source: Source) -> torch.device:
    return torch.device("cpu") if isinstance(source, np.ndarray) else plain(source).device


def _boxes(views: Sequence[View]) -> list[tuple[Window, Array]]:
    """For views of one source, the part of it that each shows."""
    source = views[0].source
    shape = spatial_shape(source, "input")
    windows = [source_window(view, shape) for view in views]
    whole = source._in_memory() if isinstance(source, Volume) else numpy_if_on_host(source)
    if whole is not None:
        blocks = [whole[all_channels(window)] for window in windows]
    else:
        blocks = map_in_threads(source._reading(windows), windows, 1 if source._is_direct() else len(windows))  # type: ignore[union-attr]
    dtype = source.dtype if isinstance(source, Volume) else None
    return [(window, _for_kernels(block, dtype, view)) for window, block, view in zip(windows, blocks, views)]


def source_window(view: View, shape: Shape) -> Window:
    """The voxels that `view` can read, with those that interpolation and padding add."""
    window = []
    for (low, high), length in zip(extent(view.matrix, view.size), shape):
        if view.padding in (MIRROR, SYMMETRIC):
            low, high = min(low, 2 * (length - 1) - high), max(high, -low)
        margin = int(bool(view.linear))
        first = min(max(math.floor(low) - margin, 0), length - 1)
        window.append(slice(first, min(max(math.ceil(high) + margin, first), length - 1) + 1))
    return tuple(window)


def _for_kernels(block: Array, dtype: torch.dtype | None, view: View) -> Array:
    """Kernels convert to float32 as they read. Other dtypes, and other byte orders, take a copy of the box."""
    stored = torch_dtype(block.dtype)
    on_host = isinstance(block, np.ndarray)
    readable = not on_host or (
        is_compilable(block) and (view.dtype is torch.float32 or block.dtype == numpy_dtype(stored))
    )
    if dtype is not None and dtype is not stored and not (dtype is view.dtype is torch.float32):
        block = numpy_if_on_host(copy_as_tensor(block, dtype))
    elif not readable:
        block = numpy_if_on_host(copy_as_tensor(block, view.dtype))
    return block


def _job(view: View, box: tuple[Window, Array], out: torch.Tensor) -> Job:
    window, block = box
    if isinstance(block, torch.Tensor) or not out.is_cpu:
        block = torch.as_tensor(block, device=out.device)
    shape, origin = spatial_shape(view.source, "input"), tuple([axis.start for axis in window])
    matrix, linear = view.matrix[:-1], bool(view.linear)
    if linear and (whole := as_whole_steps(matrix)) is not None:
        matrix, linear = whole.astype(np.float64), False
    if len(shape) == 2:  # a volume of one plane
        block, out, shape, origin = block[:, None], out[:, None], (1, *shape), (0, *origin)
        matrix = np.block([[np.eye(1, 4)], [np.zeros((2, 1)), matrix]])
    return Job(
        block,
        origin,
        shape,
        matrix,
        out,
        linear,
        view.padding,
        np.full(view.channels, view.fill, np.float64),
        view.tone,
    )


def with_metadata(
    view: View, voxels: torch.Tensor, note: Note, records: Sequence[Record], keep_deferred: bool
) -> MetaTensor:
    """The patch of `view`, whose trace gains `records`."""
    header = header_of(view.source)
    template = template_of(header)
    meta, trace = add_note(template.new_meta(), note), template.new_trace()
    affine = template.affine @ with_rank(view.matrix, len(template.affine) - 1)
    meta[MetaKeys.AFFINE] = torch.from_numpy(affine)
    if getattr(meta.get("pixdim"), "ndim", None) == 1:
        meta["pixdim"] = with_spacing_of(affine, meta["pixdim"])
    while trace and not keep_deferred and is_deferred(trace[-1]):
        trace.pop()
    return meta_tensor_like(meta_state(header), voxels, meta, [*trace, *records], [])
