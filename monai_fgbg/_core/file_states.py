"""Whether a file is still as it was."""

from __future__ import annotations

import os
import sys

State = list[int] | None  # the size, the times and the inode of a file, or None if it is missing


def state_of(path: str) -> State:
    """It differs after the file at `path` was written or replaced, even by one of the same size and time."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns]


def last_change(status: os.stat_result) -> int:
    """In nanoseconds. What other systems call the time of a change is that of the file's creation on Windows."""
    return status.st_mtime_ns if sys.platform == "win32" else status.st_ctime_ns
