"""Which steps are folded, and which of them draw along with a crop."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace

import monai.transforms as mt

from ...ops.elastic import Elastic
from ...ops.intensities import IntensityMapOp
from ...ops.moves import Crop, Squeeze
from ...ops.op import Kind
from ...ops.warps import WarpOp
from ...runtime.program import Step
from ...transforms.to_volume import ToVolumed
from ..verify import why_op_differs
from .boxes import BoxPaths
from .indices import indexer_of

LAZY = "MONAI's lazy mode runs it; pass resample_once=True, or lazy=False to Compose"


@dataclass
class Policy:
    resample_once: bool
    obstacle: str | None  # what keeps every step of the chain from being folded, if anything does
    lazy: bool
    boxes: BoxPaths
    _distrusted: dict[int, str | None] = field(default_factory=dict)

    def why_not(self, step: Step, merging: bool = False) -> str | None:
        """Why `step` cannot be folded, with the way out if there is one."""
        op = step.op
        if op is None:
            return step.why_opaque
        if self.obstacle or (self.lazy and step.can_be_lazy and not step.is_lazy and not _is_eager_crop(step)):
            return self.obstacle or LAZY
        if isinstance(op, WarpOp) and op.inexact and not merging:
            return op.inexact
        if id(step.transform) in self.boxes.left_behind and any(
            isinstance(leaf.op, (Elastic, Squeeze)) for leaf in step.leaves()
        ):
            return "no box can follow it"
        if step.children and step.boxes:
            return "its croppers have boxes"
        for child in step.children:
            if reason := self.why_not(child):
                return f"of its {child.name}, {reason}"
        return self.boxes.obstacles.get(id(step.transform)) or self._distrust(step)

    def _distrust(self, step: Step) -> str | None:
        if isinstance(step.op, Crop) or (isinstance(step.op, WarpOp) and step.op.inexact):
            return None  # a cropper was checked when it was swapped, and the other has no values to be compared with
        if id(step.transform) not in self._distrusted:
            self._distrusted[id(step.transform)] = why_op_differs(step)
        return self._distrusted[id(step.transform)]

    def joined(self, step: Step, after_a_crop: bool = False) -> Step | None:
        """`step` as a member of a larger group, if it can be one. Warps can only if they merge."""
        op = step.op
        if isinstance(op, WarpOp):
            joins = self.resample_once and op.can_merge and (step.joins or after_a_crop)
            merged = replace(step, op=replace(op, merges=True), joins=True)
            return merged if joins and not self.lazy and not self.why_not(step, merging=True) else None
        return step if step.joins and not self.lazy and not self.why_not(step) else None

    def run_after(self, steps: Sequence[Step], keys: Collection[Hashable] | None, after_a_crop: bool) -> list[Step]:
        """The first of `steps` that form a group on `keys`."""
        suited = itertools.takewhile(
            lambda step: not is_pad(step) and (keys is None or set(step.keys) <= set(keys)), steps
        )
        return [*filter(None, itertools.takewhile(bool, (self.joined(step, after_a_crop) for step in suited)))]

    def run_before(self, earlier: Sequence[Step], crop: Crop, in_front: bool) -> list[Step]:
        """The last of the `earlier` steps that are in the group of `crop`, with its indexer among them."""
        cached = len(list(itertools.takewhile(lambda step: step.is_fixed, earlier))) if in_front else 0
        indexer, indexed_keys = indexer_of(earlier, crop)
        scanned = crop.scanned | indexed_keys
        if (crop.index_keys and not indexed_keys) or not scanned <= set(crop.keys) or self.lazy or self.obstacle:
            return []
        start = len(earlier)
        while start and (
            earlier[start - 1] is indexer or self._joins_before(earlier[start - 1], crop, scanned, start <= cached)
        ):
            start -= 1
        run = list(earlier[start:])
        if indexer is not None and (indexer not in run or any(step.is_fixed for step in run[run.index(indexer) + 1 :])):
            return []
        if self.resample_once:
            # Fixed steps on arrays stay cached. Only a pad at the very end is worth leaving to the crop.
            while start < cached and _are_arrays(earlier[:start]) and not _only_pads(earlier[start:cached], indexer):
                start += 1
            return [self.joined(step) or step for step in earlier[start:]]
        # A pad needs indices of the padded grid, which only the cached front can make.
        can_index = (crop.label_key is not None and cached == len(earlier)) or not crop.draws_centers
        is_one_pad = sum(step is not indexer for step in run) == 1
        return run if can_index and is_one_pad and crop.cropper.cropper._padding is None else []

    def _joins_before(self, step: Step, crop: Crop, scanned: Collection[Hashable], cached: bool) -> bool:
        if not (self.resample_once or is_pad(step)) or not set(step.keys) <= set(crop.keys) or not self.joined(step):
            return False
        if isinstance(step.op, IntensityMapOp) and set(scanned) & set(step.keys):
            # The index must see what it would have seen: a fixed threshold can be carried back through a rising window.
            only_image = crop.label_key is not None and crop.label_key not in step.keys
            return cached and only_image and bool(step.op.intensity_map.scale > 0)
        return True


def is_pad(step: Step) -> bool:
    return step.op is not None and step.op.kind is Kind.PAD


def _is_eager_crop(step: Step) -> bool:
    return isinstance(step.op, Crop) and not step.op.cropper.cropper._defers(lazy=True)


def _are_arrays(earlier: Sequence[Step]) -> bool:
    """Whether the steps so far are known to give arrays. Cases can also come as Volumes."""
    loaders = [step.transform for step in earlier if isinstance(step.transform, (mt.LoadImaged, ToVolumed))]
    return bool(loaders) and isinstance(loaders[-1], mt.LoadImaged)


def _only_pads(steps: Sequence[Step], indexer: Step | None) -> bool:
    return all(step is indexer or is_pad(step) for step in steps)
