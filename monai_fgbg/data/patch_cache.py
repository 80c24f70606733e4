"""The dataset that keeps preprocessed volumes on disk and reads only patches from them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any

from monai.data import Dataset, get_track_meta
from monai.transforms import Compose, RandomizableTrait, Transform

from .._core.checks import whole_number
from .._core.naming import root_cause
from .._core.optional import progress_bar
from ..transforms.cropper import Cropper, Cropperd
from ..volumes.formats.blosc import blosc2_module
from .entry_format import DamagedEntryError
from .entry_reader import Entry, open_entry
from .entry_writer import write_entry
from .fingerprint import digest, file_stamp, folder_stamp, named_paths
from .store import Store

_MISSING: Any = object()


class PatchCacheDataset(Dataset):
    """A `PersistentDataset` from which our croppers read only their patches.

    The deterministic start of `transform`, up to the first random transform or cropper of ours, runs once per case.
    Its result is stored in `cache_dir`, and rebuilt when a source file or an argument changes. If one of our croppers
    comes next it is handed `Volume` objects; anything else gets the sample loaded in full.

    Args:
        data: the cases.
        transform: a `Compose`, or a sequence of transforms.
        cache_dir: where entries go. Processes and experiments may share it.
        compression: ``"blosc2"`` trades read time for disk space.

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
    ) -> None:
        super().__init__(data, transform)
        if compression not in (None, "blosc2"):
            raise ValueError(f"compression must be None or 'blosc2', got {compression!r}.")
        if compression:
            blosc2_module()
        if cache_dir is None:
            raise ValueError("cache_dir must be a folder; without one, use MONAI's Dataset.")
        self._store = Store(cache_dir)
        self.cache_dir = self._store.folder
        self._compressed = compression is not None

        chain = self.transform
        steps = chain.transforms if _runs_in_order(chain) else ()
        self._split = next((at for at, step in enumerate(steps) if not _is_cacheable(step)), len(steps))
        prefix = steps[: self._split]
        settings = (chain.map_items, chain.unpack_items, chain.lazy, chain.overrides)
        self._recipe = digest((prefix, settings, compression))
        self._tracked = get_track_meta()  # without metadata, Spacing and its kin give other results
        self._read_keys = set(_keys_of(prefix))
        self._folder_stamps: dict[str, str] = {}

    def prepare(self, num_workers: int = 1, progress: bool = True) -> int:
        """Build the entries that are missing or stale, on `num_workers` threads, and return how many that were.

        It resumes where an earlier run stopped. Processes that call it together share the work, and each returns when
        all is done. A case that fails does not stop the others; the error comes at the end.
        """
        workers = max(whole_number(num_workers, "num_workers", 0), 1)
        failures: dict[int, Exception] = {}

        def attempt(index: int, wait: bool) -> bool | None:
            try:
                return self._fetch(self.data[index], wait, load=False)[1]
            except Exception as error:
                failures[index] = error
                return False

        def outcomes(pool: ThreadPoolExecutor) -> Iterator[bool]:
            taken = []
            for index, built in enumerate(pool.map(lambda index: attempt(index, False), range(len(self)))):
                if built is None:
                    taken.append(index)
                else:
                    yield built
            yield from map(bool, pool.map(lambda index: attempt(index, True), taken))

        pool = ThreadPoolExecutor(workers)
        try:
            results = outcomes(pool)
            built = sum(progress_bar(results, len(self), "Patch cache", "cache") if progress else results)
        finally:
            pool.shutdown(cancel_futures=True)
        if failures:
            first = min(failures)
            raise RuntimeError(
                f"{len(failures)} of {len(self)} cases could not be prepared (positions {sorted(failures)[:20]}). "
                f"The first, {self.data[first]!r:.300}, failed with: {root_cause(failures[first])}"
            ) from failures[first]
        return built

    def _transform(self, index: int) -> Any:
        sample, _ = self._fetch(self.data[index], wait=True, load=True)
        return self.transform(sample, start=self._split)

    def _fetch(self, item: Any, wait: bool, load: bool) -> tuple[Any, bool | None]:
        """The stored sample, and whether it had to be built; None if another is building it and not `wait`."""
        key = digest((item, self._recipe, self._tracked))
        sources = self._sources(item)
        if (sample := self._read(key, sources, load, warn=False)) is not _MISSING:
            return sample, False
        with self._store.claim(key, wait) as claimed:
            if not claimed:
                return None, None
            if (sample := self._read(key, sources, load, warn=True)) is not _MISSING:  # built while we waited
                return sample, False
            self._build(key, item, sources)
            # A miss is served from the file too, so that it cannot differ from a hit.
            return self._serve(open_entry(self._store.path(key))) if load else None, True

    def _build(self, key: str, item: Any, sources: list[Any]) -> None:
        if get_track_meta() != self._tracked:
            raise RuntimeError(
                f"This dataset was made under set_track_meta({self._tracked}), which has changed since, so "
                f"{item!r:.200} would be preprocessed differently. Call prepare() before changing it, and before "
                "starting spawned workers."
            )
        result = self.transform(deepcopy(item), end=self._split, threading=True) if self._split else item
        self._store.publish(key, lambda file: write_entry(file, result, sources, self._compressed))

    def _read(self, key: str, sources: list[Any], load: bool, warn: bool) -> Any:
        try:
            entry = open_entry(self._store.path(key))
            if entry.sources == sources:
                return self._serve(entry) if load else None
        except FileNotFoundError:
            pass
        except DamagedEntryError as error:
            if warn:
                warnings.warn(f"{error} It is built again.", stacklevel=2)
        return _MISSING

    def _serve(self, entry: Entry) -> Any:
        step = next(iter(self.transform.transforms[self._split :]), None) if _runs_in_order(self.transform) else None
        cropper = step.cropper if isinstance(step, Cropperd) else step
        # A lazy crop is merged with the transforms after it, which may then read beyond the patch.
        if not isinstance(cropper, Cropper) or cropper._defers(self.transform.lazy):
            return entry.sample((), (), keep_volumes=False)
        if isinstance(step, Cropperd):
            return entry.sample(step.keys, step._consumed_keys(), keep_volumes=True)
        return entry.sample((None,), (), keep_volumes=True)

    def _sources(self, item: Any) -> list[Any]:
        """The stamps of the files that `item` names, and of the folders that the cached transforms read."""
        stamps: list[Any] = []
        for key, value in item.items() if isinstance(item, Mapping) else [(None, item)]:
            for path in named_paths(value):
                if (stamp := file_stamp(path)) is not None:
                    stamps.append([path, stamp])
                elif (key is None or key in self._read_keys) and os.path.isdir(path):
                    if path not in self._folder_stamps:  # too slow to repeat at every fetch
                        self._folder_stamps[path] = folder_stamp(path)
                    stamps.append([path, self._folder_stamps[path]])
        return sorted(stamps, key=lambda stamp: stamp[0])


def _runs_in_order(step: Any) -> bool:
    """`OneOf` and its kin are subclasses of `Compose` that do not."""
    return isinstance(step, Compose) and type(step).__call__ is Compose.__call__


def _is_cacheable(step: Any) -> bool:
    if _runs_in_order(step):
        return all(map(_is_cacheable, step.transforms))
    return isinstance(step, Transform) and not isinstance(step, (RandomizableTrait, Cropper, Cropperd))


def _keys_of(steps: Sequence[Any]) -> Iterator[Hashable]:
    for step in steps:
        yield from _keys_of(step.transforms) if isinstance(step, Compose) else getattr(step, "keys", ())
