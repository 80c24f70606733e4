"""The stored part of a chain: its name, and running it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from monai.data import get_track_meta
from monai.transforms import Compose, MapTransform

from .._core.steps import keys_of
from .._core.warnings import check_if_due, warn_once
from ..compiler.fixed_steps import checked_front
from ..compiler.front import Indexing, Unstored
from ..compiler.frontend.copies import OURS, own_copy
from ..compiler.lazy_modes import with_nearest_kept
from ..runtime.autocast import with_autocast_in_users_steps, without_autocast
from ..runtime.per_thread import PerThread
from ..transforms.compose import InOrder, leaves, split, with_steps
from .array_digest import digest_once
from .cases import CacheItem, described
from .dependencies import Dependencies, Reads
from .entry_reader import Entry
from .fingerprint import digest


class Recipe:
    """The front of `chain` as it is now. `key` names it."""

    def __init__(self, chain: Compose, compression: str | None, tracked: bool, allowed: frozenset[str]) -> None:
        corrected = with_nearest_kept(chain)[0]
        front, self.rest, self.allowed = checked_front(corrected, allowed), split(corrected)[1], allowed
        front.refuse_if_wrong()
        self.front = with_steps(front, [step for step in front.transforms if not isinstance(step, Unstored)])
        unstored = [step for step in front.transforms if isinstance(step, Unstored)]
        self.late_indices = LateIndices([each for each in unstored if isinstance(each.step, Indexing)])
        self.compression = compression
        self.tracked = tracked  # without metadata, Spacing and its kin give other results
        self._settings: tuple[Any, ...] = (chain.map_items, chain.unpack_items, chain.lazy, corrected.overrides)
        self._settings += (front._allowed,) if front._allowed else ()  # such an entry may hold what others refuse
        self._chain, self._steps = chain, chain.transforms
        self.key = self._digest()
        self._after_last_run: str | None = self.key
        self._running: list[None] = []
        self.chains = PerThread(self.front)
        self.dependencies = Dependencies(self.front)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_after_last_run": None, "_running": []}  # a new process has other globals

    def _digest(self) -> str:
        return digest((self.front.transforms, self._settings, self.compression))

    def is_made_from(self, chain: Compose) -> bool:
        return chain is self._chain and chain.transforms is self._steps

    def was_edited(self) -> bool:
        """Whether the front or a value that it reads has changed, other than by running: a step may count its calls."""
        if self._running:
            return False
        is_other = self._after_last_run not in (None, self._digest())
        return (self.dependencies.were_edited() or is_other) and not self._running

    def finish(self, sample: Any) -> Any:
        """`sample` after the rest of the chain. Now and again, our cropper first applies its rules for MONAI's."""
        first = next(leaves(self.rest), None)
        if isinstance(first, MapTransform) and type(first) in OURS and isinstance(sample, dict):
            check_if_due(first, "rules", lambda: own_copy(first, {}, lambda _: True)(dict(sample)))
        with without_autocast():
            return (self.rest if isinstance(self.rest, InOrder) else with_autocast_in_users_steps(self.rest))(sample)

    def entry_key(self, case: CacheItem) -> str:
        return digest_once((case.identity, self.key, self.tracked))

    def read_keys(self) -> set[Hashable] | None:
        """The fields that the front works on; None if a step does not say."""
        keys = list(map(keys_of, leaves(self.front)))
        return set(itertools.chain(*keys)) if all(keys) else None

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running.append(None)
        try:
            yield
        finally:
            if len(self._running) == 1:
                self._after_last_run = self._digest()
            self._running.pop()

    @contextmanager
    def borrow(self, item: Any) -> Iterator[Compose]:
        if get_track_meta() != self.tracked:
            raise RuntimeError(
                f"This dataset was made under set_track_meta({self.tracked}), which has changed since, so "
                f"{described(item):.200} would be preprocessed differently. Call prepare() before changing it, and "
                "before starting spawned workers."
            )
        with self.running(), self.chains.borrow() as front:
            yield front

    def run(self, case: CacheItem) -> tuple[Any, Reads]:
        """What the front makes of `case`, and what the user's steps have read for that."""
        with self.borrow(case.item) as front, self.dependencies.recording(front, case) as reads:
            return front(copy.deepcopy(case.item) if front.transforms else case.item), reads


MAX_BYTES = 1 << 30


class LateIndices:
    """Adds to a sample the indices that its entry does not store, and remembers them for the next fetch."""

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
