"""Numba, which is optional. It is imported on first use, since that takes most of a second."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .compiling import watch_compiling
from .startup import starting_up
from .warnings import warn

_plain_torch = ContextVar("monai_fgbg_plain_torch", default=False)
is_on_plain_torch = _plain_torch.get


@contextmanager
def on_plain_torch() -> Iterator[None]:
    """A context in which no Numba kernel is used, for work that is too small to be worth loading one."""
    token = _plain_torch.set(True)
    try:
        yield
    finally:
        _plain_torch.reset(token)


def is_numba_installed() -> bool:
    """Whether Numba can be found. This does not import it."""
    return sys.modules.get("numba", True) is not None and importlib.util.find_spec("numba") is not None


def has_numba() -> bool:
    """Whether kernels may use Numba: it imports, and `on_plain_torch` is not in force."""
    return not _plain_torch.get() and sys.modules.get("numba", True) is not None and _numba_imports()


@cache
def _numba_imports() -> bool:
    if not is_numba_installed():
        return False
    try:
        with starting_up:
            numba = importlib.import_module("numba")
    except ImportError as error:  # such as a NumPy that is too new for it
        warn(f"Numba cannot be imported, so slower code takes its place: {error}", stacklevel=2)
        return False
    if numba.config.DISABLE_JIT:  # the kernels would run as Python, and some of their parts not at all
        return False
    watch_compiling()
    return True


@cache
def import_kernels(module: str) -> Any:
    """A `module` of kernels, which imports Numba or Triton."""
    with starting_up:
        return importlib.import_module(module)


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a serial function that releases the GIL. Numba's own threads would not survive a fork."""
    import numba

    options["no_cfunc_wrapper"] = True

    def compile_lazily(function: Callable[..., Any]) -> Any:
        compiled: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with suppress(AttributeError, ImportError, RuntimeError, TypeError):  # then it is compiled in each run
            from .numba_cache import KernelCache

            compiled._cache = KernelCache(function)
        return compiled

    return compile_lazily


def is_compilable(array: Any) -> bool:
    """Whether a kernel can read `array` in place."""
    if not isinstance(array, np.ndarray) or not array.size:
        return False
    return array.dtype.isnative and array.flags.aligned and array.dtype.char in "?bBhHiIlLqQfd"


def flat_view(array: np.ndarray) -> tuple[np.ndarray, int, tuple[int, ...]]:
    """The memory that `array` spans as one read-only axis, with the position of its first item and its steps.

    Kernels take arrays in this form, so that each is compiled once per dtype, whatever the layout.
    """
    steps = tuple([stride // array.itemsize for stride in array.strides])
    if array.flags.c_contiguous:
        (flat := array.reshape(-1)[:]).flags.writeable = False
        return flat, 0, steps
    spans = [step * (length - 1) for step, length in zip(steps, array.shape)]
    origin = -sum([span for span in spans if span < 0])
    lowest = array[tuple([slice(None, None, -1 if span < 0 else 1) for span in spans])] if origin else array
    return as_strided(lowest, (sum(map(abs, spans)) + 1,), (array.itemsize,), writeable=False), origin, steps


def cache_folder() -> str | None:
    """Where the compiled kernels are kept, or None if they cannot be. This needs Numba."""
    path: str | None = import_kernels("monai_fgbg.kernels.backends.numba.volumes").copy.stats.cache_path
    return path
