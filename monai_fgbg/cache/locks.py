"""Locks between processes. They only save work, so where the file system has none we go on without."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._core.optional import import_extra


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold the lock `path`, or yield False if another has it and not `wait`.

    The system drops a lock when its holder dies, so a killed process blocks nobody.
    """
    filelock = import_extra("filelock", "cache", "Filling the patch cache")
    if not _can_lock(path):
        yield True
        return
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except filelock.Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def _can_lock(path: Path) -> bool:
    """Asked first, because filelock takes some refusals for a lock that is held, and waits for ever."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_name("can-lock"), "ab+") as probe:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
