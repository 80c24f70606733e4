"""Zarr 2 and 3 arrays, and the pyramids of OME-Zarr 0.4 and 0.5."""

from __future__ import annotations

import itertools
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from monai.utils import MetaKeys, SpaceKeys

from ..._core.optional import require
from ...geometry.plan import Window
from .reader import Opened, Reader, Stamp, errors_naming, require_numeric, require_unchanged, stamp_of

_AXIS_LETTERS = {"time": "T", "channel": "C"}


def _open(path: str) -> Any:
    return require("zarr", "zarr", "Reading Zarr").open(path, mode="r")


@lru_cache(maxsize=64)
def _array(path: str, stamp: Stamp, process: int) -> Any:
    """The opened array. `stamp` and `process` only key the cache: nothing opened before a fork is reused."""
    return _open(path)


def _metadata_file(path: str) -> str:
    version3 = os.path.join(path, "zarr.json")
    return version3 if os.path.exists(version3) else os.path.join(path, ".zarray")


@dataclass(frozen=True, eq=False)
class ZarrReader(Reader):
    path: str
    stamp: Stamp
    chunks: tuple[int, ...]
    blosc_names: str | None  # a format string for the chunk files, if each is one Blosc buffer

    kind = "zarr"
    stamped_file = staticmethod(_metadata_file)

    @property
    def grain(self) -> tuple[int, ...]:
        return self.chunks

    def read(self, window: Window) -> np.ndarray:
        with errors_naming(self.path):
            # Zarr reads a missing chunk as the fill value, so a deleted array would come back blank.
            require_unchanged(_metadata_file(self.path), self.stamp)
            if self.blosc_names:
                touched = (range(axis.start // n, -(-axis.stop // n)) for axis, n in zip(window, self.chunks))
                for chunk in itertools.product(*touched):
                    _require_whole_blosc(os.path.join(self.path, self.blosc_names.format(*chunk)))
            return _array(self.path, self.stamp, os.getpid())[window]


def _require_whole_blosc(path: str) -> None:
    """Blosc trusts the length in a buffer's header, so a truncated chunk would decode to wrong voxels."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < max(int.from_bytes(file.read(16)[12:], "little"), 16):
            raise OSError(f"{path} is truncated.")


def _blosc_names(metadata_file: str) -> str | None:
    with open(metadata_file, "rb") as file:
        metadata = json.load(file)
    fields = ["{}"] * len(metadata["shape"])
    if metadata["zarr_format"] == 2:
        codec, separator = (metadata["compressor"] or {}).get("id"), metadata.get("dimension_separator") or "."
    else:
        codec, encoding = metadata["codecs"][-1]["name"], metadata["chunk_key_encoding"]
        prefixed = encoding["name"] == "default"
        separator = encoding.get("configuration", {}).get("separator", "/" if prefixed else ".")
        fields = ["c"] * prefixed + fields
    return separator.join(fields) if codec in ("blosc", "numcodecs.blosc") else None


def open_zarr(path: str, level: int) -> Opened:
    node = _open(path)
    meta: dict[Any, Any] = {MetaKeys.SPACE: SpaceKeys.RAS}
    axes = None
    if not hasattr(node, "shape"):
        pyramid = _pyramid(dict(node.attrs))
        datasets = pyramid["datasets"]
        if level >= len(datasets):
            raise ValueError(f"it has levels 0 to {len(datasets) - 1}, not level {level}")
        if "axes" in pyramid:
            axes = "".join(map(_axis_letter, pyramid["axes"]))
            meta[MetaKeys.AFFINE] = _affine(axes, datasets[level], pyramid)
        path = os.path.join(path, datasets[level]["path"])
        node = _open(path)
    elif level:
        raise ValueError(f"it is a single array, with no level {level}")
    require_numeric(node.dtype)
    metadata = _metadata_file(path)
    reader = ZarrReader(
        tuple(node.shape), path, stamp_of(os.stat(metadata)), tuple(node.chunks), _blosc_names(metadata)
    )
    return Opened(reader, node.dtype, meta, axes=axes)


def _pyramid(attributes: dict[str, Any]) -> dict[str, Any]:
    attributes = attributes.get("ome", attributes)  # 0.5 nests what 0.4 keeps at the top
    if attributes.get("multiscales"):
        return attributes["multiscales"][0]
    if attributes.get("labels"):
        raise ValueError(f"it is a group of labels; add one of {attributes['labels']} to the path")
    raise ValueError("it is a group with no OME-Zarr 'multiscales'; give the path of an array inside it")


def _axis_letter(axis: dict[str, str] | str) -> str:
    name, kind = (axis, "") if isinstance(axis, str) else (axis["name"], axis.get("type", ""))
    if kind == "space":
        return "X"
    return _AXIS_LETTERS.get(kind) or (name.upper() if name.upper() in tuple("TCZYX") else "C")


def _affine(axes: str, *owners: dict[str, Any]) -> np.ndarray:
    """Voxel to world, with world axes in the array's order."""
    scale, shift = np.ones(len(axes)), np.zeros(len(axes))
    for owner in owners:
        for step in owner.get("coordinateTransformations", ()):
            if step["type"] == "scale":
                scale, shift = scale * step["scale"], shift * step["scale"]
            elif step["type"] == "translation":
                shift = shift + step["translation"]
    spatial = [position for position, letter in enumerate(axes) if letter not in "TC"][:3]
    affine = np.eye(4)
    for row, position in enumerate(spatial):
        affine[row, row], affine[row, 3] = scale[position], shift[position]
    return affine
