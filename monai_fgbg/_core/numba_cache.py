"""The cache of compiled Numba kernels on disk.

Numba's own cache looks only at the file of a kernel, though its compiled code holds helpers and constants from other
files, and it raises for a file that is damaged or cannot be written. This one keeps Numba's folder and its format for
compiled code, but has one file for each signature, whose name holds a hash of all `KERNEL_SOURCES`.
"""

from __future__ import annotations

import hashlib
import pickle
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

_PACKAGE = Path(__file__).parents[1]
KERNEL_SOURCES = (
    "_core/compiled.py",
    "_core/threads.py",
    "kernels/job.py",
    "kernels/scans.py",
    "kernels/tasks.py",
    "kernels/backends/numba/*.py",
)


def source_files() -> list[Path]:
    """The files whose functions or constants can end up in compiled code."""
    return sorted({path for pattern in KERNEL_SOURCES for path in _PACKAGE.glob(pattern)})


@cache
def _hash_of_sources() -> str:
    return _short_hash(b"".join([numba.__version__.encode(), *(path.read_bytes() for path in source_files())]))


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


class _Files:
    """Stands in for Numba's `IndexDataCacheFile`. A file that cannot be read or written only costs a compilation."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = Path(folder), name

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._name}.{_hash_of_sources()}.{_short_hash(repr(key).encode())}.nbc"

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # damaged bytes make pickle raise errors of any kind
            return pickle.loads(self._path(key).read_bytes())
        return None

    def save(self, key: Any, compiled: Any) -> None:
        part = self._folder / f"{uuid.uuid4().hex}.part"
        try:
            part.write_bytes(serialize.dumps(compiled))
            part.replace(self._path(key))
        finally:
            part.unlink(missing_ok=True)
        for other in self._folder.glob(f"{self._name.rpartition('-')[0]}-*.nb?"):  # the name ends in a line number
            if _hash_of_sources() not in other.name:
                other.unlink(missing_ok=True)


class KernelCache(caching.FunctionCache):
    """The cache of one kernel.

    Making it raises a RuntimeError if Numba finds no folder that it can write to, and an AttributeError or a TypeError
    if Numba's private class has changed.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        del self._cache_file  # else a renamed one would stay in use, and serve stale code
        self._cache_file = _Files(self.cache_path, self._impl.filename_base)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)
