"""An item of a dataset as the cache sees it: what names it, and the state of the files that it names."""

from __future__ import annotations

import operator
import os
import stat
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from .._core.interop import leaves_in
from .._core.names import file_name
from .._core.urls import is_url, secrets_in, without_secrets
from ..volumes.formats.companions import files_in, with_companions
from ..volumes.formats.zarr import is_zarr
from .fingerprint import digest
from .read_files import content_hash

Stamps = list[list[Any]]  # pairs of a name and a stamp, as JSON has them


class CacheItem(NamedTuple):
    """One case as the patch cache sees it: what identifies it, the fields that are only passed on, and its files."""

    item: Any  # what the front of the chain is given
    identity: Any  # what is hashed
    passed: dict[Any, Any]  # the fields that go around the cache
    sources: Stamps  # their sizes and times, which are the same on every machine that mounts them
    inodes: dict[str, Any]  # with the times of their last changes, which tell two files of one size and time apart
    files: dict[str, str]  # the path behind each name in `sources`
    spellings: list[str]  # the ways in which the paths below the data root may appear in the result
    root: str | None
    secrets: list[str]  # of its URLs


class CacheItems:
    """Turns the cases of a dataset into `CacheItem` values.

    `read_keys` are the fields whose folders count as sources, or None for all.
    """

    def __init__(
        self, cache_dir: Path, read_keys: Collection[Hashable] | None, root: Any, case_keys: Sequence[Hashable] | None
    ) -> None:
        self.root = None if root is None else os.path.abspath(os.path.expanduser(root))
        if self.root is not None and not os.path.isdir(self.root):
            raise ValueError(f"data_root must be the folder that holds the data, but {self.root} is not a folder.")
        self._cache_dir, self._read_keys, self._case_keys = cache_dir, read_keys, case_keys
        self._folder_stamps: dict[str, tuple[str, str]] = {}

    def case(self, item: Any) -> CacheItem:
        passed = {}
        if self._case_keys is not None:
            if not (isinstance(item, Mapping) and any(key in item for key in self._case_keys)):
                raise ValueError(
                    f"case_keys={list(self._case_keys)} names no field of the item {described(item):.200}."
                )
            passed = {key: value for key, value in item.items() if key not in self._case_keys}
            item = {key: value for key, value in item.items() if key in self._case_keys}
        sources, inodes, files, secrets = [], {}, {}, set()
        for key, value in item.items() if isinstance(item, Mapping) else [(None, item)]:
            for path in _named_paths(value):
                if is_url(path):
                    secrets.update(secrets_in(path))
                elif (stamps := self._stamps(key, path)) is not None:
                    name = self._below_root(path) or path
                    sources.append([name, stamps[0]])
                    inodes[name], files[name] = stamps[1], path
        sources.sort(key=operator.itemgetter(0))
        spellings: list[str] = []
        identity = item if self.root is None else self._portable(item, spellings)
        return CacheItem(item, identity, passed, sources, inodes, files, spellings, self.root, sorted(secrets))

    def _stamps(self, key: Hashable, path: str) -> tuple[Any, Any] | None:
        try:
            status = os.stat(path)
        except (OSError, ValueError):  # most strings are not paths
            return None
        if stat.S_ISREG(status.st_mode):
            return _file_stamps(status)
        if (stamps := self._folder_stamps.get(path)) is None:  # too slow to repeat at every fetch
            if not (stat.S_ISDIR(status.st_mode) and self._is_source_folder(key, path)):
                return None
            inside = [(name, *_file_stamps(os.stat(file))) for name, file in files_in(path)]
            stamps = digest([each[:2] for each in inside]), digest([each[2] for each in inside])
            self._folder_stamps[path] = stamps
        return stamps

    def forget_folders(self) -> None:
        """Have each source that is a folder looked through again."""
        self._folder_stamps.clear()

    def _is_source_folder(self, key: Hashable, path: str) -> bool:
        """Other fields may name a folder for results, which changes all the time."""
        if key is None or key in (self._read_keys or ()):
            return True
        if self._read_keys is None and not self._cache_dir.is_relative_to(os.path.abspath(path)):
            return not os.path.samefile(path, ".")
        return is_zarr(path)

    def _below_root(self, path: str) -> str | None:
        if self.root is None or not (full := os.path.abspath(path)).startswith(os.path.join(self.root, "")):
            return None
        return PurePath(full).relative_to(self.root).as_posix()

    def _portable(self, value: Any, spellings: list[str]) -> Any:
        if isinstance(value, Mapping):
            return {key: self._portable(value[key], spellings) for key in sorted(value, key=repr)}
        if isinstance(value, (list, tuple)):
            return [self._portable(item, spellings) for item in value]
        if isinstance(value, (str, os.PathLike)):
            path = os.path.expanduser(value)
            if (name := self._below_root(path)) is not None and os.path.exists(path):
                spellings += (os.fspath(value), str(PurePath(path)))
                return {"below the data root": name}
        return value


def described(item: Any) -> str:
    """The fields of a case for a message, without its voxels and its secrets."""
    if isinstance(item, Mapping):
        return "{" + ", ".join(f"{key!r}: {described(value)}" for key, value in item.items()) + "}"
    is_array = getattr(item, "ndim", 0) > 1
    return without_secrets(file_name(item) or (f"<array {tuple(item.shape)}>" if is_array else repr(item)))


def contents(case: CacheItem) -> dict[str, str]:
    """A hash of each source, by which it is known again after a copy or a change of its rights."""
    is_limited = not case.spellings
    return {
        name: content_hash(case.files[name], (stamp, case.inodes[name]), is_limited) for name, stamp in case.sources
    }


def _named_paths(value: Any) -> Iterator[str]:
    """Every string or path inside `value`, with the files that belong to it."""
    for leaf in leaves_in(value):
        if isinstance(leaf, (str, os.PathLike)):
            yield from with_companions(os.path.expanduser(os.fspath(leaf)))


def _file_stamps(status: os.stat_result) -> tuple[list[int], list[int]]:
    return [status.st_size, status.st_mtime_ns], [status.st_ino, status.st_ctime_ns]
