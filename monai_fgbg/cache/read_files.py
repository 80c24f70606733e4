"""The files that a run of a chain opens, and whether a file is still as it was."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import PurePath
from typing import Any

from .._core.file_states import State, last_change, state_of
from ..volumes.formats.companions import files_in
from .fingerprint import digest
from .read_values import is_installed

MAX_HASHED_BYTES = 1 << 30

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_SYSTEM = ("/dev/", "/proc/", "/sys/", sysconfig.get_path("stdlib"), os.path.join(PurePath(__file__).parents[1], ""))


def content_hash(path: str, state: Any, is_limited: bool = True) -> str:
    """A hash of the file at `path`, or of those below it, which have this `state`.

    If it `is_limited`, large files are not read, and any change to them gives another hash.
    """
    return _content_hash(path, json.dumps(state), is_limited)


@lru_cache(maxsize=4096)
def _content_hash(path: str, state: str, is_limited: bool) -> str:
    files = files_in(path) if os.path.isdir(path) else [("", path)]
    if is_limited and sum(os.path.getsize(file) for _, file in files) > MAX_HASHED_BYTES:
        return digest([(name, last_change(os.stat(file))) for name, file in files])
    hasher = hashlib.sha256()
    for name, file in files:
        hasher.update(f"{PurePath(name).as_posix()!r} {os.path.getsize(file)} ".encode())
        with open(file, "rb") as source:
            while block := source.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()[:32]


def what_was_read(path: str, state: State) -> str | None:
    """A hash of the file at `path`, or of the names in that folder. None if it no longer has this `state`."""
    with suppress(OSError):
        if state is not None and (os.path.isdir(path) or os.path.isfile(path)):
            found = digest(sorted(os.listdir(path))) if os.path.isdir(path) else content_hash(path, state)
            return found if state_of(path) == state else None
    return None


@dataclass
class Opens:
    """The state of each file or folder when it was first `read`, and the files that were `written` to."""

    read: dict[str, State] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


_opens: ContextVar[Opens | None] = ContextVar("monai_fgbg_opens", default=None)


@contextmanager
def watching_opens() -> Iterator[Opens]:
    """Notes what this thread and its helpers open through Python, apart from the files of installed software."""
    _add_hook()
    token = _opens.set(opens := Opens())
    try:
        yield opens
    finally:
        _opens.reset(token)


@cache
def _add_hook() -> None:
    """A hook cannot be removed, so it is added only once a chain has a user's code."""
    sys.addaudithook(_note_event)


def _note_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (opens := _opens.get()) and isinstance(arguments[0], (str, bytes, os.PathLike)):
        path = os.fsdecode(arguments[0])
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            opens.written.add(path)
        elif not _is_software(path, event):
            with suppress(ValueError):  # a module that is imported now is read from its compiled copy
                path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
            opens.read.setdefault(path, state_of(path))


def _is_software(path: str, event: str) -> bool:
    """Tracebacks open source files, an import lists the folders of `sys.path`, and Numba keeps what it compiles."""
    if is_installed(path) or path.endswith(".py") or (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")):
        return True
    callers = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(sys._getframe(2))]
    is_import = event != "open" and callers[0].startswith("importlib")
    return is_import or any(caller.startswith("numba.") for caller in callers)
