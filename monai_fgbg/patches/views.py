"""A view: what one key of one patch will be. Folding a step into it changes only a few numbers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.utils import TraceKeys

from .._core.arrays import plain, torch_dtype
from .._core.copies import with_metadata_of
from ..geometry.grid import Shape
from ..geometry.maps import identity_map, with_rank
from ..volumes.header import no_voxels
from ..volumes.sources import Source, affine_of, header_of, spatial_shape
from ..volumes.volume import Volume
from .kernels.job import BORDER, CONSTANT, MIRROR, Tone
from .padding import Padding, require_fit
from .records import Record

DEFERRED = "Deferred"  # the class in the record of a step that was noted on a Volume and not yet carried out
PADDINGS = {"constant": CONSTANT, "edge": BORDER, "reflect": MIRROR}  # by the modes of np.pad


class View(NamedTuple):
    source: Source
    matrix: np.ndarray  # from a voxel of the view to one of the source; never changed in place
    size: Shape
    channels: int
    dtype: torch.dtype
    linear: bool | None = None  # None until a warp asks for a mode
    padding: int = BORDER
    fill: Any = 0.0  # one number, or one per channel
    is_padded: bool = False  # by a pad, whose padding later warps then see instead of their own
    tone: Tone | None = None
    records: tuple[Record, ...] = ()

    @property
    def shape(self) -> Shape:
        """With `ndim`, all that MONAI's `randomize` methods ask of an image."""
        return (self.channels, *self.size)

    @property
    def ndim(self) -> int:
        return len(self.size) + 1

    @property
    def affine(self) -> np.ndarray:
        affine = affine_of(header_of(self.source))
        return affine @ with_rank(self.matrix, len(affine) - 1)

    def moved(self, matrix: np.ndarray | None, size: Shape, record: Record | None) -> View:
        """After a step whose `matrix` leads from its result to its input."""
        records = self.records if record is None else (*self.records, record)
        return View(self.source, self.matrix if matrix is None else self.matrix @ matrix, size, *self[3:-1], records)

    def warped(self, matrix: np.ndarray, size: Shape, linear: bool, padding: int) -> View:
        """Nearest neighbor wins over linear, so that a label gains no new value."""
        view = self._replace(linear=linear and self.linear is not False, dtype=torch.float32).moved(matrix, size, None)
        return view if self.is_padded else view._replace(padding=padding, fill=0.0)

    def padded(self, padding: Padding) -> View:
        require_fit(padding.value, self.dtype, self.source)
        return self._replace(padding=PADDINGS[padding.mode], fill=padding.value, is_padded=True)

    def toned(self, scale: Any, shift: Any, low: float = -math.inf, high: float = math.inf) -> View:
        """After ``clip(value * scale + shift, low, high)``. `scale` and `shift` may differ by channel."""
        old = self.tone or Tone(*np.repeat([[1.0], [0.0], [-np.inf], [np.inf]], self.channels, axis=1))
        with np.errstate(invalid="ignore"):
            ends = np.where(np.equal(scale, 0), 0.0, np.multiply([old.low, old.high], scale)) + shift
        ends = np.minimum(np.maximum(np.sort(ends, axis=0), low), high)
        fill = np.minimum(np.maximum(np.multiply(self.fill, scale) + shift, low), high)
        return self._replace(
            tone=Tone(old.scale * scale, old.shift * scale + shift, *ends), fill=fill, dtype=torch.float32
        )


def view_of(source: Source) -> View:
    """All of `source`, after the steps that were deferred on it."""
    size = spatial_shape(source, "input")
    if isinstance(source, Volume):
        if (state := deferred_state(source)) is not None:
            tone = None if state["tone"] is None else Tone(*state["tone"])
            return View(**{**state, "source": source, "tone": tone, "records": tuple(state["records"])})
        return View(source, identity_map(len(size)), size, source.shape[0], source.dtype)
    values = plain(source)
    return View(source, identity_map(len(size)), size, len(values), torch_dtype(values.dtype))


def deferred_state(volume: Volume) -> dict[str, Any] | None:
    trace = header_of(volume).applied_operations
    return trace[-1][TraceKeys.EXTRA_INFO] if trace and is_deferred(trace[-1]) else None


def is_deferred(record: Any) -> bool:
    return record.get(TraceKeys.CLASS_NAME) == DEFERRED


def deferred(view: View) -> Volume:
    """The Volume of `view` with the view noted in its trace, where caches keep it."""
    volume: Any = view.source
    state = {**view._asdict(), "tone": view.tone and tuple(view.tone), "records": list(view.records)}
    del state["source"]
    header = with_metadata_of(volume._header, no_voxels(volume.ndim))
    header.applied_operations.append({TraceKeys.CLASS_NAME: DEFERRED, TraceKeys.EXTRA_INFO: state})
    return volume._with_header(header)
