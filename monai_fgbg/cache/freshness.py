"""Whether an entry is what the chain would give now: by its sources, by what the user's steps have read, and by result.

Each entry belongs to a generation: entries whose writers are known to have behaved alike. A dataset runs the chain
again for one entry of a generation before it uses or joins it. If the result differs, one note marks the whole
generation as stale, so an interrupted rebuild cannot leave a part of it in use.
"""

from __future__ import annotations

import copy
import itertools
import os
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monai.transforms import Compose

from .._core.permissions import Readers, readers_of
from .._core.steps import step_name
from ..runtime.hidden_draws import watching_generators
from ..transforms.compose import leaves, with_steps
from ..volumes.formats.companions import files_behind
from .cases import CacheItem, contents, described
from .comparison import as_entry, entries_agree
from .dependencies import Reads, changed_file, files_read
from .entry_reader import Entry
from .ledger import Ledger
from .recipe import Recipe
from .store import Store

CHECKS = ("probe", "all", "none")


class Checker:
    """Decides whether a stored entry is still fresh, by its sources and, as `mode` asks, by running the chain again."""

    def __init__(self, store: Store, ledger: Ledger, recipe: Recipe, mode: str) -> None:
        self._store, self._ledger, self._recipe, self._mode = store, ledger, recipe, mode

    def accepts(self, key: str, entry: Entry, case: CacheItem) -> bool:
        """Whether `entry` is what the chain would give now. It may raise DamagedEntryError."""
        facts = entry.header
        if "generation" not in facts or not _has_stamps_of(facts, case):
            facts = self._ledger.get(self._name(key, entry)) or self._store.amended(key, facts)
        if "generation" not in facts:
            return self._accepts_format_1(key, entry, case)
        if not _has_stamps_of(facts, case):
            may_be_copies = "spellings" in facts and not facts.get("has_links")  # a link does not follow a copy
            if not (may_be_copies or facts["sources"] == case.sources) or facts.get("contents") != contents(case):
                return False
            self._amend(key, entry, case)
        reads = {} if self._mode == "none" else facts.get("reads", {})
        # A changed file may concern one case, so it must not fail the probe. A memo has its value only after that.
        return (
            self._is_unchanged(changed_file(reads, case))
            and self._is_trusted(entry, case, facts["generation"])
            and self._is_unchanged(self._recipe.dependencies.changed_value(reads))
        )

    def _is_unchanged(self, changed: str | None) -> bool:
        if changed is not None:
            self._ledger.warn_once(
                "stale",
                f"The stored part of the chain reads {changed}, which has changed. Each entry in {self._store.folder} "
                "that depends on it is stale and is built again. If it cannot affect the result, keep it out of the "
                "stored steps, or pass check='none'.",
            )
        return changed is None

    def _is_trusted(self, entry: Entry, case: CacheItem, generation: str) -> bool:
        verdict = self._name("entry", entry) if self._mode == "all" else generation
        if self._ledger.get(verdict):
            return self._mode != "all" or not self._is_stale(generation)
        with self._ledger.turn(verdict if self._mode == "all" else "probe"):
            if self._is_stale(generation):
                return False
            return bool(self._mode == "none" or self._ledger.get(verdict) or self._probe(entry, case, generation))

    @contextmanager
    def writing(self, position: int, look_at: Callable[[Collection[Any]], None]) -> Iterator[str]:
        """The generation for a new entry. `look_at` tries the entries of the dataset, starting at some positions.

        The first entry of a new generation is built while other ranks wait, so that they can check it and join.
        """
        if (generation := self._generation()) is None:
            with self._store.claim(self._recipe.key):
                if self._generation() is None and self._mode != "none":
                    look_at((self._store.note(self._recipe.key) or {}).values())
                if (generation := self._generation()) is None:
                    generation = uuid.uuid4().hex
                    self._trust(generation)
                    yield generation
                    self._store.write_note(self._recipe.key, {"first position": position})
                    return
        yield generation

    def has_generation(self) -> bool:
        return self._generation() is not None

    def wrote(self, entry: Entry) -> None:
        if self._mode == "all":
            self._ledger.set(self._name("entry", entry))

    def _name(self, kind: str, entry: Entry) -> str:
        return f"{kind}-{self._recipe.key}-{entry.header['id']}"

    def _generation(self) -> str | None:
        """The one that this dataset writes: the first that it came to trust and has not found stale since."""
        return self._ledger.get(self._next_slot())

    def _next_slot(self) -> str:
        slots = (f"writing-{self._recipe.key}-{number}" for number in itertools.count())
        return next(slot for slot in slots if not self._ledger.get(f"stale-{self._ledger.get(slot)}"))

    def _trust(self, generation: str) -> None:
        self._ledger.set(generation)
        if self._generation() is None:
            self._ledger.set(self._next_slot(), generation)

    def _is_stale(self, generation: str) -> bool:
        return bool(self._ledger.get(f"stale-{generation}")) or self._store.is_stale(generation)

    def _scratch(self) -> Path:
        work = self._store.folder / "work"
        return work if os.access(work, os.W_OK) else self._ledger.folder

    def _agrees(self, entry: Entry, case: CacheItem) -> bool:
        with as_entry(self._recipe.run(case)[0], self._scratch(), links=entry.header["version"] > 2) as fresh:
            return entries_agree(entry, fresh)

    def _probe(self, entry: Entry, case: CacheItem, generation: str) -> bool:
        if not self._agrees(entry, case):
            with self._recipe.borrow(case.item) as front:
                step = random_step(front, case.item, self._scratch())
            if step is None:
                self._condemn(generation, case)
                return False
            self._ledger.warn_once(
                "random",
                f"{step} gives another result each time, but it is in the stored part of the chain, so the cache holds "
                "one outcome for each case and cannot be checked. Make it a monai.transforms.Randomizable, or move it "
                "after the crop.",
            )
        self._trust(generation)
        self.wrote(entry)
        return True

    def _condemn(self, generation: str, case: CacheItem) -> None:
        self._ledger.set(f"stale-{generation}")
        with suppress(OSError):  # the rebuild will say that the folder cannot be written
            self._store.write_note(f"{generation}.stale", {"chain": self._recipe.key})
        self._ledger.warn_once(
            "stale",
            f"The chain now gives another result for {described(case.item):.200} than the one in "
            f"{self._store.folder}. All that it stored is stale and is built again.",
        )

    def _accepts_format_1(self, key: str, entry: Entry, case: CacheItem) -> bool:
        """Threads could mix up the channels of these entries, so each is checked once."""
        if any(source not in case.sources for source in entry.header["sources"]):
            return False
        if self._mode == "none":
            return True
        if agrees := self._agrees(entry, case):
            with self._ledger.turn("probe"):
                self._trust(generation := self._generation() or uuid.uuid4().hex)
            self._amend(key, entry, case, checksums=entry.checksums(), **facts_of(self._recipe, case, generation))
            self.wrote(entry)
        else:
            self._ledger.warn_once(
                "format 1",
                f"The entry of an earlier release for {described(case.item):.200} is not what the chain gives. "
                "It is built again, as are any others like it.",
            )
        return agrees

    def _amend(self, key: str, entry: Entry, case: CacheItem, **facts: Any) -> None:
        """Note that `entry` is of the sources of `case` as they are now, whose rights may have changed too."""
        note = self._store.amended(key, {"id": entry.header["id"]}) | facts
        note |= {"sources": case.sources, "inodes": case.inodes}
        self._ledger.set(self._name(key, entry), entry.header | note)  # another machine may see other inodes
        readers = readers_for(case, entry.header.get("reads", {}), self._store.folder)
        with suppress(OSError):  # the cache may be read-only
            self._store.write_note(key, note, readers)
            readers.restrict(entry.path)


