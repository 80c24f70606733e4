"""How much memory prepared cases take, and whether all of them will fit."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._core.arrays import plain
from .._core.warnings import warn_once
from ..index.compact import CompactIndex
from ..volumes.volume import Volume

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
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
    """What this process can still take: the least that the machine, its container and its own limits leave it.

    Outside Linux, only the size of the machine's memory is known, and on Windows nothing.
    """
    found = [math.inf]
    for measure in (_of_machine, _of_groups, _of_address_space):
        with suppress(OSError, KeyError, ValueError, AttributeError):
            found += measure()
    return min(found)


def _of_machine() -> Iterator[int]:
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield _table(_PROC / "meminfo")["MemAvailable:"] * 1024


def _of_groups() -> Iterator[int]:
    """Version 2 of cgroups has one tree, and version 1 has one for each controller."""
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        group = _CGROUPS / controllers / path.lstrip("/")
        for folder in (group, *group.parents):  # a container sees its own group as the root
            with suppress(OSError, KeyError, ValueError):  # most have no limit
                yield int((folder / limit).read_text()) - _table(folder / "memory.stat")[used]


def _of_address_space() -> Iterator[int]:
    """Some schedulers set `ulimit -v`."""
    limit = (_PROC / "self/limits").read_text().partition("Max address space")[2].split()[0]
    yield int(limit) - int((_PROC / "self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")


def _table(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}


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
