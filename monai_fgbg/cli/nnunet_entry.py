"""Running the entry points of nnU-Net's commands, so that what a user has edited in them takes effect."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..nnunet.overrides import replaced
from .scans import ONE_LINE_ERRORS

_LOOKUPS = tuple(
    f"nnunetv2.{name}" for name in ("run.", "utilities.dataset_name", "utilities.find_", "utilities.plans_")
)


def fold_of(text: str) -> int | str:
    """The number of a fold, or "all"."""
    return text if text == "all" else int(text)


def require_folders(*names: str) -> None:
    """Raise a ValueError unless these environment variables of nnU-Net are set."""
    for name in (name for name in names if not os.environ.get(name)):
        raise ValueError(f"Set the environment variable {name} to that folder, as for nnU-Net.")


def run_entry_point(entry: Callable[[], None], arguments: argparse.Namespace, flags: str, *positional: object) -> None:
    """Call `entry` with a command line that has these `flags`, with their values in our `arguments`."""
    words = [sys.argv[0], *map(str, positional)]
    for flag in flags.split():
        value = getattr(arguments, flag.lstrip("-"))
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, *map(str, value if isinstance(value, (list, range)) else [value])]
    with replaced(sys, "argv", words), users_tracebacks():
        entry()


@contextmanager
def users_tracebacks() -> Iterator[None]:
    """A context for running the user's code, whose bugs need their traceback.

    One line is enough for our own errors, and where nnU-Net only says that it cannot find a dataset, a trainer or a
    configuration.
    """
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals["__name__"]
        if isinstance(error, RuntimeError) and module.startswith(_LOOKUPS):
            raise ValueError(str(error)) from error
        if isinstance(error, ONE_LINE_ERRORS) and not module.startswith("monai_fgbg."):
            traceback.print_exc()
        raise
