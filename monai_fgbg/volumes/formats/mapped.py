"""Raw arrays inside files, read through a memory map: .npy, uncompressed NIfTI and the patch cache."""

from __future__ import annotations

import math
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from monai.utils import MetaKeys, SpaceKeys

from ...geometry.plan import Window
from .reader import FORTRAN_GRAIN, FileError, Opened, Reader, Stamp, require_unchanged, stamp_of

MAX_OPEN_FILES = 64  # each map holds a file descriptor
MAX_GAP_BYTES = 1 << 13  # rows that lie closer than this are requested as one range
MAX_REQUESTS = 2048
QUIET_READS = 64


_held: WeakValueDictionary[tuple[str, Stamp], mmap.mmap] = WeakValueDictionary()


@lru_cache(maxsize=0 if os.name == "nt" else MAX_OPEN_FILES)  # there, nobody could rewrite a file that stays mapped
def open_map(path: str, stamp: Stamp) -> mmap.mmap:
    """A read-only memory map of a file whose `stamp` was taken just now; otherwise use `mapped_file`."""
    if (held := _held.get((path, stamp))) is not None:
        return held
    with open(path, "rb") as file:
        require_unchanged(path, stamp, os.fstat(file.fileno()))
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def mapped_file(path: str, stamp: Stamp) -> mmap.mmap:
    """The file as it was at `stamp`. A read-only map has no position, so forked workers can share it."""
    if (held := _held.get((path, stamp))) is not None and _has_lost_its_name(held, path, stamp):
        return held
    require_unchanged(path, stamp)  # touching a map past the end of a truncated file would kill the process
    return open_map(path, stamp)


def holding(data: mmap.mmap, path: str, stamp: Stamp) -> mmap.mmap:
    """For as long as the caller keeps `data`, readers go on with it if its file is removed or replaced."""
    return _held.setdefault((path, stamp), data)


def _has_lost_its_name(data: mmap.mmap, path: str, stamp: Stamp) -> bool:
    with suppress(FileNotFoundError):
        if os.stat(path).st_ino == stamp[2]:
            return False
    try:
        return data.size() == stamp[0]
    except OSError:  # a network file system keeps no file that another machine has removed
        return False


@dataclass(frozen=True, eq=False)
class MappedReader(Reader):
    """Reads an uncompressed array that begins at `offset` in a file, through a memory map."""

    path: str
    stamp: Stamp
    offset: int
    dtype: str
    fortran: bool

    kind = "mapped"

    def __post_init__(self) -> None:
        needed = self.offset + math.prod(self.shape) * np.dtype(self.dtype).itemsize
        if self.stamp[0] < needed:
            raise FileError(f"{self.path} is truncated: it has {self.stamp[0]} bytes of {needed}.", self.path)

    @property
    def grain(self) -> tuple[int, ...]:
        return (FORTRAN_GRAIN if self.fortran else 1,) * len(self.shape)

    def read(self, window: Window) -> np.ndarray:
        buffer = mapped_file(self.path, self.stamp)
        view = np.ndarray(self.shape, self.dtype, buffer, self.offset, order="F" if self.fortran else "C")[window]
        if hasattr(mmap, "MADV_WILLNEED") and _disk.was_read_lately():
            first = self.offset + sum(axis.start * step for axis, step in zip(window, view.strides))
            _request_pages(buffer, first, view)
        return view


class _DiskActivity:
    """Tells whether reads are going to the disk.

    Requests for pages cost a third of a read from the page cache, so they stop while it is not used.
    """

    def __init__(self) -> None:
        self._seen, self._quiet_reads = -1, 0

    def was_read_lately(self) -> bool:
        import resource  # absent on Windows, as MADV_WILLNEED is

        usage = resource.getrusage(resource.RUSAGE_SELF)
        now = usage.ru_inblock + usage.ru_majflt
        self._seen, self._quiet_reads = now, self._quiet_reads + 1 if now == self._seen else 0
        return self._quiet_reads < QUIET_READS


_disk = _DiskActivity()


def _request_pages(buffer: mmap.mmap, first: int, view: np.ndarray) -> None:
    """Ask for the pages of a patch all at once. Left to page faults, the disk would be read one wait at a time."""
    starts, length = [first], view.itemsize
    for step, count in sorted(zip(view.strides, view.shape)):
        if len(starts) == 1 and step - length <= MAX_GAP_BYTES:
            length += step * (count - 1)
        elif len(starts) * count > MAX_REQUESTS:
            return
        else:
            starts = [start + step * at for at in range(count) for start in starts]
    if view.size and len(starts) > 1:  # one range is what the system's own read-ahead expects
        for start in starts:
            buffer.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, length + start % mmap.PAGESIZE)


def open_npy(path: str) -> Opened:
    """Open a .npy file."""
    stamp = stamp_of(os.stat(path))
    array = np.lib.format.open_memmap(path, mode="r")  # refuses object arrays, so nothing is unpickled
    reader = MappedReader(array.shape, path, stamp, array.offset, array.dtype.str, not array.flags.c_contiguous)
    meta: dict[Any, Any] = {MetaKeys.SPATIAL_SHAPE: np.asarray(array.shape), MetaKeys.SPACE: SpaceKeys.RAS}
    return Opened(reader, array.dtype, meta)
