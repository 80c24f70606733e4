"""Views that are noted in the trace of a Volume, where caches keep them. The fields are a stored format."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from monai.utils import TraceKeys

from .._core.copies import with_metadata_of
from ..kernels.job import ADD, CLIP, DIVIDE, MULTIPLY, PointOp, PointOps
from ..volumes.header import no_voxels
from ..volumes.sources import Source, header_of
from ..volumes.volume import Volume
from .metadata import Record
from .views import View, plain_view

DEFERRED = "Deferred"  # the class in the record
_FIELDS = ("matrix", "size", "channels", "dtype", "linear", "padding", "fill", "is_padded")


class IntensityMap(NamedTuple):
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

    def then(self, later: IntensityMap) -> IntensityMap:
        with np.errstate(invalid="ignore"):
            ends = np.where(later.scale == 0, 0.0, np.multiply([self.low, self.high], later.scale)) + later.shift
        ends = np.minimum(np.maximum(np.sort(ends, axis=0), later.low), later.high)
        return IntensityMap(self.scale * later.scale, self.shift * later.scale + later.shift, *ends)

    def point_ops(self) -> PointOps:
        """Shifting first and dividing then hits the ends of a window exactly."""
        if np.all(self.scale):
            linear = PointOp(ADD, self.shift / self.scale), PointOp(DIVIDE, 1 / self.scale)
        else:
            linear = PointOp(MULTIPLY, self.scale), PointOp(ADD, self.shift)
        return (*linear, PointOp(CLIP, self.low, self.high)) if self.clips else linear


class Deferred(NamedTuple):
    """A view of all of a source, with its intensities apart, and the records of the steps in it."""

    view: View
    intensity_map: IntensityMap | None = None
    records: tuple[Record, ...] = ()

    def with_intensity_map(self, intensity_map: IntensityMap) -> Deferred:
        earlier = self.intensity_map or IntensityMap(
            *np.repeat([[1.0], [0.0], [-np.inf], [np.inf]], self.view.channels, axis=1)
        )
        view = self.view._replace(fill=intensity_map.of(self.view.fill), dtype=torch.float32)
        return Deferred(view, earlier.then(intensity_map), self.records)

    def with_point_ops(self) -> View:
        point_ops = () if self.intensity_map is None else self.intensity_map.point_ops()
        return self.view._replace(point_ops=point_ops, ops_before_fill=len(point_ops)) if point_ops else self.view

    def noted(self) -> Volume:
        volume = self.view.source
        assert isinstance(volume, Volume)
        state = {name: getattr(self.view, name) for name in _FIELDS}
        state |= {"tone": self.intensity_map and tuple(self.intensity_map), "records": list(self.records)}
        header = with_metadata_of(volume._header, no_voxels(volume.ndim))
        header.applied_operations.append({TraceKeys.CLASS_NAME: DEFERRED, TraceKeys.EXTRA_INFO: state})
        return volume._with_header(header)


def deferred_on(source: Source) -> Deferred:
    """The view of all of `source` after the steps that were deferred on it, if there are any."""
    if not has_deferred_steps(source):
        return Deferred(plain_view(source))
    state = header_of(source).applied_operations[-1][TraceKeys.EXTRA_INFO]
    view = View(source, **{name: state[name] for name in _FIELDS})
    return Deferred(view, state["tone"] and IntensityMap(*state["tone"]), tuple(state["records"]))


def has_deferred_steps(source: object) -> bool:
    """Whether `source` is a Volume on which fixed steps have been noted, for a crop to carry out."""
    return isinstance(source, Volume) and any(map(is_deferred, source._header.applied_operations[-1:]))


def is_deferred(record: Record) -> bool:
    """Whether `record` of a trace is the marker that holds deferred steps."""
    return record.get(TraceKeys.CLASS_NAME) == DEFERRED
