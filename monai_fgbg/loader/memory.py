"""How much memory prepared cases take, and whether all of them will fit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._core.arrays import plain
from .._core.warnings import warn_once
from ..index.compact import CompactIndex
from ..volumes.volume import Volume

_SURELY_TOO_MUCH = 1.5  # cases differ in size, so a projection needs a margin


def buffers_of(value: Any) -> dict[int, int]:
    """The address and size of each block of the host's memory that `value` keeps alive."""
    if isinstance(value, Volume):
        return buffers_of(getattr(value._reader, "tensor", None))
    if isinstance(value, torch.Tensor):
        storage = plain(value).untyped_storage()
        return {storage.data_ptr(): storage.nbytes()} if storage.device.type == "cpu" else {}
    if isinstance(value, np.ndarray):
        return {value.ctypes.data: value.nbytes}
    if isinstance(value, (Mapping, list, tuple)):
        items = value.values() if isinstance(value, Mapping) else value
        return {address: size for item in items for address, size in buffers_of(item).items()}
    return {id(value): value.nbytes} if isinstance(value, CompactIndex) else {}


def available_bytes() -> float:
    """What this process can still take: the least of the machine's and its container's. Unknown outside Linux."""
    found = [math.inf]
    with suppress(OSError, KeyError, ValueError):
        found.append(_table("/proc/meminfo")["MemAvailable:"] * 1024)
    with suppress(OSError, KeyError, ValueError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())
        for folder in (group, *group.parents):
            with suppress(OSError, KeyError, ValueError):  # most have no limit
                found.append(int((folder / "memory.max").read_text()) - _table(folder / "memory.stat")["anon"])
    return min(found)


def _table(path: Any) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in Path(path).read_text().splitlines()}


class MemoryWatch:
    """Projects the need of `cases` from those prepared so far. Each of `copies` processes here holds all of them."""

    def __init__(self, cases: int, copies: int) -> None:
        self._cases, self._copies = cases, copies
        self._done = self._total = 0
        self.refusal: MemoryError | None = None

    def add(self, case: Any, sample: Any) -> None:
        given = buffers_of(case)
        size = sum(size for address, size in buffers_of(sample).items() if address not in given)
        self._done += 1
        self._total += size
        done, free = self._done, available_bytes()
        mean = self._total / done
        needed = mean * (self._cases - done) * self._copies
        if needed <= free:
            return
        advice = (
            f"The prepared cases need about {mean * self._cases * self._copies / 1e9:,.1f} GB of memory, and only "
            f"{free / 1e9:,.1f} GB are left after {done} of {self._cases}. Give PatchLoader a cache_dir, so that they "
            "are kept on disk."
        )
        if (done >= 3 and needed > _SURELY_TOO_MUCH * free) or free < 4 * mean * self._copies:
            self.refusal = MemoryError(advice)
        elif done >= 3:
            warn_once(self, "memory", advice)
