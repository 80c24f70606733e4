"""A Zarr store at a URL that tells a missing chunk from a failed request. Importing this needs zarr and fsspec."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qsl

import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from zarr.storage import FsspecStore

from ..._core.optional import import_extra
from .blosc import blosc1_length

TIMEOUT_SECONDS = 30


class CheckedStore(FsspecStore):
    """Wraps the store of a Zarr URL. It counts the keys that were missing, and refuses answers that Zarr would decode
    to wrong voxels.
    """

    misses = 0
    holds_blosc = False

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None:
            self.misses += 1
        elif byte_range is not None:
            wanted = byte_range.suffix if hasattr(byte_range, "suffix") else byte_range.end - byte_range.start
            if len(found) != wanted:
                raise OSError(f"{wanted} bytes of {key} were requested and {len(found)} came; shards need ranges")
        elif self.holds_blosc and len(found) < blosc1_length(found[:16].to_bytes()):
            raise OSError(f"{key} is truncated")
        return found


def store_at(url: str) -> CheckedStore:
    """Credentials come from `url` or, like other options, from fsspec's own configuration."""
    options: dict[str, Any] = {}
    protocol = url.partition("://")[0]
    if protocol in ("http", "https"):
        aiohttp = import_extra("aiohttp", "remote", "Reading Zarr over HTTP")
        seconds = fsspec.config.conf.get(protocol, {}).get("timeout", TIMEOUT_SECONDS)
        options["timeout"] = aiohttp.ClientTimeout(sock_connect=float(seconds), sock_read=float(seconds))
        url, _, query = url.partition("?")  # the name of each chunk goes before it
        options |= {"params": parse_qsl(query, keep_blank_values=True)} if query else {}
    # A blocking file system closes its connections when it goes; Zarr's own would leave them open.
    files, path = fsspec.url_to_fs(url, **options)
    return CheckedStore(AsyncFileSystemWrapper(files, asynchronous=True), read_only=True, path=path)
