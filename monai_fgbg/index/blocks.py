"""Walks over a volume in blocks that are consecutive in flat, C-order position."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from .._core.arrays import Array, copy_as_tensor, numpy_if_on_host, to_numpy, torch_dtype
from .._core.interop import as_plain_tensors
from .._core.limits import require_scannable
from .._core.threads import map_in_threads, thread_count
from ..geometry.grid import Shape
from ..geometry.plan import Window, all_channels
from ..kernels.scans import scan_kernels
from ..volumes.formats.memory import MemoryReader, layout_grain
from ..volumes.sources import Source
from ..volumes.volume import Volume

Result = TypeVar("Result")

BLOCK_VOXELS = 1 << 19  # a block's mask stays in the L2 cache
MAX_BLOCK_VOXELS = 1 << 26  # for GPUs, and for sources that are slow to read in thin slabs
COMPILED_VOXELS = 1 << 19
BLOCKS_PER_GROUP = 8
BLOCKS_PER_THREAD = 2  # bounds the threads' scratch memory to about a byte per voxel, however many cores there are


def plan_blocks(shape: Shape, voxels: int, grain: Shape | None = None) -> list[tuple[int, Window]]:
    """The flat start and window of each block: about `voxels` large, and whole multiples of `grain` thick."""
    grain = grain or (1,) * len(shape)
    for axis in range(len(shape)):
        plane = math.prod(shape[axis + 1 :])
        if plane <= (MAX_BLOCK_VOXELS if grain[axis] > 1 else voxels):
            break
    step = max(voxels // plane // grain[axis], 1) * grain[axis]
    step = min(step, MAX_BLOCK_VOXELS // plane)
    rest = tuple(slice(0, length) for length in shape[axis + 1 :])
    blocks = []
    for number, outer in enumerate(itertools.product(*map(range, shape[:axis]))):
        lead = tuple(slice(position, position + 1) for position in outer)
        for low in range(0, shape[axis], step):
            window = (*lead, slice(low, min(low + step, shape[axis])), *rest)
            blocks.append(((number * shape[axis] + low) * plane, window))
    return blocks


def long_blocks(voxels: int) -> int:
    """The block size for a kernel, which needs no scratch: a few blocks for each thread."""
    return min(max(voxels // (BLOCKS_PER_THREAD * thread_count()) + 1, BLOCK_VOXELS // 4), 4 * BLOCK_VOXELS)


def readable(data: Source) -> Any:
    """`data` in the form that `read_block` takes."""
    if not isinstance(data, Volume):
        return numpy_if_on_host(data)
    stored = data._in_memory()
    return stored if isinstance(stored, np.ndarray) and torch_dtype(stored.dtype) is data.dtype else data


def read_block(source: Any, window: Window) -> Array:
    """All channels of a spatial window: a NumPy array on the host, a tensor elsewhere."""
    return source._view(window) if isinstance(source, Volume) else source[all_channels(window)]


def map_blocks(
    work: Callable[..., Result],
    inputs: Sequence[Source | None],
    region: Window | None = None,
    voxels: int | None = None,
    gather: Callable[[list[Result]], Any] | None = None,
) -> list[Any]:
    """Return ``work(flat_start, *blocks)`` for each block of `inputs`, which share a spatial shape or are None.

    With `region`, only that window is walked, and flat positions count within it. With `gather`, the results of a few
    consecutive blocks at a time pass through it: many short NumPy calls would have the threads queue for the GIL.
    """
    sources = [None if data is None else readable(data) for data in inputs]
    present = [source for source in sources if source is not None]
    region = region or tuple(slice(0, length) for length in present[0].shape[1:])
    shape = tuple(axis.stop - axis.start for axis in region)
    require_scannable(shape, present[0] if isinstance(present[0], Volume) else "an array")
    on_host = all(isinstance(source, np.ndarray) or source.device.type == "cpu" for source in present)
    voxels = voxels or (BLOCK_VOXELS if on_host else MAX_BLOCK_VOXELS)

    def run(start: int, window: Window) -> Result:
        return work(start, *[None if source is None else read_block(source, window) for source in sources])

    if math.prod(shape) <= voxels:
        return [run(0, region) if gather is None else gather([run(0, region)])]
    grains = [source._grain() if isinstance(source, Volume) else layout_grain(source)[1:] for source in present]
    blocks = [
        (start, tuple(slice(s.start + r.start, s.stop + r.start) for s, r in zip(window, region)))
        for start, window in plan_blocks(shape, voxels, tuple(max(axis) for axis in zip(*grains)))
    ]
    threads = max(len(blocks) // BLOCKS_PER_THREAD, 1) if on_host else 1  # CUDA streams belong to a thread
    if gather is None:
        return map_in_threads(lambda block: run(*block), blocks, threads)
    threads = min(threads, thread_count())
    # Every thread gets the same share, and on few threads only a part of all results waits to be gathered.
    count = min(max(threads * -(-len(blocks) // (threads * BLOCKS_PER_GROUP)), 4), len(blocks))
    groups = [blocks[len(blocks) * at // count : len(blocks) * (at + 1) // count] for at in range(count)]
    return map_in_threads(lambda group: gather([run(*block) for block in group]), groups, threads)


def flatten(block: Any) -> Any:
    """`block` as one axis in C order."""
    if not isinstance(block, np.ndarray) or block.flags.c_contiguous or block.ndim < 3 or block.size < 1 << 16:
        return block.reshape(-1)
    if layout_grain(block)[0] == 1:
        return block.reshape(-1)
    flat = np.empty(block.shape, block.dtype)
    step = max((1 << 15) * block.shape[1] // block.nbytes, 1)
    for low in range(0, block.shape[1], step):  # transposed in tiles that fit the L1 cache
        flat[:, low : low + step] = block[:, low : low + step].copy("K")
    return flat.reshape(-1)


def pack(mask: Array) -> np.ndarray:
    """A boolean mask as bits in C order. From another device, only the bits cross to the host."""
    if isinstance(mask, np.ndarray):
        return np.packbits(flatten(mask))
    flat = mask.reshape(-1)
    return to_numpy(pack_words(torch.cat([flat, flat.new_zeros(-len(flat) % 8)]).view(torch.int64)))


def pack_words(words: torch.Tensor) -> torch.Tensor:
    """Each word of eight booleans as one byte. The product moves the bit of byte ``i`` to bit ``63 - i``."""
    return ((words * (0x8040201008040201 - 2**64)) >> 56).to(torch.uint8)


def is_on_device(data: Source) -> bool:
    """Whether the blocks of `data` are tensors, which are reduced where they are: on a GPU, or in bfloat16."""
    if isinstance(data, np.ndarray):
        return False
    if isinstance(data, Volume):  # one in a file is read on the host, whatever the device of its patches
        return (data.device.type != "cpu" and isinstance(data._reader, MemoryReader)) or data.dtype is torch.bfloat16
    with as_plain_tensors():
        return not data.is_cpu or data.dtype is torch.bfloat16


def beside(values: Array, other: Array) -> Any:
    """`values` on the backend and device of `other`."""
    if isinstance(other, np.ndarray):
        return to_numpy(values)
    return (copy_as_tensor(values, torch_dtype(values.dtype)) if isinstance(values, np.ndarray) else values).to(
        other.device
    )


def compiled_scans(voxels: int, *inputs: Source | None) -> Any:
    """The module of Numba scans, if they can read `inputs` and are worth loading for so many `voxels`; else None."""
    if voxels < COMPILED_VOXELS:
        return None
    return scan_kernels(voxels, COMPILED_VOXELS, [readable(data) for data in inputs if data is not None])
