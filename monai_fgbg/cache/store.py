"""The cache folder: where things lie in it, and how a file appears whole or not at all."""

from __future__ import annotations

import errno
import gc
import json
import os
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .._core.permissions import Readers
from .locks import locked

SUFFIX = ".fgbg"
EVERYONE = Readers()


class Store:
    """Entries by key. The subfolder ``notes`` has what is known of them, and ``work`` locks and unfinished files."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"cache_dir must be a folder, but {self.folder} is a file.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._prefix = os.path.join(self.folder, "")

    def path(self, key: str) -> str:
        return self._prefix + key + SUFFIX

    def claim(self, key: str, wait: bool = True) -> AbstractContextManager[bool]:
        """Hold the right to build `key`, or yield False if another has it and not `wait`."""
        return locked(self._work(key) / f"{key}.lock", wait)

    def publish(self, key: str, write: Callable[[BinaryIO], None], readers: Readers, path: str | None = None) -> None:
        """Replace the entry `key`, or else the file `path`, in one step."""
        part = self._work(key) / f"{key}.{uuid.uuid4().hex}.part"
        try:
            part.parent.mkdir(parents=True, exist_ok=True)
            with open(part, "xb+", opener=readers.open) as file:
                write(file)
                file.flush()
                if path is None:
                    os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
            try:
                os.replace(part, path or self.path(key))
            except PermissionError:  # Windows replaces no file that is mapped, if only by garbage
                gc.collect()
                os.replace(part, path or self.path(key))
        except OSError as error:
            if error.errno is None or error.filename not in (None, *map(str, (part, *part.parents[:2]))):
                raise  # raised while reading a source, and named there
            # Where locks do not reach, another writer may have finished first and removed our file as a leftover.
            if error.errno not in (errno.ENOENT, errno.ESTALE) or not os.path.exists(path or self.path(key)):
                raise OSError(error.errno, f"Cannot write to the patch cache in {self.folder}: {error}") from error
        finally:
            with suppress(OSError):
                part.unlink(missing_ok=True)
        for leftover in self._work(key).glob(f"{key}.*.part"):  # from a writer that was killed
            with suppress(OSError):
                leftover.unlink()

    def note_path(self, name: str) -> str:
        return f"{self._prefix}notes{os.sep}{name}.json"

    def note(self, name: str) -> dict[str, Any] | None:
        """A note that is missing or damaged only costs the work of finding out again."""
        try:
            with open(self.note_path(name), "rb") as file:
                found = json.load(file)
        except (OSError, ValueError):
            return None
        return found if isinstance(found, dict) else None

    def write_note(self, name: str, fields: dict[str, Any], readers: Readers = EVERYONE) -> None:
        def write(file: BinaryIO) -> None:
            file.write(json.dumps(fields).encode())

        (self.folder / "notes").mkdir(exist_ok=True)
        self.publish(f"{name}-note", write, readers, self.note_path(name))

    def amended(self, key: str, header: dict[str, Any]) -> dict[str, Any]:
        """The `header` of the entry `key`, with what was found out about it after it was written."""
        note = self.note(key)
        return header | note if note and note.get("id") == header["id"] else header

    def is_stale(self, generation: str) -> bool:
        return os.path.exists(self.note_path(f"{generation}.stale"))

    def _work(self, key: str) -> Path:
        return self.folder / "work" / key[:2]
