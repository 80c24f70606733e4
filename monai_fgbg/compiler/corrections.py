"""`Invertd` as its user means it: scores and labels are moved back to the grid of the file, and nothing else.

MONAI's step also undoes a normalization on them, takes what was cropped away for a logit of 0, and skips scores or
images that have lost their trace. Each correction changes the input or the result of the step, which then runs as ever.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys, TraceKeys

from .._core.arrays import plain
from .._core.checks import UnsupportedError
from .._core.interop import meta_state, with_meta_state
from .._core.names import file_name
from ..arrays.lazy_array import LazyArray
from ..arrays.metadata import Record
from ..arrays.renderer import device_of
from ..arrays.samples import Sample
from ..arrays.scores import Unseen
from ..arrays.views import origin_of
from ..arrays.whole import as_tensor, stand_in_if_lazy, with_header
from ..ops.inversion import NO_NORMALIZATION, for_key_of
from ..ops.registry import for_one_key
from ..ops.tracing import Tracer
from ..rules.chain import Case, Link, Site
from ..rules.predictions import denormalized_scores, holds_scores, missing_trace
from ..rules.unseen import ZeroReading, reading_of_zeros, unseen_scores
from ..transforms.compose import allowing_missing_keys, with_steps

ONLY_MOVED = "it only moves scores and labels back, where MONAI would undo the normalization of the image on them"
BACKGROUND = "what the network never saw is background, where MONAI would take it for a logit of 0"
PLAIN_SCORES = "it inverts scores that have no metadata, which MONAI would skip"
LOST_TRACE = "it undoes the steps before ToTensord, whose records that step has dropped"

_ANY_SIZE = "Resize"  # the record whose inverse is right for an input of any size
_LEAVE_PARTS_OUT = ("Crop", "Affine", "Rotate", "Zoom", "Resampled", "ResampleToMatch")  # in the names of records


class Inversion(NamedTuple):
    """The `Invertd` or `Invert` at `site` and the steps that it is to undo.

    `run` applies a step like it to a sample, and `note` is told of each correction.
    """

    site: Site
    undone: Sequence[Link]
    run: Callable[[Any, Any], Any]
    note: Callable[[str], None]

    def __call__(self, case: Case) -> Sample:
        link, sample = self.site.link, dict(case.sample)
        with allowing_missing_keys(link.step.transform):  # MONAI's own way of doing that is not safe for threads
            for key in link.keys if link.keys == (None,) else link.step.key_iterator(sample):
                sample = self._inverted(link.step if key is None else for_key_of(link.step, key), key, sample, case)
        return sample

    def _inverted(self, step: Any, key: Hashable, sample: Sample, case: Case) -> Sample:
        original = None if key is None else step.orig_keys[0]
        image, voxels = stand_in_if_lazy(sample.get(original)), case.voxels(key)
        if not isinstance(image, MetaTensor) or voxels is None:
            self._require_nothing_to_undo(key, original, sample)
            return self._run(step, key, sample)
        if not isinstance(sample[key], (MetaTensor, LazyArray)):
            self.note(PLAIN_SCORES)
            sample = sample | {key: MetaTensor(sample[key])}
        elif type(scores := sample[key]) is LazyArray and not scores.metadata.has_metadata:
            self.note(PLAIN_SCORES)
            sample = sample | {key: with_header(scores.view, scores.metadata.header)}
        trace = image.applied_operations
        if trace and trace[0].get(TraceKeys.CLASS_NAME) == "ToTensord" and self._drops_trace(original):
            step, trace = self._with_lost_trace(step, key, original, sample, image)
        if any(map(_is_normalization, trace)) and any(each.family == "NormalizeIntensity" for each in self.undone):
            source = case.voxels(original)
            if holds_scores(self.site, key, voxels, source.shape[0] if source else -1, key == original):
                self.note(ONLY_MOVED)
                trace = [_without_effect(record) if _is_normalization(record) else record for record in trace]
            elif key != original:
                denormalized_scores(self.site.link, voxels, original)
        traced = sample if trace is image.applied_operations else sample | {original: _traced(sample[original], trace)}
        if key is not None:
            _require_fitting_trace(key, original, traced)
        reading = reading_of_zeros(self.site, key)
        if reading is None or not any(map(_leaves_parts_out, trace)):
            result = self._run(step, key, traced)
        else:
            result = self._with_background(step, key, traced, reading)
        return result if key == original else result | {original: sample[original]}

    def _run(self, step: Any, key: Hashable, sample: Sample) -> Sample:
        return {None: self.run(step, sample[None])} if key is None else self.run(step, sample)

    def _require_nothing_to_undo(self, key: Hashable, original: Hashable, sample: Sample) -> None:
        moves = [link for link in self.undone if link.is_spatial and original in link.keys]
        if (
            moves
            and not isinstance(stand_in_if_lazy(sample.get(original)), MetaTensor)
            and f"{original}_transforms" not in sample
        ):
            if original in sample:
                cause, way_out = "that has no metadata", "Keep it a MetaTensor, and leave track_meta on."
            else:
                cause, way_out = "the sample lacks that key", f"Set orig_keys to one of {list(sample)}."
            missing_trace(self.site.link, key, original, cause, way_out)

    def _drops_trace(self, original: Hashable) -> bool:
        return any(link.family == "ToTensor" and original in link.keys for link in self.undone)

    def _with_lost_trace(
        self, step: Any, key: Hashable, original: Hashable, sample: Sample, image: MetaTensor
    ) -> tuple[Any, list[Record]]:
        """A step without the last `ToTensord`, and the trace that the image would have had without it."""
        links = [link for link in self.undone if original in link.keys]
        last = max(at for at, link in enumerate(links) if link.family == "ToTensor")
        earlier = [link for link in links[:last] if link.is_spatial or link.family == "Transpose"]
        is_denormalized = key == original and any(link.family == "NormalizeIntensity" for link in links[:last])
        records = None if is_denormalized else _replayed(earlier, original, sample, image, len(links) - last > 1)
        if records is None:
            way_out = "Put EnsureTyped in its place, which keeps the trace."
            missing_trace(self.site.link, key, original, "ToTensord has dropped its trace", way_out)
            return step, image.applied_operations
        self.note(LOST_TRACE)
        step = copy.copy(step)
        step.transform = with_steps(mt.Compose(), [link.step for link in (*earlier, *links[last + 1 :])] or [_NOTHING])
        for record in (later := copy.deepcopy(image.applied_operations[1:])):
            record[TraceKeys.ID] = TraceKeys.NONE  # an accelerated chain names the user's steps, and these are its own
        return step, [*records, *later]

    def _with_background(self, step: Any, key: Hashable, sample: Sample, reading: ZeroReading) -> Sample:
        """Invert `key`, and give the lowest logit to the voxels that an inverted image of ones does not cover."""
        finish = step.post_func if key is None else step.post_func[0]
        step = copy.copy(step)
        step.post_func = None if key is None else (None,)
        header, values = stand_in_if_lazy(sample[key]), sample[key]
        device = device_of(origin_of(values.view)) if type(values) is LazyArray else values.device
        ones = torch.ones(1, *header.shape[1:], device=device)
        covered = self._run(step, key, sample | {key: with_meta_state(ones, dict(meta_state(header)))})[key]
        unseen = Unseen(plain(as_tensor(covered))[0] < 0.5, reading.has_background)
        result = self._run(step, key, sample)
        scores = result[key]
        is_unseen = stand_in_if_lazy(scores).is_floating_point() and unseen.mask.any()
        if is_unseen and reading.changed_by is not None:
            unseen_scores(self.site.link, key, reading.changed_by)
        elif is_unseen:
            self.note(BACKGROUND)
            if type(scores) is LazyArray:
                scores = scores._replace(view=scores.view.then(unseen))
            else:
                scores = with_meta_state(unseen.filled(plain(scores)), meta_state(scores))
        return result | {key: finish(as_tensor(scores)) if callable(finish) else scores}


_NOTHING = mt.Flipd("a key that no sample has", allow_missing_keys=True)  # `Invertd` needs a step to undo


def _is_normalization(record: Record) -> bool:
    return record.get(TraceKeys.CLASS_NAME) == "NormalizeIntensity"


def _without_effect(record: Record) -> Record:
    """A record whose inverse changes no value. Its step stays in the chain, which must find a record for it."""
    return record | {TraceKeys.EXTRA_INFO: NO_NORMALIZATION}


def _leaves_parts_out(record: Record) -> bool:
    name = str(record.get(TraceKeys.CLASS_NAME))
    return any(part in name for part in _LEAVE_PARTS_OUT) and "90" not in name


def _traced(value: Any, trace: list[Record]) -> Any:
    """`value`, a MetaTensor or a `LazyArray`, with another `trace`. The two share all else."""
    header = stand_in_if_lazy(value)
    header = with_meta_state(plain(header), dict(meta_state(header)))
    header.applied_operations = trace
    return with_header(value.view, header, device=value.metadata.device) if type(value) is LazyArray else header


def _replayed(
    links: Sequence[Link], key: Hashable, sample: Sample, image: MetaTensor, goes_on: bool
) -> list[Record] | None:
    """The records that the spatial steps `links` have left on `image`, or None if they cannot be known.

    The steps run again on an array with no channel, on the grid of the file. Unless the chain `goes_on` after them,
    they must end on the grid of `image`.
    """
    meta = image.meta
    if not links:
        return []
    if any(link.is_random or link.is_users_code for link in links) or MetaKeys.ORIGINAL_AFFINE not in meta:
        return None
    shape = [int(length) for length in np.ravel(meta.get(MetaKeys.SPATIAL_SHAPE, ()))]
    stand_in = MetaTensor(torch.empty(0, *shape), affine=torch.as_tensor(meta[MetaKeys.ORIGINAL_AFFINE]).clone())
    try:
        for link in links:
            stand_in = Tracer(blends_exactly=False).run(partial(_applied, link.step, key, stand_in, sample))
    except UnsupportedError:  # the step needs voxels, or a key that is gone
        return None
    later = [record for record in image.applied_operations[1:] if TraceKeys.ORIG_SIZE in record and goes_on]
    size = tuple(map(int, later[0][TraceKeys.ORIG_SIZE])) if later else image.shape[1:]
    is_there = later or np.allclose(stand_in.affine, image.affine, atol=1e-3)
    return stand_in.applied_operations if is_there and stand_in.shape[1:] == size else None


def _applied(step: Any, key: Hashable, stand_in: MetaTensor, sample: Sample) -> MetaTensor:
    if isinstance(step, mt.CropForegroundd):
        start, end = (np.asarray(sample[name]).astype(int) for name in (step.start_coord_key, step.end_coord_key))
        return cast(MetaTensor, step.cropper.crop_pad(stand_in, start, end, lazy=False))
    return cast(
        MetaTensor, for_one_key(step, key, stand_in, **({"lazy": False} if isinstance(step, mt.LazyTrait) else {}))
    )


def _require_fitting_trace(key: Hashable, original: Hashable, sample: Sample) -> None:
    """Raise a ValueError if the scores at `key` are not on the grid at which the trace of `original` ends."""
    scores, image = stand_in_if_lazy(sample[key]), stand_in_if_lazy(sample[original])
    if scores.shape[1:] == image.shape[1:]:
        return
    names = [record.get(TraceKeys.CLASS_NAME, "") for record in image.applied_operations]
    spatial = [name for name in names if not name.startswith(("Normalize", "Lambda", "ToTensor"))]
    if spatial and not (spatial[-1] == _ANY_SIZE and scores.ndim == image.ndim) and not image.pending_operations:
        where = f" of {name}" if (name := file_name(image)) else ""
        raise ValueError(
            f"Invertd cannot undo the trace of {original!r}{where} on {key!r}, because that trace ends at the "
            f"spatial shape {tuple(image.shape[1:])}, and the scores have {tuple(plain(scores).shape[1:])} after "
            "their first axis. Give it the channel-first scores of that one case, as decollate_batch makes them."
        )
