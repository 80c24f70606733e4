"""From what the user gives to a reader."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from monai.utils import ImageMetaKey

from .._core.arrays import torch_dtype
from .._core.urls import without_secrets
from .formats import is_open_object, open_file, open_object
from .formats.memory import open_array
from .formats.reader import Opened
from .formats.stack import stack


def check_options(channel_dim: Any, dtype: Any, axes: Any, level: Any, time: Any, dataset: Any = None) -> None:
    """Refuse options that are wrong for any source."""
    no_channel = channel_dim == "no_channel" or (isinstance(channel_dim, float) and math.isnan(channel_dim))
    if not (channel_dim is None or no_channel or isinstance(channel_dim, Integral)):
        raise ValueError(f"channel_dim must be an axis number, 'no_channel' or None, got {channel_dim!r}.")
    if axes is not None:
        letters = axes.upper() if isinstance(axes, str) else ""
        if not letters or not set(letters) <= set("TCZYX") or len(set(letters)) < len(letters):
            raise ValueError(f"axes must be distinct letters out of 'TCZYX', got {axes!r}.")
        if channel_dim is not None:
            raise ValueError("Give axes or channel_dim, not both.")
    for name, value in (("level", level), ("time", 0 if time is None else time)):
        if not isinstance(value, Integral) or int(value) < 0:
            raise ValueError(f"{name} must be a whole number from 0 up, got {value!r}.")
    if not (dataset is None or isinstance(dataset, (str, Integral))):
        raise ValueError(f"dataset must be a name or a number, got {dataset!r}.")
    if dtype is not None and not (isinstance(dtype, str) and dtype == "auto"):
        torch_dtype(dtype)


def open_source(source: Any, level: int, dataset: str | int | None) -> Opened:
    """A reader for whatever `Volume` takes: an array, an open object, a file or a list of files."""
    if isinstance(source, (np.ndarray, torch.Tensor)):
        return open_array(source)
    if is_open_object(source):
        opened, name = open_object(source, level, dataset)
    else:
        paths = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
        if not paths or not all(isinstance(path, (str, os.PathLike)) for path in paths):
            raise TypeError(
                "A Volume is made from a path, a URL, a list of paths, an array, a tensor, or an open h5py or Zarr "
                f"object, not from {without_secrets(repr(source)):.200}."
            )
        names = [os.path.expanduser(os.fspath(path)) for path in paths]
        files = [open_file(name, int(level), dataset) for name in names]
        names = list(map(without_secrets, names))
        opened, name = files[0] if len(files) == 1 else stack(files, names), names[0]
    if name is not None:
        opened.meta[ImageMetaKey.FILENAME_OR_OBJ] = name
    return opened