def facts_of(recipe: Recipe, case: CacheItem, generation: str) -> dict[str, Any]:
    """The fields of a header that say where an entry came from."""
    steps = [step_name(step) for step in leaves(recipe.front)]
    facts: dict[str, Any] = {"chain": recipe.key, "steps": steps, "generation": generation, "cwd": os.getcwd()}
    facts |= {"inodes": case.inodes, "contents": contents(case)}
    return facts | {"spellings": case.spellings} if case.spellings else facts


def _has_stamps_of(facts: dict[str, Any], case: CacheItem) -> bool:
    return facts["sources"] == case.sources and facts.get("inodes", case.inodes) == case.inodes


def readers_for(case: CacheItem, reads: Reads, folder: Path) -> Readers:
    """Who may read what is stored of `case` in `folder`, for which the chain has also read `reads`."""
    if case.secrets:
        return Readers(everyone=False)
    return readers_of([*files_behind(case.files.values()), *files_read(reads, case)], folder)


REPEATS_IF_DRAWING = 16  # a coin can land on one side a few times


def random_step(front: Compose, item: Any, scratch: Path) -> str | None:
    """The name of the first step of `front` whose result changes when it is run again on the same input."""
    data = item
    for step in leaves(front):
        alone = with_steps(front, [step])
        with watching_generators(step) as drawn:
            result = alone(copy.deepcopy(data))
        if varies(alone, data, result, scratch, REPEATS_IF_DRAWING if drawn else 1):
            return step_name(step)
        data = result
    return None


def varies(chain: Compose, data: Any, result: Any, scratch: Path, repeats: int = 1) -> bool:
    """Whether `chain`, which has made `result` of `data`, makes something else of it in one of `repeats` runs."""
    with suppress(TypeError), as_entry(result, scratch) as first:  # what lies between steps need not be storable
        for _ in range(repeats):
            with as_entry(chain(copy.deepcopy(data)), scratch) as again:
                if not entries_agree(first, again):
                    return True
    return False
