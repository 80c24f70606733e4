"""`Invertd` on scores. Each step's own inverse runs on a stand-in, and what it asks of torch becomes an action."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import monai.transforms as mt
import torch
from monai.data import MetaTensor
from monai.data.utils import no_collation
from monai.utils import TraceKeys

from .._core.checks import UnsupportedError, require
from .._core.interop import lambda_of
from .._core.steps import keys_of, step_name
from ..arrays.lazy_array import LazyArray
from ..arrays.samples import Sample
from ..arrays.whole import as_tensor, lifted, require_liftable, stand_in, stand_in_if_lazy, with_header
from ..transforms.compose import inverse_of, leaves, runs_in_order, with_steps
from .op import Notes, SampleOp
from .registry import KEYS, ReadContext, folds, op_of
from .tracing import Tracer

NO_NORMALIZATION = {"sub": [0], "div": [1], "channel_wise": False, "nonzero": False}  # what its record would hold


@dataclass(frozen=True, kw_only=True)
class Invert(SampleOp):
    """The op of `Invertd`. MONAI's own step sees to all metadata, and to the inverses that are not traceable."""

    def traced_steps(self) -> list[Any]:
        """The steps whose inverses it turns into actions."""
        return [step for stage in leaves(self.step.transform) for step in _parts(stage) if _is_traceable(step)]

    def require_suitable(self, sample: Sample) -> None:
        for key in self.present(sample):
            require(type(sample[key]) in (LazyArray, MetaTensor), "its input is not a MetaTensor")
            require_liftable(_detached(sample[key]))

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        self.require_suitable(sample)
        for key in self.present(sample):
            sample = _inverted(for_key_of(self.step, key), sample, notes)
        return sample


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _parts(stage: Any) -> Iterator[Any]:
    """A stage of an accelerated chain names the steps whose inverses make its own, if they do."""
    yield from getattr(stage, "inverted_steps", None) or [stage]


def _is_traceable(step: Any) -> bool:
    try:
        return op_of(step).is_traceable
    except UnsupportedError:
        return False


def _is_known(step: Any, key: Hashable, header: MetaTensor) -> bool:
    if not isinstance(step, mt.InvertibleTransform) or (keys_of(step) and key not in keys_of(step)):
        return True
    if type(step) is mt.NormalizeIntensityd:
        records = [each for each in header.applied_operations if each.get(TraceKeys.CLASS_NAME) == "NormalizeIntensity"]
        return all(_has_no_effect(record[TraceKeys.EXTRA_INFO]) for record in records)
    return _is_traceable(step) or (type(step) is mt.Lambdad and lambda_of(step).inv_func is no_collation)


def _has_no_effect(info: dict[str, Any]) -> bool:
    return not (info["nonzero"] or info["channel_wise"]) and all(
        type(info[name][0]) is int and info[name] == NO_NORMALIZATION[name] for name in ("sub", "div")
    )


class _Undoing(mt.MapTransform, mt.InvertibleTransform):
    """Takes the place of `step` in the chain that `Invertd` undoes. All of them work on the one item of `state`."""

    def __init__(self, step: Any, state: list[Any], notes: Notes) -> None:
        mt.MapTransform.__init__(self, [None])
        self.step, self.state, self.notes = step, state, notes

    def __call__(self, data: Any) -> Any:
        return self.step(data)

    def inverse(self, data: Any) -> Any:
        key, given = next(iter(data.items()))
        if (array := self.state[0]) is not None:
            array = with_header(array.view, given)
            try:
                self.state[0] = self._traced(key, array)
                return data | {key: self.state[0].metadata.header}
            except UnsupportedError as error:
                self.notes.fall_back(f"MONAI undid {step_name(self.step)}: {error}")
            given = as_tensor(array)
        result = inverse_of(self.step, data | {key: given}, allow_missing_keys=True)
        try:
            self.state[0] = lifted(result[key])
            return result | {key: self.state[0].metadata.header}
        except UnsupportedError:
            self.state[0] = None
            return result

    def _traced(self, key: Hashable, array: LazyArray) -> LazyArray:
        header, tracer = stand_in(array), Tracer(blends_exactly=False)
        require(all(_is_known(step, key, header) for step in _parts(self.step)), "we do not know its record")
        header = tracer.run(partial(inverse_of, self.step, {key: header}, allow_missing_keys=True))[key]
        tracer.require_explained(None, array, header)
        return tracer.followed(None, array, header)


def _inverted(step: mt.Invertd, sample: Sample, notes: Notes) -> Sample:
    """`sample` after our own copy of a `step` that has one key."""
    (key,), (original,), (device,), (post_func,) = step.keys, step.orig_keys, step.device, step.post_func
    array = lifted(_detached(sample[key]))
    state: list[Any] = [array]
    step.device = step.post_func = (None,)
    if isinstance(chain := step.transform, mt.Compose) and runs_in_order(chain):
        steps = [each for each in chain.flatten().transforms if isinstance(each, mt.InvertibleTransform)]
        step.transform = with_steps(chain, [_Undoing(each, state, notes) for each in steps]) if steps else chain
    else:
        step.transform = _Undoing(chain, state, notes)
    headers = {name: stand_in_if_lazy(sample[name]) for name in (original,) if name in sample and name != key}
    result = step(sample | headers | {key: stand_in(array)}) | {name: sample[name] for name in headers}
    if state[0] is None:
        inverted = result[key].to(device=device) if isinstance(result[key], torch.Tensor) else result[key]
    else:
        target = array.metadata.device if device is None else torch.device(device)
        inverted = with_header(state[0].view, result[key], device=target)
    return result | {key: post_func(as_tensor(inverted)) if callable(post_func) else inverted}


def for_key_of(step: mt.Invertd, key: Hashable) -> mt.Invertd:
    """A copy of `step` for only this one of its keys."""
    one, at = copy.copy(step), step.keys.index(key)
    vars(one).update({name: values[at : at + 1] for name, values in vars(step).items() if type(values) is tuple})
    return one


def inverted_example(step: Any) -> mt.Compose:
    """A chain that runs the `step` of an example, and undoes it on scores and on a label."""
    forward = mt.Compose([mt.Flipd(KEYS, 0), *leaves(step)]).set_random_state(0)
    for each in (each for each in forward.transforms if isinstance(each, mt.RandomizableTransform)):
        each.prob = 1
    copies = mt.CopyItemsd(KEYS, names=["scores", "classes"])
    return mt.Compose(
        [*forward.transforms, copies, mt.Invertd(["scores", "classes"], forward, KEYS, nearest_interp=(False, True))]
    )


@folds(
    mt.Invertd,
    whole_examples={"invert": lambda _: inverted_example(mt.Spacingd(KEYS, 1.7, mode=("bilinear", "nearest")))},
)
def _read_invert(step: mt.Invertd, context: ReadContext) -> Invert:
    return Invert(keys=step.keys, step=step)
