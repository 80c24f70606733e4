"""Running the op of a fixed step on the whole volumes of a sample. They stay lazy until something needs a tensor."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from monai.data import get_track_meta

from .._core.checks import require
from ..arrays.lazy_array import LazyArray, after
from ..arrays.samples import Sample
from ..arrays.whole import lifted, read_only, require_liftable, require_on_host, settle, stand_in, with_header
from ..ops.bookkeeping import Rearrange
from ..ops.op import KeyedOp, Kind, Notes, Op, SampleOp
from .executor import converted, rekeyed


def require_suitable(op: Op, step: Any, sample: Sample) -> None:
    """Raise an `UnsupportedError` if the exact `op` of `step` plainly cannot or need not take `sample`."""
    values = [sample[key] for key in op.keys if key in sample]
    require(get_track_meta() or (op.kind is Kind.POINT and op.gives_metadata), "track_meta is off")
    require(len(set(op.keys)) == len(op.keys), "it has a key twice")
    require(not any(getattr(value, "pending_operations", ()) for value in sample.values()), "its input is lazy")
    require(
        len(values) == len(op.keys) or getattr(step, "allow_missing_keys", False), "the sample lacks one of its keys"
    )
    if isinstance(op, KeyedOp) and not op.kind.is_bookkeeping:
        for value in values:
            require_liftable(value)


def run_on_whole(op: Op, step: Any, sample: Sample, notes: Notes) -> Sample:
    """What `step` makes of `sample`, by its exact `op`. After an `UnsupportedError`, `sample` is as good as it was."""
    if isinstance(op, SampleOp):
        return op.apply(sample, notes)
    if isinstance(op, Rearrange):
        return rekeyed(op, sample, read_only)
    assert isinstance(op, KeyedOp)
    keys = [key for key in op.keys if key in sample]
    if op.kind is Kind.CONVERT:
        arrays: dict[Hashable, LazyArray] = {key: sample[key] for key in keys if type(sample[key]) is LazyArray}
    elif op.kind is Kind.POINT:
        arrays = {key: lifted(sample[key]) for key in keys}
    else:  # else each slab of the result would repeat what is pending on its input
        arrays = {key: require_on_host(lifted(settle(sample, key))) for key in keys}
    require(not (reason := op.obstacle(arrays)), str(reason))
    result = sample | converted(step, sample) if op.kind is Kind.CONVERT else dict(sample)
    for key, effect in op.draw((), arrays).items():
        array = arrays[key]
        if op.gives_metadata and op.kind is not Kind.CONVERT:
            array = array._replace(metadata=array.metadata._replace(has_metadata=True))
        array = after(array, effect)
        header = array.metadata.header
        if effect.record is not None or effect.matrix is not None or array.metadata.dropped:
            header = stand_in(array)
        result[key] = with_header(array.view, header, array.metadata.has_metadata, array.metadata.device)
    return result
