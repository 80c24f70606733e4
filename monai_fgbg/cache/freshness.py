"""Checking entries by their result.

Each entry belongs to a generation: entries whose writers are known to have behaved alike. A dataset runs the chain
again for one entry of a generation before it uses or joins it. If the result differs, one note marks the whole
generation as stale, so an interrupted rebuild cannot leave a part of it in use.
"""

from __future__ import annotations

import copy
import itertools
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from monai.transforms import Compose

from .._core.names import root_cause
from .._core.steps import step_name
from .._core.warnings import warn
from ..runtime.hidden_draws import watching_generators
from ..transforms.compose import leaves, with_steps
from .cases import CacheItem, contents
from .comparison import as_entry, entries_agree
from .entry_reader import Entry
from .locks import locked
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
        if "generation" not in facts or facts["sources"] != case.sources:
            facts = self._ledger.get(self._name("note", entry)) or self._store.amended(key, facts)
        if "generation" not in facts:
            return self._accepts_format_1(key, entry, case)
        if facts["sources"] != case.sources:
            if "contents" not in facts or facts["contents"] != contents(case):
                return False
            self._amend(key, entry, sources=case.sources, generation=facts["generation"])
        generation = facts["generation"]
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

    def _agrees(self, entry: Entry, case: CacheItem) -> bool | None:
        """None if the chain cannot run here."""
        with ExitStack() as stack:
            try:
                links = entry.header["version"] > 2
                fresh = stack.enter_context(as_entry(self._recipe.run(case.item), self._scratch(), links))
            except Exception as error:
                self._ledger.warn_once(
                    "unchecked",
                    f"The entries in {self._store.folder} are used unchecked, because the stored part of the chain "
                    f"failed: {root_cause(error)} Pass check='none' if it is not meant to run here.",
                )
                return None
            entry.require_intact()
            return entries_agree(entry, fresh)

    def _probe(self, entry: Entry, case: CacheItem, generation: str) -> bool:
        agrees = self._agrees(entry, case)
        if agrees is False:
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
        if agrees is None:
            self._ledger.set(generation)  # used, but not joined
        else:
            self._trust(generation)
        self.wrote(entry)
        return True

    def _condemn(self, generation: str, case: CacheItem) -> None:
        self._ledger.set(f"stale-{generation}")
        with suppress(OSError):  # the rebuild will say that the folder cannot be written
            self._store.write_note(f"{generation}.stale", {"chain": self._recipe.key})
        self._ledger.warn_once(
            "stale",
            f"The chain now gives another result for {case.item!r:.200} than the one in {self._store.folder}, so "
            "something that it depends on has changed. All that it stored is stale and is built again.",
        )

    def _accepts_format_1(self, key: str, entry: Entry, case: CacheItem) -> bool:
        """Threads could mix up the channels of these entries, so each is checked once."""
        if any(source not in case.sources for source in entry.header["sources"]):
            return False
        if self._mode == "none" or self._ledger.get(self._name("unchecked", entry)):
            return True
        agrees = self._agrees(entry, case)
        if agrees is None:
            self._ledger.set(self._name("unchecked", entry))
        elif agrees:
            with self._ledger.turn("probe"):
                self._trust(generation := self._generation() or uuid.uuid4().hex)
            facts = facts_of(self._recipe, case, generation)
            self._amend(key, entry, sources=case.sources, checksums=entry.checksums(), **facts)
            self.wrote(entry)
        else:
            self._ledger.warn_once(
                "format 1",
                f"An entry that an earlier release stored for {case.item!r:.200} is not what the chain gives. "
                "It is built again, as are any others like it.",
            )
        return agrees is not False

    def _amend(self, key: str, entry: Entry, **facts: Any) -> None:
        note = {"id": entry.header["id"], **facts}
        try:
            self._store.write_note(key, note)
        except OSError:
            self._ledger.set(self._name("note", entry), entry.header | note)


def facts_of(recipe: Recipe, case: CacheItem, generation: str) -> dict[str, Any]:
    """The fields of a header that say where an entry came from."""
    steps = [step_name(step) for step in leaves(recipe.front)]
    facts = {"chain": recipe.key, "steps": steps, "generation": generation, "cwd": os.getcwd()}
    return facts | {"contents": contents(case), "spellings": case.spellings} if case.spellings else facts


class Ledger:
    """Named values that are set once. The cache folder is no place for them, as it may be read-only."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="monai_fgbg-"))
        self._known: dict[str, Any] = {}
        weakref.finalize(self, _remove, self.folder, os.getpid())

    def get(self, name: str) -> Any:
        if name not in self._known:
            with suppress(OSError, ValueError):  # not set, or being set just now
                self._known[name] = json.loads((self.folder / name).read_bytes())
        return self._known.get(name)

    def set(self, name: str, value: Any = True) -> None:
        self._known[name] = value
        with suppress(OSError), open(self.folder / name, "w") as file:  # a pickled dataset can outlive the folder
            json.dump(value, file)

    def turn(self, name: str) -> Any:
        """A context that only one thread of one worker is in at a time."""
        return locked((self.folder if self.folder.is_dir() else Path(os.devnull)) / f"{name}.lock")

    def warn_once(self, name: str, message: str) -> None:
        if not self.get(f"said-{name}"):
            self.set(f"said-{name}")
            warn(message, stacklevel=2)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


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
