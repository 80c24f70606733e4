"""The layout of a patch cache entry, which docs/formats.md specifies."""

from __future__ import annotations

import json
import struct
import zlib
from typing import Any

MAGIC = b"FGBGPTCH"
VERSION = 1
ALIGNMENT = 64
PREFIX = struct.Struct("<8sIQQI")  # magic, version, offset and length of the header, CRC-32 of the header


class DamagedEntryError(OSError):
    """The file is not a whole entry. It can be built again."""


class NewerEntryError(ValueError):
    """The entry is from a later release and must be left alone."""


def read_header(path: str, data: Any) -> dict[str, Any]:
    """The header of the entry whose bytes are `data`. It comes last, so a file that has it has everything."""
    if len(data) < 12 or data[:8] != MAGIC:
        raise DamagedEntryError(f"{path} is not a patch cache entry.")
    version = int.from_bytes(data[8:12], "little")
    if version > VERSION:
        raise NewerEntryError(
            f"{path} is in format {version}, and this release reads up to format {VERSION}. "
            "Upgrade monai_fgbg, or use another cache_dir."
        )
    if len(data) >= PREFIX.size:
        _, _, offset, length, checksum = PREFIX.unpack(data[: PREFIX.size])
        if version and len(data) == offset + length and zlib.crc32(header := data[offset:]) == checksum:
            return json.loads(header)
    raise DamagedEntryError(f"{path} is truncated or damaged.")
