"""Comparing an entry with its checksums, once after any change to its file."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from .._core.permissions import Readers
from ..volumes.formats.reader import stamp_of
from .entry_reader import Entry
from .ledger import Ledger
from .store import Store

INTACT = ".intact"  # ends the name of the note with the times that an entry had when it was last known to be intact
USE_RESOLUTION_NS = 3600 * 10**9


class Verifier:
    """Any write, copy or change of rights sets a time of a file that no program can set back."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger
        self._intact: dict[str, str] = {}

    def use(self, key: str, entry: Entry, status: os.stat_result, readers: Callable[[], Readers]) -> None:
        """Raise a DamagedEntryError unless `entry`, whose file has this `status`, is as it was written."""
        seal = _seal(entry, status)
        if self._intact.get(key) != seal:
            if self._store.note(key + INTACT) != {"seal": seal} and not self._ledger.get(seal):
                entry.require_intact(checksums=self._store.amended(key, entry.header).get("checksums", {}))
                with suppress(OSError):  # a copy, or an entry of an earlier format, may be open to all
                    readers().restrict(entry.path)
                self.vouch_for(key, entry)
            self._intact[key] = seal
        if (now := time.time_ns()) - status.st_atime_ns > USE_RESOLUTION_NS:  # not all file systems keep it
            with suppress(OSError):  # the cache may be read-only, or someone else's
                os.utime(entry.path, ns=(now, status.st_mtime_ns))
                self.vouch_for(key, entry)

    def vouch_for(self, key: str, entry: Entry) -> None:
        """Note that `entry` is intact as its file is now."""
        with suppress(FileNotFoundError):
            if stamp_of(status := os.stat(entry.path)) == entry.stamp:
                try:
                    self._store.write_note(key + INTACT, {"seal": _seal(entry, status)})
                except OSError:
                    self._ledger.set(_seal(entry, status))


def _seal(entry: Entry, status: os.stat_result) -> str:
    return f"{entry.header['id']}-{status.st_mtime_ns}-{status.st_ctime_ns}"
