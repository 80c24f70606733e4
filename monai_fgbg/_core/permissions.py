"""Keeping what is written no more open than the files that it was made from."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .urls import is_url, secrets_in

_ACCESS_LIST = "system.posix_acl_access"


class Readers(NamedTuple):
    """Who may read a file beside its owner: everyone, the members of one `group`, or nobody."""

    everyone: bool = True
    group: int | None = None

    def open(self, path: str, flags: int) -> int:
        """An opener for a new file, which is never more open than this."""
        descriptor = os.open(path, flags, 0o666 if self.everyone else 0o600)
        if self.group is not None:
            with suppress(PermissionError):  # the writer is not in that group
                os.chown(path, -1, self.group)
                os.chmod(path, 0o640)
        return descriptor

    def restrict(self, path: str | os.PathLike[str]) -> None:
        """Take from the file at `path` the rights of all others."""
        status = os.stat(path)
        taken = 0 if self.everyone else 0o007 if status.st_gid == self.group else 0o077
        if status.st_mode & taken:
            os.chmod(path, status.st_mode & 0o777 & ~taken)


def readers_of(sources: Iterable[str], folder: Path) -> Readers:
    """Who may read all `sources`, which are files or URLs. Those who cannot enter `folder` do not count."""
    if os.name != "posix":  # a file takes its rights from its folder there
        return Readers()
    needed: dict[Path, int] = {}  # the right to read a file, or to enter a folder
    for source in sources:
        if secrets_in(source):
            return Readers(everyone=False)
        if not is_url(source) and os.path.exists(source):
            path = Path(source).resolve()
            needed |= dict.fromkeys(path.parents, 0o1) | {path: 0o4}
    shared = {real := folder.resolve(), *real.parents}
    groups: set[int | None] = set()
    for path, right in needed.items():
        with suppress(FileNotFoundError):
            if path not in shared and not (status := path.stat()).st_mode & right:
                groups.add(status.st_gid if status.st_mode & right << 3 and not _has_access_list(path) else None)
    return Readers(not groups, groups.pop() if len(groups) == 1 else None)


def _has_access_list(path: Path) -> bool:
    """The bits for the group then only limit the rights of those on the list."""
    with suppress(OSError):
        return hasattr(os, "listxattr") and _ACCESS_LIST in os.listxattr(path)
    return False
