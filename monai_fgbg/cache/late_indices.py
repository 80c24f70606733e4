"""Indices for a cropper that comes after random steps. They are kept in memory, so that no entry changes its name."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from .._core.warnings import warn_once
from ..compiler.front import Unstored
from .entry_reader import Entry

MAX_BYTES = 1 << 30


class LateIndices:
    def __init__(self, indexers: Sequence[Unstored]) -> None:
        self._indexers, self._bytes = indexers, 0
        self._found: dict[tuple[str, str], dict[Hashable, Any]] = {}

    def added_to(self, sample: Any, entry: Entry) -> Any:
        if not self._indexers:
            return sample
        name = entry.path, entry.header["id"]
        if name not in self._found and self._bytes > MAX_BYTES:
            problem = (
                f"The indices of the cases fill {MAX_BYTES >> 20:,} MiB, so further labels are scanned at each fetch."
            )
            warn_once(self, "full", f"{problem} Move the random steps after the crop, and the indices are stored.")
        elif name not in self._found:
            found = {key: value for step in self._indexers for key, value in step(sample).items() if key not in sample}
            self._bytes += sum(
                each.nbytes for own in found.values() for each in (own if isinstance(own, list) else [own])
            )
            self._found[name] = found
        return sample | self._found.get(name, {})
