"""Packages that come with an extra, imported when they are used."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any, TypeVar

from .warnings import log

Item = TypeVar("Item")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}: install the extra monai_fgbg[{extra}]."
        ) from error


def progress_bar(items: Iterable[Item], total: int, title: str, extra: str) -> Iterable[Item]:
    """Show progress through `items` on stderr. The work goes on without tqdm."""
    try:
        tqdm = import_extra("tqdm", extra, "The progress bar").tqdm
    except ImportError as error:
        log(str(error))
        return items
    return tqdm(items, total=total, desc=title, unit="case")
