"""Names for errors and warnings: which key, of which case.

Array code knows its inputs only by role ("label", "image"). A dictionary transform opens a `Naming` block, so that
a message made anywhere below it can give the key and the file without either being passed down.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from typing import Any

_current: ContextVar[Naming | None] = ContextVar("monai_fgbg_naming", default=None)


class Naming:
    """Context in which each role stands for a key of `sample`."""

    def __init__(self, sample: Mapping[Hashable, Any], keys: dict[str, Hashable]) -> None:
        self.sample = sample
        self.keys = keys

    def __enter__(self) -> Naming:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def file_name(*values: Any) -> str | None:
    """The first file name found in the metadata of `values`."""
    for value in values:
        meta = value if isinstance(value, Mapping) else getattr(value, "meta", None)
        if isinstance(meta, Mapping) and meta.get("filename_or_obj") is not None:
            return str(meta["filename_or_obj"])
    return None


def describe(role: str, data: Any = None) -> str:
    """A phrase such as ``label 'seg' of case7.nii.gz``, with as much as is known."""
    naming = _current.get()
    if naming is None:
        key, name = None, file_name(data)
    else:
        key = naming.keys.get(role)
        name = file_name(data, naming.sample.get(key), *naming.sample.values())
    return role + ("" if key is None else f" {key!r}") + ("" if name is None else f" of {name}")


def failed_step(error: BaseException) -> str | None:
    """The innermost transform that `Compose` names in what it wrapped around an error."""
    step = None
    while isinstance(error, RuntimeError) and error.__cause__ is not None:
        if str(error).startswith("applying transform "):
            step = re.sub(
                r"<(?:function )?(?:[\w.<>]+\.)?([\w<>]+)(?: object)? at 0x\w+>", r"\1", str(error).split(" ", 2)[2]
            )
        error = error.__cause__
    return step


def root_cause(error: BaseException) -> BaseException:
    """The error beneath the "applying transform" that `Compose` wraps around it."""
    while isinstance(error, RuntimeError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def digits(value: Any) -> str:
    """A number with as many digits as tell it from its neighbors in its own dtype, so that 0.99999994 is not 1."""
    return str(int(value)) if abs(float(value)) < 1e20 and float(value).is_integer() else str(value)


def composed(name: str) -> str:
    """macOS spells an accented letter as two characters, and people type it as one."""
    return unicodedata.normalize("NFC", name)
