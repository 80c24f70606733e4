"""Warnings about input that runs but is suspect, and messages about what takes a moment or takes memory."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

# Kept beside the transforms, since an attribute would change their cache keys.
_check_counts: WeakKeyDictionary[Any, dict[str, int]] = WeakKeyDictionary()

_WARNED = -1
FIRST_CHECKS = 16
CHECK_EVERY = 61  # a prime, so that epochs of a fixed order do not keep showing the same cases


class FgBgWarning(UserWarning):
    """The class of every warning of this package, by which you can silence them or make them errors.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", FgBgWarning)
        ...     blank = RandCropByPosNegLabel(2)(np.ones((1, 8, 8)), np.zeros((1, 8, 8)))
    """


def warn(message: str, stacklevel: int = 1) -> None:
    """Give an `FgBgWarning`, so that users can filter all of ours by one category."""
    warnings.warn(message, FgBgWarning, stacklevel=stacklevel + 1)  # noqa: TID251


def log(message: str) -> None:
    """Tell the user through the logger ``monai_fgbg``. At a lower level, Python would not show it without a setup."""
    bars = sys.modules.get("tqdm")  # a progress bar is taken off the screen meanwhile, and then drawn again
    with nullcontext() if bars is None else bars.tqdm.external_write_mode(sys.stderr):
        logging.getLogger("monai_fgbg").warning(message)


def warn_once(transform: Any, kind: str, message: str) -> None:
    """Warn, unless `transform` has already given a warning of this kind."""
    counts = _check_counts.setdefault(transform, {})
    if counts.get(kind) != _WARNED:
        counts[kind] = _WARNED
        warn(message, stacklevel=3)


def is_check_due(transform: Any, kind: str, first: int = FIRST_CHECKS, every: int = CHECK_EVERY) -> bool:
    """Whether a check that reads voxels is due: at the first calls, then now and again, until it has warned."""
    counts = _check_counts.get(transform) or _check_counts.setdefault(transform, {})
    count = counts.get(kind, 0)
    if count == _WARNED:
        return False
    counts[kind] = count + 1
    return count < first or count % every == 0


def check_if_due(transform: Any, kind: str, check: Callable[[], object], first: int = FIRST_CHECKS) -> None:
    """Call `check` if it is due. Once it has raised it is due again, so that trying again is no way past it."""
    if is_check_due(transform, kind, first):
        try:
            check()
        except ValueError:
            _check_counts[transform].pop(kind, None)
            raise
