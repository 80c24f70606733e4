"""One stage that does the work of a run of folded steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.utils import MAX_SEED

from .._core.interop import TakesLists
from ..arrays.lazy_array import lazy_array_of_volume
from ..arrays.samples import Data, loaded, materialize, samples_in
from ..ops.op import Kind
from ..transforms.cropper import with_masks_enlarged
from ..volumes.volume import Volume
from .executor import GroupRunner
from .generators import GeneratorSource, StepGenerators
from .history import Historian
from .inversion import group_inverted
from .program import Group, crops_in, leaves_of


class Fused(mt.Randomizable, mt.MapTransform, mt.InvertibleTransform, TakesLists):
    """The transform that runs `groups` of folded steps.

    It draws for all steps first, and then makes each patch in as few passes as what fired allows.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups, self.steps = tuple(groups), tuple(step for group in groups for step in group.steps)
        self.crops = crops_in(self.steps)
        keys = tuple(dict.fromkeys(key for leaf in leaves_of(self.steps) for key in leaf.keys))
        mt.MapTransform.__init__(self, keys or (None,), allow_missing_keys=False)
        self.array_keys = array_keys_of(groups)
        self.index_keys = tuple(key for crop in self.crops for key in crop.index_keys)
        self._spare_keys = {key for crop in self.crops for key in crop.late_index_keys}
        self._masks = (self.crops[0].keys, self.crops[0].given_index_keys) if self.crops else ((), ())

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
        for runner in self._runners:
            data = runner.run(data)
        materialize(samples_in(data := self.left(data)))
        return data

    def runners(self, generator_source: GeneratorSource, historian: Historian | None = None) -> list[GroupRunner]:
        """One for each group. A sample goes through `entered`, through each of these, and through `left`."""
        return [GroupRunner(group, generator_source, not at, historian) for at, group in enumerate(self.groups)]

    @cached_property
    def _runners(self) -> list[GroupRunner]:
        return self.runners(StepGenerators())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runners"}

    def entered(self, data: Data) -> Data:
        """A copy of `data` with a patch for each Volume that the steps work on."""
        if isinstance(data, (list, tuple)):
            return list(map(self.entered, data))
        sample = with_masks_enlarged(data, *self._masks)
        for key in self.array_keys:
            if type(volume := sample.get(key)) is Volume:
                sample[key] = lazy_array_of_volume(volume, key in self.groups[0].clipped_first) or volume
        return sample

    def left(self, data: Data) -> Data:
        """`data`, which this changes, without what only the steps needed. Volumes at their keys are loaded."""
        for sample in samples_in(data):
            for key in self.array_keys:
                if type(sample.get(key)) is Volume:
                    sample[key] = loaded(sample[key])
            for key in self._spare_keys:
                sample.pop(key, None)
        return data

    @property
    def inverted_steps(self) -> list[Any]:
        """The transforms whose inverses make its own. There are none if it undoes them by one resampling."""
        return [] if any(group.resample_once for group in self.groups) else [step.transform for step in self.steps]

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
        dict.fromkeys(key for leaf in leaves if leaf.kind not in (Kind.CONVERT, Kind.REKEY) for key in leaf.keys)
    )
