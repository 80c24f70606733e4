"""The layout of a patch cache entry, which FORMAT.md specifies."""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from .._core.sample_object import NewerFormatError
from ..volumes.formats.reader import FileError

MAGIC = b"FGBGPTCH"
VERSION = 4
ALIGNMENT = 64
FRAME_END_BYTES = 4096
PREFIX = struct.Struct("<8sIQQI")  # magic, version, offset and length of the header, CRC-32 of the header

_FIELDS: dict[str, type] = {"sources": list, "steps": list, "spellings": list, "checksums": dict, "contents": dict}
_FIELDS |= {"chain": str, "generation": str, "cwd": str, "inodes": dict, "reads": dict}


class DamagedEntryError(FileError):
    """The file is not a whole entry. It can be built again."""


def read_header(path: str, data: Any) -> dict[str, Any]:
    """The header of the entry whose bytes are `data`. It comes last, so a file that has it has everything."""
    if len(data) < 12 or data[:8] != MAGIC:
        raise DamagedEntryError(f"{path} is not a patch cache entry.", path)
    version = int.from_bytes(data[8:12], "little")
    if version > VERSION:
        raise NewerFormatError(
            f"{path} is in format {version}, and this release reads up to format {VERSION}. "
            "Upgrade monai_fgbg, or use another cache_dir."
        )
    if len(data) >= PREFIX.size:
        _, _, offset, length, checksum = PREFIX.unpack(data[: PREFIX.size])
        if version and len(data) == offset + length and zlib.crc32(header := data[offset:]) == checksum:
            with taking_errors_for_damage(path):
                return {**_checked(json.loads(header)), "version": version, "id": f"{len(data)}-{checksum:08x}"}
    raise DamagedEntryError(f"{path} is truncated or damaged.", path)


def _checked(header: dict[str, Any]) -> dict[str, Any]:
    for name, kind in _FIELDS.items():
        if name in header and type(header[name]) is not kind:
            raise TypeError(f"its {name} is a {type(header[name]).__name__}")
    texts = [*header.get("steps", ()), *header.get("spellings", ()), *[name for name, _ in header["sources"]]]
    if "sample" not in header or "\0" in "".join([*texts, header.get("cwd", "")]):
        raise ValueError("its header lacks the sample, or has a name that no file can have")
    if not header.get("generation", "0").isalnum():  # notes are named after it
        raise ValueError("its generation is not an id")
    if reads := header.get("reads"):
        hashes = [*reads["values"].values(), *[content or "" for _, content in reads["files"].values()]]
        if not all(type(each) is str for each in hashes):
            raise TypeError("a hash of what it has read is no text")
    return header


@contextmanager
def taking_errors_for_damage(path: str) -> Iterator[None]:
    """A context that turns the errors of walking a header into a `DamagedEntryError`.

    A checksum shows that a header is as it was written, not that it was written well.
    """
    try:
        yield
    except NewerFormatError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamagedEntryError(f"{path} is damaged: its header is not valid ({error!r:.200}).", path) from error


def stored_arrays(node: Any) -> Iterator[dict[str, Any]]:
    """The arrays below `node` that lie in the file and not in the header."""
    if isinstance(node, dict) and "offset" in node:
        yield node
    elif isinstance(node, list):
        for item in node:
            if isinstance(item, (list, dict)):
                yield from stored_arrays(item)


def checksum_of(data: Any, array: dict[str, Any]) -> int:
    """The CRC-32 of the bytes of `array` in the entry `data`."""
    length = array.get("blosc2") or math.prod(array["shape"]) * np.dtype(array["dtype"]).itemsize
    return zlib.crc32(memoryview(data)[array["offset"] : array["offset"] + length])


def frame_checksum(frame: Any) -> int:
    """The checksum of the two ends of a Blosc2 frame.

    They say how to read all the rest, so they are checked at every fetch.
    """
    return zlib.crc32(frame[-FRAME_END_BYTES:], zlib.crc32(frame[:FRAME_END_BYTES]))


def require_intact(path: str, data: Any, arrays: Iterable[dict[str, Any]], checksums: Mapping[str, int]) -> None:
    """Raise a `DamagedEntryError` unless those `arrays` of the entry `data` that have `checksums` match them."""
    with taking_errors_for_damage(path):
        for array in arrays:
            expected = checksums.get(str(array["offset"]))
            if expected is not None and checksum_of(data, array) != expected:
                raise DamagedEntryError(f"{path} is damaged: its values do not match their checksum.", path)


def with_strings(node: Any, change: Callable[[str], str]) -> Any:
    """A part of the stored sample with each string in it put through `change`."""
    if type(node) is list:
        return [with_strings(item, change) for item in node]
    return change(node) if type(node) is str else node


def hiding(secrets: Sequence[str], text: str) -> str:
    """`text` with a mark in the place of each of the `secrets` of a case."""
    for number, secret in sorted(enumerate(secrets), key=lambda pair: -len(pair[1])):
        text = text.replace(secret, f"<secret {number}>")
    return text


def revealing(secrets: Sequence[str], text: str) -> str:
    """The inverse of `hiding`."""
    for number, secret in enumerate(secrets):
        text = text.replace(f"<secret {number}>", secret)
    return text


@lru_cache(maxsize=64)
def record_dtype(layout: str) -> np.dtype:
    """The dtype of the record in a ``record_dict``, from its JSON list of dtypes and shapes."""
    return np.dtype([("", dtype, tuple(shape)) for dtype, shape in json.loads(layout)], align=True)
