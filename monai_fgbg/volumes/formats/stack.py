"""Several files of one grid as the channels of one volume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.utils import MetaKeys

from ...geometry.plan import Window
from .reader import Opened, Reader, restore_reader


@dataclass(frozen=True, eq=False)
class StackReader(Reader):
    parts: tuple[Reader, ...]

    kind = "stack"

    @property
    def grain(self) -> tuple[int, ...]:
        return (1, *self.parts[0].grain)

    @property
    def seekable(self) -> bool:
        return all(part.seekable for part in self.parts)

    def read(self, window: Window) -> np.ndarray:
        return np.stack([part.read(window[1:]) for part in self.parts[window[0]]])

    def state(self) -> dict[str, Any]:
        return {**super().state(), "parts": [part.state() for part in self.parts]}

    @classmethod
    def from_fields(cls, state: dict[str, Any]) -> Reader:
        return cls(state["shape"], tuple(map(restore_reader, state["parts"])))


def stack(files: Sequence[Opened], names: Sequence[str]) -> Opened:
    first = files[0]
    for file, name in zip(files, names):
        if file.channel_axis is not None or file.axes is not None:
            raise ValueError(f"Only files without a channel axis can be stacked as channels, and {name} has its own.")
        affines = [each.meta.get(MetaKeys.AFFINE, np.eye(4)) for each in (first, file)]
        if file.reader.shape != first.reader.shape or not np.allclose(*affines):
            raise ValueError(
                f"Files stacked as channels need one shape and affine, but {name} {file.reader.shape} "
                f"differs from {names[0]} {first.reader.shape}."
            )
    reader = StackReader((len(files), *first.reader.shape), tuple(file.reader for file in files))
    return Opened(reader, np.result_type(*(file.dtype for file in files)), first.meta, channel_axis=0)
