"""The cache folder: who builds an entry, and how it appears whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .._core.optional import require

SUFFIX = ".fgbg"


class Store:
    """Entries by key. Locks and unfinished files are in the subfolder ``work``."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"cache_dir must be a folder, but {self.folder} is a file.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: str) -> str:
        return os.path.join(self.folder, key + SUFFIX)

    @contextmanager
    def claim(self, key: str, wait: bool) -> Iterator[bool]:
        """Hold the right to build `key`, or yield False if another has it and not `wait`.

        The system drops the lock when its holder dies, so a killed process blocks nobody.
        """
        filelock = require("filelock", "cache", "Filling the patch cache")
        work = self._work(key)
        work.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(work / f"{key}.lock")
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except filelock.Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    def publish(self, key: str, write: Callable[[BinaryIO], None]) -> None:
        """Replace the entry `key`, whose claim the caller holds, in one step."""
        for leftover in self._work(key).glob(f"{key}.*.part"):  # from a writer that was killed
            leftover.unlink(missing_ok=True)
        part = self._work(key) / f"{key}.{uuid.uuid4().hex}.part"
        try:
            with open(part, "xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
            os.replace(part, self.path(key))
        except OSError as error:
            if error.errno is None:  # raised while reading a source, and named there
                raise
            raise OSError(error.errno, f"Cannot write to the patch cache in {self.folder}: {error}") from error
        finally:
            with suppress(OSError):
                part.unlink(missing_ok=True)

    def _work(self, key: str) -> Path:
        return self.folder / "work" / key[:2]
