"""The entries of one chain in a cache folder: finding one that is right, and building one."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._core.permissions import Readers
from .._core.warnings import warn
from ..volumes.formats.reader import file_at_fault, stamp_of
from .cases import CacheItem, CacheItems
from .entry_format import revealing, with_strings
from .entry_reader import Entry, close_idle_maps, open_entry, open_unpublished
from .entry_writer import write_entry
from .freshness import Checker, facts_of, readers_for
from .integrity import Verifier
from .recipe import Recipe
from .store import Store

POSITIONS_TRIED = 32


class Built(NamedTuple):
    """The `entry` of a case, if one could be had, and whether this call has written it."""

    entry: Entry | None  # None if it could not be opened again
    is_new: bool


# Slots keep MONAI's loader, which seeds whatever it finds in a dataset's attributes, from seeding the parts again.
@dataclass(frozen=True, slots=True)
class StoredFront:
    """Finds the entry of a case in the `store`, or runs the cached front of the chain and writes one."""

    store: Store
    recipe: Recipe
    cases: CacheItems
    checker: Checker
    verifier: Verifier

    def find(self, case: CacheItem, loud: bool = False) -> Entry | None:
        key = self.recipe.entry_key(case)
        path = self.store.path(key)
        try:
            status = os.stat(path)
            entry = open_entry(path, status)
            self.verifier.use(key, entry, status, partial(self._readers, case, entry.header))
            _adapt(entry, case)
            if not self.checker.accepts(key, entry, case):
                return None
        except FileNotFoundError:
            return None
        except OSError as error:
            if file_at_fault(error) != path or isinstance(error, PermissionError):
                raise
            if loud:
                warn(f"{error} It is built again.", stacklevel=2)
            return None
        return entry

    def build(self, items: Sequence[Any], position: int, case: CacheItem, wait: bool = True) -> Built | None:
        """None if another is building the entry and not `wait`."""
        key = self.recipe.entry_key(case)
        with self.store.claim(key, wait) as claimed:
            if not claimed:
                return None
            if entry := self.find(case, loud=True):  # built while we waited
                return Built(entry, is_new=False)
            with self.checker.writing(position, partial(self._look_for_generation, items)) as generation:
                facts, (result, reads) = facts_of(self.recipe, case, generation), self.recipe.run(case)
                entry = self._publish(key, result, case, facts | ({"reads": reads} if reads else {}))
            if entry is not None:
                self.checker.wrote(entry)
                self.verifier.vouch_for(key, entry)
                _adapt(entry, case)
        return Built(entry, is_new=True)

    def _publish(self, key: str, sample: Any, case: CacheItem, facts: dict[str, Any]) -> Entry | None:
        """The entry is opened before it has its name, so that it serves us even if it is pruned or replaced at once."""
        path, opened = self.store.path(key), []

        def write(file: BinaryIO) -> None:
            write_entry(file, sample, case.sources, self.recipe.compression is not None, secrets=case.secrets, **facts)
            file.flush()
            os.utime(file.name, (time.time(), time.time() - 1))  # so that a write within one tick of the clock shows
            if os.name == "posix":  # Windows renames no file that is mapped
                opened.append(open_unpublished(file, path))

        if os.path.exists(path):
            close_idle_maps()
        self.store.publish(key, write, self._readers(case, facts))
        with suppress(OSError):
            return opened[0] if opened else open_entry(path)
        return None

    def _readers(self, case: CacheItem, facts: dict[str, Any]) -> Readers:
        return readers_for(case, facts.get("reads", {}), self.store.folder)

    def _look_for_generation(self, items: Sequence[Any], hints: Collection[Any]) -> None:
        """Check some entry that is there already, so that new ones can join its generation."""
        hinted = [hint for hint in hints if isinstance(hint, int) and -len(items) <= hint < len(items)]
        spread = range(0, len(items), -(-len(items) // POSITIONS_TRIED)) if hints else ()
        for position in (*hinted, *spread):
            with suppress(Exception):  # that case will have its own turn to fail
                self.find(self.cases.case(items[position]))
            if self.checker.has_generation():
                return

    def remove(self, item: Any) -> None:
        """Delete the entry of `item`, if there is one and we may."""
        key = self.recipe.entry_key(self.cases.case(item))
        with suppress(OSError), self.store.claim(key):
            close_idle_maps()
            os.unlink(self.store.path(key))

    def is_at_fault(self, entry: Entry, error: BaseException) -> bool:
        """Whether `error` came from `entry` being damaged, replaced or removed. A damaged one is removed."""
        if file_at_fault(error) != entry.path:
            return False
        with suppress(FileNotFoundError), self.store.claim(Path(entry.path).stem):
            if stamp_of(os.stat(entry.path)) == entry.stamp:
                try:
                    os.unlink(entry.path)
                except PermissionError:  # as on Windows, while this very read has it mapped
                    raise OSError(f"{error} It cannot be removed now. Delete it, and run again.") from error
                warn(f"{error} It is built again.", stacklevel=2)
        return True


def _adapt(entry: Entry, case: CacheItem) -> None:
    """Give the sample in `entry` the paths that `case` has after a move, and the secrets of its URLs."""
    if (spellings := entry.header.get("spellings", case.spellings)) != case.spellings:
        moved = dict(zip(spellings, case.spellings))
        entry.tree = with_strings(entry.tree, lambda text: moved.get(text, text))
    if case.secrets:
        entry.tree = with_strings(entry.tree, partial(revealing, case.secrets))
