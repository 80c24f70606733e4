"""What one dataset has found out about its entries, shared with its workers."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._core.warnings import warn
from .locks import locked


class Ledger:
    """Named values in a temporary folder. The cache folder is no place for them, as it may be read-only."""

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
