"""What a `Volume` needs from a format."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
from monai.utils import MetaKeys, SpaceKeys

from ..._core.arrays import Array
from ..._core.limits import TOO_DEEP
from ..._core.urls import is_url, secrets_in, without_secrets
from ...geometry.plan import Window
from ...rules.rule import RefusedError
from .calibration import Axis

Stamp = tuple[int, int, int]

OTHER_AXIS = "?"  # neither space, time nor channels
FORTRAN_GRAIN = 32  # rows to take at once from a Fortran-ordered array, so that whole cache lines are used


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads windows of one stored array, in its stored axis order.

    A reader itself holds no open file, so it is safe in any thread and any forked or spawned process. Its fields are
    its stored form: plain values only.
    """

    shape: tuple[int, ...]

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type[Reader]]] = {}

    def __init_subclass__(cls) -> None:
        Reader.kinds[cls.kind] = cls

    @property
    def grain(self) -> tuple[int, ...]:
        """Per axis, how many voxels are cheapest to read together."""
        return (1,) * len(self.shape)

    @property
    def seekable(self) -> bool:
        """False if reading any window costs as much as reading all."""
        return True

    def read(self, window: Window) -> Array:
        """The voxels in `window`, which has one in-range slice per axis. The caller must not write to them."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, **{field.name: getattr(self, field.name) for field in fields(self)}}

    @classmethod
    def from_fields(cls, state: dict[str, Any]) -> Reader:
        """A file that was copied or restored since `state` was stored has another inode, and is still the same."""
        values = {field.name: state[field.name] for field in fields(cls)}
        for name in [name for name in values if name.endswith("stamp")]:
            with suppress(OSError):
                now = stamp_of(os.stat(cls.stamped_file(values[name.replace("stamp", "path")])))
                values[name] = now if now[:2] == tuple(values[name][:2]) else values[name]
        return cls(**values)

    @staticmethod
    def stamped_file(path: str) -> str:
        return path


def restore_reader(state: dict[str, Any]) -> Reader:
    """The inverse of `Reader.state`."""
    return Reader.kinds[state["kind"]].from_fields(state)


class Opened(NamedTuple):
    """A reader, and what its source says about the array."""

    reader: Reader
    dtype: Any
    meta: dict[Any, Any]
    channel_axis: int | None = None
    axes: str | None = None  # letters of "TCZYX" or OTHER_AXIS; empty if the source cannot tell what its axes are
    calibration: tuple[Axis, ...] | None = None
    last_sizes: tuple[Axis, ...] = ()  # in place of that: for the last spatial axes, whichever those turn out to be


def bare_meta() -> dict[Any, Any]:
    """The metadata of a format that MONAI has no reader for."""
    return {MetaKeys.SPACE: SpaceKeys.RAS}


class FileError(OSError):
    """The file at `path` is not what it should be."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


def file_at_fault(error: BaseException) -> Any:
    """The path that `error` is about, if any."""
    return error.path if isinstance(error, FileError) else error.filename if isinstance(error, OSError) else None


def stamp_of(status: os.stat_result) -> Stamp:
    """What changes when a file is rewritten or replaced."""
    return status.st_size, status.st_mtime_ns, status.st_ino


def require_unchanged(path: str, stamp: Stamp, status: os.stat_result | None = None) -> None:
    """Raise a `FileError` if the file at `path` no longer has the `stamp` with which it was opened."""
    if stamp_of(status or os.stat(path)) != stamp:
        raise FileError(f"{path} was changed, truncated or replaced after it was opened. Open it again.", path)


class errors_naming:  # a class, since a generator's context would add a tenth to the read of a small patch
    """Turn whatever a format's library raises into an OSError that names the file."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, (ImportError, MemoryError, RefusedError, Warning)):
            return
        if is_url(self._path) or file_at_fault(error) is None:
            reason = TOO_DEEP if isinstance(error, RecursionError) else str(error) or type(error).__name__
            shown = without_secrets(self._path)
            cause = None if secrets_in(self._path) else error  # a traceback would print them
            raise FileError(f"Cannot read {shown}: {without_secrets(reason)}", shown) from cause


def require_level(level: int, levels: int) -> None:
    """Raise a ValueError unless a pyramid of so many `levels` has this `level`."""
    if level >= levels:
        raise ValueError(f"it has no level {level}" + (f", only levels 0 to {levels - 1}" if levels > 1 else ""))


def require_numeric(dtype: np.dtype) -> None:
    """Raise a ValueError unless `dtype` is boolean, integer or floating-point."""
    if dtype.kind not in "biuf":
        raise ValueError(f"its dtype {dtype} is not a real number type")
