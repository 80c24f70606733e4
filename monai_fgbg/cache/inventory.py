"""What a cache folder holds. Nothing here locks an entry or changes its time of last use."""

from __future__ import annotations

import mmap
import os
import re
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._core.sample_object import NewerFormatError
from ..volumes.formats.reader import Stamp, stamp_of
from .entry_format import DamagedEntryError, read_header, require_intact, stored_arrays
from .integrity import INTACT
from .store import Store

_ENTRY = re.compile(r"[0-9a-f]{32}\.fgbg")
_LEFTOVER = re.compile(r"[0-9a-f]{32}[\w.-]*\.[0-9a-f]{32}\.part")
LEFTOVER_SECONDS = 24 * 3600  # a younger unfinished file may still have its writer
UNKNOWN_CHAIN = "unknown"


@dataclass
class Listed:
    """One file. `state` is ok, damaged, orphaned, stale, newer, unreadable or leftover."""

    path: str
    bytes: int
    last_use: float
    stamp: Stamp
    state: str = "ok"
    detail: str = ""
    chain: str = UNKNOWN_CHAIN
    steps: Sequence[str] = ()
    verified: bool = False


def entry_paths(store: Store) -> list[Path]:
    """The files of all entries in `store`, in order."""
    return sorted(path for path in store.folder.iterdir() if _ENTRY.fullmatch(path.name))


def leftovers(store: Store) -> list[Listed]:
    """The unfinished files in `store` that are too old to be still in the making."""
    found = (_listed(path) for path in store.folder.glob("work/??/*.part") if _LEFTOVER.fullmatch(path.name))
    old = (each for each in found if each and time.time() - each.last_use > LEFTOVER_SECONDS)
    return [replace(each, state="leftover", detail="its writer did not finish") for each in old]


def inspect_entry(store: Store, path: Path, verify: bool, data_root: Path | None) -> Listed | None:
    """The state of the entry at `path`, or None if it is gone or is not a plain file."""
    if (listed := _listed(path)) is None:
        return None
    try:
        with _mapped_quietly(path) as data:
            header = store.amended(path.stem, read_header(str(path), data))
            listed.chain, listed.steps = header.get("chain", UNKNOWN_CHAIN), header.get("steps", ())
            if verify and "checksums" in header:
                require_intact(str(path), data, stored_arrays(header["sample"]), header["checksums"])
                listed.verified = True
    except FileNotFoundError:
        return None
    except (OSError, NewerFormatError) as error:
        kinds = {DamagedEntryError: "damaged", NewerFormatError: "newer"}
        return replace(listed, state=kinds.get(type(error), "unreadable"), detail=str(error))
    if gone := [source for source in _source_paths(header, data_root) if _is_gone(source)]:
        return replace(listed, state="orphaned", detail=f"{gone[0]} is gone")
    if "generation" in header and store.is_stale(header["generation"]):
        return replace(listed, state="stale", detail="its chain now gives other results")
    return listed


def remove(store: Store, listed: Listed) -> bool:
    """Remove a file, unless it has been rebuilt since it was listed. A dataset that wants it builds it again."""
    try:
        if stamp_of(os.lstat(listed.path)) != listed.stamp:
            return False
        os.unlink(listed.path)
    except FileNotFoundError:
        return False
    for ending in ("", INTACT):
        Path(store.note_path(Path(listed.path).stem + ending)).unlink(missing_ok=True)
    return True


def _listed(path: Path) -> Listed | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    last_use = max(status.st_atime, status.st_mtime)
    return Listed(str(path), status.st_size, last_use, stamp_of(status)) if stat.S_ISREG(status.st_mode) else None


def _mapped_quietly(path: Path) -> Any:
    def opener(name: str, flags: int) -> int:
        try:
            return os.open(name, flags | getattr(os, "O_NOATIME", 0))
        except PermissionError:  # only the owner may ask for that
            return os.open(name, flags)

    with open(path, "rb", opener=opener) as file:
        if not os.fstat(file.fileno()).st_size:
            raise DamagedEntryError(f"{path} is empty.", str(path))
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _source_paths(header: dict[str, Any], data_root: Path | None) -> list[str]:
    """Those whose place is known. An entry that was made with a `data_root` may have moved with it."""
    base = data_root if "spellings" in header else header.get("cwd")
    return [os.path.join(base or "", name) for name, _ in header["sources"] if base or os.path.isabs(name)]


def _is_gone(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, (FileNotFoundError, NotADirectoryError))
    return False
