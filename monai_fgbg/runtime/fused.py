"""One stage that does the work of a run of folded steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.utils import MAX_SEED

from .._core.interop import TakesLists
from ..ops.bookkeeping import Convert, Rearrange
from ..volumes.volume import Volume
from .executor import GroupRunner
from .inversion import group_inverted
from .patch import patch_of, why_not_a_patch
from .program import GeneratorSource, Group, StepGenerators, crops_in, leaves_of
from .samples import Data, Sample, each, loaded, make, samples_in


class Fused(mt.Randomizable, mt.MapTransform, mt.InvertibleTransform, TakesLists):
    """It draws all steps of its `groups` first, and then makes each patch in as few passes as what fired allows."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups, self.steps = tuple(groups), tuple(step for group in groups for step in group.steps)
        self.crops = crops_in(self.steps)
        keys = tuple(dict.fromkeys(key for leaf in leaves_of(self.steps) for key in leaf.keys))
        mt.MapTransform.__init__(self, keys or (None,), allow_missing_keys=False)
        self.array_keys = array_keys_of(groups)
        self.index_keys = tuple(key for crop in self.crops for key in crop.index_keys)
        self._spare_keys = {key for crop in self.crops if crop.indexed for key in crop.index_keys}

    def __repr__(self) -> str:
        return f"Fused({', '.join(step.name for step in self.steps)})"

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Fused:
        super().set_random_state(seed, state)
        for step in self.steps:
            if isinstance(step.transform, mt.Randomizable):
                step.transform.set_random_state(int(self.R.randint(MAX_SEED, dtype="uint32")))
        return self

    def randomize(self, data: Any = None) -> None:
        """The steps draw during the call."""

    def __call__(self, data: Any) -> Any:
        data = self.entered(data)
        for run in self.runs(StepGenerators()):
            data = run.end(run.begin(data))
        make(list(samples_in(data := self.left(data))))
        return data

    def runs(self, generator_source: GeneratorSource) -> list[GroupRunner]:
        return [GroupRunner(group, generator_source, is_first=not number) for number, group in enumerate(self.groups)]

    def entered(self, data: Data) -> Data:
        """Volumes stand for arrays at the keys that the steps work on."""
        first = self.groups[0]

        def enter(sample: Sample) -> Sample:
            sample = self.crops[0].cropper._on_fine_grid(sample) if self.crops else dict(sample)
            volumes = [key for key in self.array_keys if isinstance(sample.get(key), Volume)]
            suited = [key for key in volumes if not why_not_a_patch(sample[key])]
            return sample | {key: patch_of(sample[key], key in first.clipped_first) for key in suited}

        return each(enter, data)

    def left(self, data: Data) -> Data:
        def leave(sample: Sample) -> Sample:
            sample |= {key: loaded(sample[key]) for key in self.array_keys if isinstance(sample.get(key), Volume)}
            return {key: value for key, value in sample.items() if key not in self._spare_keys}

        return each(leave, data)

    def inverse(self, data: Any) -> Any:
        """Return the patches of a sample, or of each of a list, to their place in volumes of zeros."""
        if isinstance(data, (list, tuple)):
            return [self.inverse(sample) for sample in data]
        for group in reversed(self.groups):
            data = group_inverted(group, dict(data), self.allow_missing_keys)
        return data


class FusedSamples(Fused, mt.MultiSampleTrait):
    """A `Fused` step that returns a list."""


def array_keys_of(groups: Sequence[Group]) -> tuple[Hashable, ...]:
    """The keys that the steps take as arrays, whatever else they are given as."""
    leaves = leaves_of(step for group in groups for step in group.steps)
    return tuple(
        dict.fromkeys(key for leaf in leaves if not isinstance(leaf.op, (Convert, Rearrange)) for key in leaf.keys)
    )
