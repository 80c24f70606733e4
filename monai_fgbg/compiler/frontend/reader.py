"""From a chain to a `Program`, and from a transform to a `Step`."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import monai.transforms as mt
from monai.utils import TraceKeys

from ..._core.checks import UnsupportedError, require
from ..._core.steps import keys_of, step_name
from ...arrays.metadata import TraceId
from ...ops.moves import Crop
from ...ops.op import Op, SampleOp
from ...ops.registry import REGISTRY, ReadContext, op_of
from ...runtime.fused import Fused
from ...runtime.hidden_draws import Uncached
from ...runtime.introspection import is_users_code
from ...runtime.logs import StepLog
from ...runtime.program import Program, Step, Traits
from ...runtime.trace_ids import traceable_parts
from ...transforms.class_crop import RandCropByLabelClassesd
from ...transforms.compose import acts_as_flat, is_cacheable, is_lazy, runs_in_order
from ...transforms.cropper import Cropper, Cropperd
from ...transforms.indexer import Indexer, Indexerd
from ...transforms.pos_neg_crop import RandCropByPosNegLabeld
from ...transforms.random_state import has_own_randomize
from ...transforms.to_volume import ToVolumed
from .copies import OURS, is_ours, parts
from .limits import require_within_limits

_CROPPERS = Cropper, Cropperd, mt.Crop, mt.Cropd, mt.MultiSampleTrait
# These have MONAI's trait of a cropper too, and yet give whole volumes.
_NO_CROPPERS = (
    *(kind for kind in OURS if "Indices" in kind.__name__),
    Indexer,
    Indexerd,
    mt.CropForeground,
    mt.CropForegroundd,
)
_SPATIAL = (
    mt.LazyTrait,
    mt.Rand2DElasticd,
    mt.Rand3DElasticd,
    mt.GridDistortiond,
    mt.RandGridDistortiond,
    mt.RandSmoothDeformd,
)


def read_chain(chain: mt.Compose, context: ReadContext, resample_once: bool) -> Program:
    """The steps of `chain`, without its nesting where that makes no difference, as a program for the passes."""
    if not runs_in_order(chain):
        return Program((read(chain, context),), resample_once)
    overrides = [own for own in (chain.overrides or {}).values() if isinstance(own, dict)]
    logs: dict[int, StepLog] = {}
    return Program(
        tuple(read(step, context, logs) for step in _flat(chain, chain)),
        resample_once,
        is_lazy(chain),
        bool(chain.lazy) and all(set(own) <= {"mode", "padding_mode"} for own in overrides),
        "the chain has unpack_items or no map_items" if chain.unpack_items or not chain.map_items else None,
    )


def _flat(chain: mt.Compose, outer: mt.Compose) -> Iterator[Any]:
    for step in chain.transforms:
        yield from _flat(step, outer) if runs_in_order(step) and acts_as_flat(step, outer) else [step]


def read(transform: Any, context: ReadContext, logs: dict[int, StepLog] | None = None) -> Step:
    """The step for one `transform`: with its op, or with the `reason` that it has none.

    `logs` gains its log, by its id, so that a transform which occurs twice in a chain has one.
    """
    logs = {} if logs is None else logs
    is_container, is_random = isinstance(transform, mt.Compose), isinstance(transform, mt.Randomizable)
    children = tuple(read(each, context, logs) for each in transform.transforms) if is_container else ()
    require_within_limits(transform)
    entry, op, reason = REGISTRY.get(type(transform)), None, ""
    try:
        op = _op_of(transform, context)
    except UnsupportedError as error:
        reason = str(error)
    inner = [attrgetter(path)(transform) for path in entry.generators] if entry and op and is_random else []
    if any(getattr(part, "prob", 1) != 1 for part in inner):
        op, reason = None, "a step inside it has a prob of its own"
    crops, scans, boxes = _cropping(transform, children)
    can_be_lazy = isinstance(transform, mt.LazyTrait)
    has_kind = not isinstance(op, SampleOp)
    traits = Traits(
        is_fixed=is_cacheable(transform),
        is_users_code=is_users_code(transform),
        is_plain_function=not isinstance(transform, mt.Transform),
        is_spatial=not is_container and (op.kind.moves_voxels if op and has_kind else isinstance(transform, _SPATIAL)),
        can_be_lazy=can_be_lazy,
        may_write=any(child.traits.may_write for child in children) if is_container else not can_be_lazy,
        crops=crops,
        crops_boxes=any(kind.__name__ == "RandCropBoxByPosNegLabeld" for kind in type(transform).__mro__),
        scans=scans,
        loads="arrays"
        if isinstance(transform, mt.LoadImaged)
        else "Volumes"
        if isinstance(transform, ToVolumed)
        else None,
    )
    return Step(
        step_name(transform),
        transform,
        tuple(dict.fromkeys([*keys_of(transform), *(key for child in children for key in child.keys)])),
        op,
        traits,
        children,
        (transform, *inner) if is_random else (),
        tuple(context.user_ids.get(id(part), id(part)) for part in traceable_parts(transform)),
        boxes,
        reason,
        log=logs.setdefault(id(transform), StepLog()),
    )


def _op_of(transform: Any, context: ReadContext) -> Op:
    if isinstance(transform, Uncached):
        raise UnsupportedError(f"it draws from {transform.generator}, so it is not cached")
    if isinstance(transform, _CROPPERS) and not isinstance(transform, _NO_CROPPERS) and type(transform) not in REGISTRY:
        require(is_ours(transform), "it is not a cropper of monai_fgbg")
        return _crop(transform, context)
    return op_of(transform, context)


def _crop(cropper: Any, context: ReadContext) -> Crop:
    is_plain = isinstance(cropper, Cropperd) and all(map(is_ours, parts(cropper)))
    is_plain = is_plain and not any(has_own_randomize(part) for part in parts(cropper) if hasattr(part, "randomize"))
    require(
        is_plain and not getattr(cropper.cropper, "_per_channel", False), "it is a crop that takes no other steps in"
    )
    infos = cropper.cropper._trace_steps()
    trace_ids = [
        TraceId(info[TraceKeys.CLASS_NAME], context.user_ids.get(info[TraceKeys.ID], info[TraceKeys.ID]))
        for info in infos
    ]
    is_uncapped = isinstance(cropper, RandCropByLabelClassesd) and cropper.cropper.max_samples_per_class is None
    return Crop(
        keys=cropper.keys,
        trace_ids=tuple(trace_ids) if infos[0][TraceKeys.TRACING] else (),
        makes_list=isinstance(cropper, mt.MultiSampleTrait),
        pads=cropper.cropper._padding is not None,
        can_be_pending=cropper.cropper._defers(lazy=True),
        given_index_keys=cropper._consumed_keys(),
        label_key=getattr(cropper, "label_key", None),
        image_key=getattr(cropper, "image_key", None),
        weights_key=getattr(cropper, "w_key", None),
        turns_indices=is_uncapped or isinstance(cropper, RandCropByPosNegLabeld),
    )


def _cropping(transform: Any, children: tuple[Step, ...]) -> tuple[bool, bool, Any]:
    """Whether it crops, whether it scans a whole volume for that, and the boxes that it keeps in line."""
    if children or isinstance(transform, Fused):
        steps = children or transform.steps
        boxes = next((step.boxes for step in steps if step.boxes), None)
        return any(step.traits.crops for step in steps), any(step.traits.scans for step in steps), boxes
    if not isinstance(transform, _CROPPERS) or isinstance(transform, _NO_CROPPERS):
        return False, False, None
    names = ("fg_indices_key", "indices_key", "fg_indices", "indices")
    given = [getattr(transform, name) for name in names if hasattr(transform, name)]
    is_weighted = hasattr(transform, "w_key") or hasattr(transform, "weight_map")
    scans = is_weighted or (bool(given) and all(each is None for each in given))
    return True, scans, transform._boxes if isinstance(transform, Cropperd) else None
