"""When a Numba kernel is compiled, and what the user is told about it.

Compiling the kernels of a first batch takes longer than MONAI takes to make that batch. So where plain NumPy or torch
gives a kernel's very values, it does the work until that has cost `PLAIN_SECONDS`. Those seconds are noted beside the
compiled kernels, so that short runs and a loader's workers add up.
"""

from __future__ import annotations

import importlib
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from .startup import starting_up
from .warnings import log

Result = TypeVar("Result")

PLAIN_SECONDS = 0.25  # for each signature; more would keep a long run from its full speed for longer

_NOT_COMPILED = "monai_fgbg compiles its kernels, each once it has enough work, which takes 5 to 20 seconds in all. "
_KEPT = "They are kept on disk, and `monai-fgbg compile` does this ahead."
_NOT_KEPT = "They cannot be kept, so each run will do this. Set NUMBA_CACHE_DIR to a folder that can be written."

_has_plain_code = ContextVar("monai_fgbg_has_plain_code", default=False)
_seconds_spent: dict[str, float] = {}
_firsts: dict[str, object] = {}


class _NotCompiledError(Exception):
    """A kernel, of which plain code can do the work, is neither in memory nor on disk for these argument `types`."""

    def __init__(self, kernel: Any, types: Any) -> None:
        self.name = f"{kernel.py_func.__name__}.{zlib.crc32(repr(types).encode()):08x}.seconds"
        self.folder: str | None = kernel.stats.cache_path


def compile_at_first_use() -> None:
    """From now on, compile unannounced and let no plain code stand in. This is for what tests or times kernels."""
    global PLAIN_SECONDS
    PLAIN_SECONDS = 0.0
    _is_first("announce")


def on_kernels_if(can_use_kernels: bool, work: Callable[[bool], Result]) -> Result:
    """The result of ``work(True)``, which calls kernels, or of ``work(False)``, which is plain NumPy or torch.

    The second also serves while one of the kernels is not yet worth compiling, so both must give the same values in the
    same layout. The first may be stopped at its first call of any kernel, and then be started again.
    """
    if not can_use_kernels:
        return work(False)
    token = _has_plain_code.set(True)
    try:
        return work(True)
    except _NotCompiledError as error:
        name, folder = error.name, error.folder
    finally:
        _has_plain_code.reset(token)
    if (spent := _spent(name, folder)) >= PLAIN_SECONDS:
        return work(True)
    start = time.perf_counter()
    result = work(False)
    _seconds_spent[name] = spent = spent + time.perf_counter() - start
    if folder:
        with suppress(OSError):
            Path(folder, name).write_text(repr(spent), "ascii")
    if spent >= PLAIN_SECONDS:
        _announce(folder)
    return result


def _spent(name: str, folder: str | None) -> float:
    """Another process may be writing the file. A number that is lost only puts off the compiling."""
    noted = 0.0
    with suppress(OSError, ValueError):
        noted = float(Path(folder, name).read_text("ascii")) if folder else 0.0
    return max(_seconds_spent.get(name, 0.0), noted)


def _is_first(to_do: str) -> bool:
    """True for only one caller, of any thread."""
    return _firsts.setdefault(to_do, mine := object()) is mine


def _announce(folder: str | None) -> None:
    worker = get_worker_info()  # all workers of a loader need the same kernels
    if (worker is None or worker.id == 0) and _is_first("announce"):
        log(_NOT_COMPILED + (_KEPT if folder else _NOT_KEPT))


def watch_compiling() -> None:
    """Listen to Numba, which must be imported: to put off compiling, to announce it, and to time it as start-up."""
    if not _is_first("watch"):
        return
    event = importlib.import_module("numba.core.event")

    class Compiling(event.Listener):  # type: ignore[name-defined]
        """Numba starts this event only if it has not found the code on disk."""

        def on_start(self, started: Any) -> None:
            kernel = started.data["dispatcher"]
            if (kernel.py_func.__module__ or "").startswith("monai_fgbg."):
                if _has_plain_code.get():
                    raise _NotCompiledError(kernel, started.data["args"])
                _announce(kernel.stats.cache_path)

        def on_end(self, ended: Any) -> None:
            """There is nothing to add."""

    class Timer(event.Listener):  # type: ignore[name-defined]
        """Numba holds its lock while it compiles, and while it reads its cache."""

        def on_start(self, started: Any) -> None:
            starting_up.__enter__()

        def on_end(self, ended: Any) -> None:
            starting_up.__exit__()

    event.register("numba:compile", Compiling())
    event.register("numba:compiler_lock", Timer())
