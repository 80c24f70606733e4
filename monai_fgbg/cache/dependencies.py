"""What a user's steps have read beside their case. Each entry keeps that, and is stale once any of it changes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from monai.transforms import Compose

from .._core.file_states import State, state_of
from .cases import CacheItem
from .read_files import watching_opens, what_was_read
from .read_values import is_number, values_read_by

Reads = dict[str, Any]  # the field "reads" of a header

_ROOT = "<data_root>"


class Dependencies:
    """Records and compares what `front` reads.

    A value that changes while the front runs is a counter, a log or a memo, and is not compared. Since a memo may
    hold what the run has read from files, all later runs count as having read those.
    """

    def __init__(self, front: Compose) -> None:
        self._front = front
        self._hashes: dict[str, set[str]] | None = None  # all that each value has had since it was last edited
        self._written: set[str] = set()  # names of values, and paths
        self._memorized: dict[str, State] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hashes": None}  # a new process has other globals

    def _known(self) -> dict[str, set[str]]:
        if self._hashes is None:
            self._hashes = {name: {hashed} for name, hashed in values_read_by(self._front).hashes.items()}
        return self._hashes

    def _edited(self, hashes: dict[str, str]) -> list[str]:
        known = self._known()
        return [name for name, hashed in hashes.items() if hashed not in known.get(name, ())]

    def were_edited(self) -> bool:
        """Whether a value has changed since the first call, other than by a run."""
        return bool(self._known() and set(self._edited(values_read_by(self._front).hashes)) - self._written)

    @contextmanager
    def recording(self, front: Compose, case: CacheItem) -> Iterator[Reads]:
        """Yields what is afterwards known of a run of `front`, which is this thread's copy, on `case`."""
        reads: Reads = {}
        if not (known := self._known()):
            yield reads
            return
        before, paths = values_read_by(front)
        known |= {name: {before[name]} for name in self._edited(before) if name not in self._written}
        named = {path: state_of(path) for path in paths}
        with watching_opens() as opens:
            yield reads
        after = values_read_by(front).hashes
        changed = {name for name, hashed in after.items() if before.get(name, hashed) != hashed}
        for name in changed | (new := after.keys() - before.keys()):
            known.setdefault(name, set()).add(after[name])
        self._written |= changed | new | opens.written
        self._written |= {path for path, state in named.items() if state_of(path) != state}
        files = {path: state for path, state in opens.read.items() if not _is_source(path, case)}
        if new or not all(is_number(before[name]) for name in changed):
            self._memorized = files | self._memorized
        files = named | self._memorized | files
        reads["values"] = {name: hashed for name, hashed in after.items() if name not in self._written}
        reads["files"] = {
            _portable(path, case): [state, what_was_read(path, state)]
            for path, state in files.items()
            if path not in self._written
        }

    def changed_value(self, reads: Reads) -> str | None:
        """The name of a value that is no longer as in `reads`."""
        return next(iter(self._edited(reads["values"])), None) if reads else None


def changed_file(reads: Reads, case: CacheItem) -> str | None:
    """The path of a file that is no longer as in `reads`."""
    for path, (state, content) in files_read(reads, case).items():
        if (now := state_of(path)) != state and (content is None or what_was_read(path, now) != content):
            return path
    return None


def files_read(reads: Reads, case: CacheItem) -> dict[str, Any]:
    """What `reads` has of each file, by the path that it has now."""
    return {name.replace(_ROOT, case.root or _ROOT, 1): known for name, known in reads.get("files", {}).items()}


def _portable(path: str, case: CacheItem) -> str:
    is_below = case.root is not None and path.startswith(os.path.join(case.root, ""))
    return _ROOT + path.removeprefix(case.root or "") if is_below else path


def _is_source(path: str, case: CacheItem) -> bool:
    full = os.path.join(os.path.abspath(path), "")
    return any(full.startswith(os.path.join(os.path.abspath(source), "")) for source in case.files.values())
