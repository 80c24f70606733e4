"""Views that are noted in the trace of a Volume, where caches keep them. The fields are a stored format."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from monai.utils import TraceKeys

from .._core.copies import with_metadata_of
from ..kernels.job import ADD, CLIP, DIVIDE, MULTIPLY, Point, Points
from ..volumes.header import no_voxels
from ..volumes.sources import Source, header_of
from ..volumes.volume import Volume
from .records import Record
from .views import View, plain_view

DEFERRED = "Deferred"  # the class in the record
_FIELDS = ("matrix", "size", "channels", "dtype", "linear", "padding", "fill", "is_padded")


class Tone(NamedTuple):
    """``clip(value * scale + shift, low, high)``, with one float64 of each, or one per channel."""

    scale: Any
    shift: Any
    low: Any = -np.inf
    high: Any = np.inf

    @property
    def clips(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).any())

    def of(self, values: Any) -> Any:
        return np.minimum(np.maximum(np.multiply(values, self.scale) + self.shift, self.low), self.high)

    def then(self, later: Tone) -> Tone:
        with np.errstate(invalid="ignore"):
            ends = np.where(later.scale == 0, 0.0, np.multiply([self.low, self.high], later.scale)) + later.shift
        ends = np.minimum(np.maximum(np.sort(ends, axis=0), later.low), later.high)
        return Tone(self.scale * later.scale, self.shift * later.scale + later.shift, *ends)

    def points(self) -> Points:
        """Shifting first and dividing then hits the ends of a window exactly."""
        if np.all(self.scale):
            linear = Point(ADD, self.shift / self.scale), Point(DIVIDE, 1 / self.scale)
        else:
            linear = Point(MULTIPLY, self.scale), Point(ADD, self.shift)
        return (*linear, Point(CLIP, self.low, self.high)) if self.clips else linear


class Deferred(NamedTuple):
    """A view of all of a source, with its intensities apart, and the records of the steps in it."""

    view: View
    tone: Tone | None = None
    records: tuple[Record, ...] = ()

    def toned(self, tone: Tone) -> Deferred:
        earlier = self.tone or Tone(*np.repeat([[1.0], [0.0], [-np.inf], [np.inf]], self.view.channels, axis=1))
        view = self.view._replace(fill=tone.of(self.view.fill), dtype=torch.float32)
        return Deferred(view, earlier.then(tone), self.records)

    def with_points(self) -> View:
        points = () if self.tone is None else self.tone.points()
        return self.view._replace(points=points, points_before_fill=len(points)) if points else self.view

    def noted(self) -> Volume:
        volume = self.view.source
        assert isinstance(volume, Volume)
        state = {name: getattr(self.view, name) for name in _FIELDS}
        state |= {"tone": self.tone and tuple(self.tone), "records": list(self.records)}
        header = with_metadata_of(volume._header, no_voxels(volume.ndim))
        header.applied_operations.append({TraceKeys.CLASS_NAME: DEFERRED, TraceKeys.EXTRA_INFO: state})
        return volume._with_header(header)


def deferred_on(source: Source) -> Deferred:
    if not has_deferred_steps(source):
        return Deferred(plain_view(source))
    state = header_of(source).applied_operations[-1][TraceKeys.EXTRA_INFO]
    view = View(source, **{name: state[name] for name in _FIELDS})
    return Deferred(view, state["tone"] and Tone(*state["tone"]), tuple(state["records"]))


def has_deferred_steps(source: object) -> bool:
    return isinstance(source, Volume) and any(map(is_deferred, source._header.applied_operations[-1:]))


def is_deferred(record: Record) -> bool:
    return record.get(TraceKeys.CLASS_NAME) == DEFERRED
