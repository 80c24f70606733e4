"""The dataset that keeps preprocessed volumes on disk and reads only patches from them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from monai.config import KeysCollection
from monai.data import Dataset, get_track_meta
from monai.transforms import Compose
from monai.utils import ensure_tuple

from .._core.checks import whole_number
from .._core.copies import replicate
from .._core.names import root_cause
from ..rules.rule import Allow, checked_allow, running_chain
from ..runtime.per_thread import threads_for
from ..volumes.formats.blosc import blosc2_module
from .access_plan import reads_of, why_slow
from .cases import CacheItem, CacheItems, described
from .entry_reader import Entry
from .freshness import CHECKS, Checker
from .integrity import Verifier
from .ledger import Ledger
from .preparation import prepare_all
from .recipe import Recipe
from .store import Store
from .stored_front import StoredFront

ATTEMPTS = 10
_EDITED = (
    "The stored part of the chain, or a global value that it names, was changed while the dataset was in use. Its "
    "cases are prepared and stored again after each such change."
)


class PatchCacheDataset(Dataset):
    """A `PersistentDataset` from which our croppers read only their patches.

    The deterministic start of `transform`, up to the first random transform or cropper of ours, runs once per case.
    Its result is stored in `cache_dir`, and rebuilt when a source, the chain, or a value or file that it reads changes.
    If one of our croppers comes next it is handed `Volume` objects; anything else gets the sample loaded in full.

    Args:
        data: the cases.
        transform: a `Compose`, or a sequence of transforms.
        cache_dir: where entries go. Processes and experiments may share it.
        compression: ``"blosc2"`` trades read time for disk space.
        check: before stored entries are used, the chain runs again on one of them (``"probe"``), on each of them
            (``"all"``), or not at all (``"none"``), which also ignores changes to what the user's steps read.
        data_root: the folder that holds the data. Entries then stay valid when it is moved or copied.
        case_keys: the only fields of an item that the stored part of the chain is given. The others are added
            afterwards, so they can change without a rebuild.
        allow: the name of a rule, or several, whose input is to give MONAI's result and not be refused.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> dataset = PatchCacheDataset([case], RandSpatialCropd(["image", "label"], 4), "cache")
        >>> dataset[0]["image"].shape
        torch.Size([1, 4, 4])
    """

    transform: Compose

    def __init__(
        self,
        data: Sequence[Any],
        transform: Sequence[Callable[..., Any]] | Callable[..., Any],
        cache_dir: str | os.PathLike[str],
        *,
        compression: str | None = None,
        check: str = "probe",
        data_root: str | os.PathLike[str] | None = None,
        case_keys: KeysCollection | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(data, transform)
        if compression not in (None, "blosc2"):
            raise ValueError(f"compression must be None or 'blosc2', got {compression!r}.")
        if compression:
            blosc2_module()
        if cache_dir is None:
            raise ValueError("cache_dir must be a folder; without one, use MONAI's Dataset.")
        if check not in CHECKS:
            raise ValueError(f"check must be one of {CHECKS}, got {check!r}.")
        self._store, self._ledger = Store(cache_dir), Ledger()
        self.cache_dir = self._store.folder
        self._check, self._data_root = check, data_root
        self._case_keys = None if case_keys is None else ensure_tuple(case_keys)
        self._used, self._passes = False, _Passes()
        self._front = self._stored_front(Recipe(self.transform, compression, get_track_meta(), checked_allow(allow)))

    def _arguments(self) -> dict[str, Any]:
        """Those that give another dataset the same folder and options."""
        options = {"check": self._check, "data_root": self._data_root, "case_keys": self._case_keys}
        recipe = self._front.recipe
        return {"cache_dir": self.cache_dir, "compression": recipe.compression, "allow": recipe.allowed, **options}

    def _stored_front(self, recipe: Recipe) -> StoredFront:
        cases = CacheItems(self.cache_dir, recipe.read_keys(), self._data_root, self._case_keys)
        checker = Checker(self._store, self._ledger, recipe, self._check)
        return StoredFront(self._store, recipe, cases, checker, Verifier(self._store, self._ledger))

    def _follow_edits(self) -> bool:
        """Take on a chain that was changed since it was named, so that nothing is stored under the old name."""
        recipe = self._front.recipe
        changed = not recipe.is_made_from(self.transform) or recipe.was_edited()
        if changed:
            self._front = self._stored_front(Recipe(self.transform, recipe.compression, recipe.tracked, recipe.allowed))
        return changed

    def prepare(self, num_workers: int = 1, progress: bool = True) -> int:
        """Build the entries that are missing or stale, on `num_workers` threads, and return how many that were.

        It resumes where an earlier run stopped. Processes that call it together share the work, and each returns when
        all is done. A case that fails does not stop the others; the error comes at the end.
        """
        workers = max(whole_number(num_workers, "num_workers", 0), 1)
        self._follow_edits()
        front = self._front
        workers = threads_for(front.recipe.chains, workers)

        def build(position: int, wait: bool) -> bool | None:
            case = front.cases.case(self.data[position])
            if front.find(case):
                return False
            built = front.build(self.data, position, case, wait)
            return None if built is None else built.is_new

        with front.recipe.running():
            built = prepare_all(build, self.data, workers, "Patch cache" if progress else None)
            if built and self._check == "all":  # a late case may have shown that earlier ones are stale too
                built += prepare_all(build, self.data, workers, None)
        return built

    def _transform(self, index: int) -> Any:
        with running_chain(self._front.recipe.allowed):
            return self._fetch(index, lambda sample, _: self._front.recipe.finish(sample))

    def _fetch(self, index: int, use: Callable[[Any, Entry], Any]) -> Any:
        """Call `use` with the stored sample and its entry; again if that is found damaged, or is replaced meanwhile."""
        if self._passes.begin_at(index) or not self._front.recipe.is_made_from(self.transform):
            began, key = time.monotonic(), self._front.recipe.key
            if self._follow_edits() and self._used and self._front.recipe.key != key:
                self._ledger.warn_once("edited", _EDITED)
            self._passes.note_look(began)
        for attempts_left in reversed(range(ATTEMPTS)):
            entry, case = self._entry(index)
            try:
                return use(self._sample(entry, case), entry)
            except Exception as error:
                if not (attempts_left and self._front.is_at_fault(entry, root_cause(error))):
                    raise

    def _entry(self, index: int) -> tuple[Entry, CacheItem]:
        item = self.data[index]
        for _ in range(ATTEMPTS):
            front = self._front
            case = front.cases.case(item)
            if (entry := front.find(case)) is not None:
                return entry, case
            # A miss is served from the file too, so that it equals a hit.
            built = None if self._follow_edits() else front.build(self.data, index, case)
            if (
                built
                and built.entry
                and (now := front.cases.case(item)).sources == case.sources
                and now.inodes == case.inodes
            ):
                return built.entry, case
        raise OSError(f"The files of {described(item):.200}, or its entry in {self.cache_dir}, keep changing.")

    def _sample(self, entry: Entry, case: CacheItem) -> Any:
        rest = self._front.recipe.rest
        reads = reads_of(rest)
        cropped, consumed = reads or ((), ())
        sample = entry.sample(cropped, consumed, keep_volumes=reads is not None)
        sample = self._front.recipe.late_indices.added_to(sample, entry)
        if case.passed:
            if not isinstance(sample, dict):
                raise ValueError("case_keys needs a chain whose stored part returns one dictionary.")
            sample = replicate(case.passed, 1)[0] | sample
        if not self._used:
            self._used = True
            if reason := why_slow(rest, sample):
                self._ledger.warn_once("slow", f"Every fetch from the patch cache reads whole volumes: {reason}.")
        return sample


class _Passes:
    """Tells when to look for edits of the chain: at the first fetch of a process, and when a case comes again."""

    FREE_LOOKS = 4  # later ones wait until they take only this share of the time, since a pass may be a single fetch
    SHARE = 0.005

    def __init__(self) -> None:
        self._fetched: set[int] = set()
        self._process, self._looks, self._next_look = 0, 0, 0.0

    def begin_at(self, index: int) -> bool:
        is_due = index in self._fetched and (self._looks < self.FREE_LOOKS or time.monotonic() >= self._next_look)
        if is_new := is_due or self._process != os.getpid():
            self._fetched, self._process = set(), os.getpid()
        self._fetched.add(index)
        return is_new

    def note_look(self, began: float) -> None:
        self._looks, self._next_look = self._looks + 1, began + (time.monotonic() - began) / self.SHARE
