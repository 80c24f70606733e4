"""How much memory prepared cases take, and how much they may take."""

from __future__ import annotations

import importlib
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._core.arrays import plain
from .._core.interop import leaves_in
from ..index.compact import CompactIndex
from ..volumes.volume import Volume

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def buffers_of(value: Any) -> dict[int, int]:
    """The address and size of each block of the host's memory that `value` keeps alive."""
    sizes = {}
    for leaf in leaves_in(value):
        leaf = getattr(leaf._reader, "tensor", None) if isinstance(leaf, Volume) else leaf
        if isinstance(leaf, torch.Tensor) and (storage := plain(leaf).untyped_storage()).device.type == "cpu":
            sizes[storage.data_ptr()] = storage.nbytes()
        elif isinstance(leaf, (np.ndarray, CompactIndex)):
            sizes[leaf.ctypes.data if isinstance(leaf, np.ndarray) else id(leaf)] = leaf.nbytes
    return sizes


def available_bytes() -> float:
    """What this process can still take: the least that the machine, its container and its own limits leave it."""
    found = [math.inf]
    for measure in (_of_machine, _of_groups, _of_address_space):
        with suppress(OSError, KeyError, ValueError, AttributeError):
            found += measure()
    return min(found)


def _of_machine() -> Iterator[int]:
    if sys.platform == "linux":
        yield _table(_PROC / "meminfo")["MemAvailable:"] * 1024
    else:  # only other systems require psutil
        yield importlib.import_module("psutil").virtual_memory().available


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


class MemoryBudget:
    """Lets prepared cases take a `share` of the memory that is free now, among the ranks on this machine."""

    def __init__(self, share: float) -> None:
        free = available_bytes()
        self._most = free * share / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._least_free = 0 if math.isinf(free) else free * (1 - share)  # others take memory too
        self._sizes: dict[int, int] = {}
        self._taken = 0

    def admits(self, position: int, case: Any, sample: Any) -> bool:
        """Whether `sample` may be kept for `position`, in the place of any earlier one. What `case` holds is free."""
        given = buffers_of(case)
        size = sum(size for address, size in buffers_of(sample).items() if address not in given)
        growth = size - self._sizes.get(position, 0)
        if growth > 0 and (self._taken + growth > self._most or available_bytes() < self._least_free):
            return False
        self._sizes[position], self._taken = size, self._taken + growth
        return True
