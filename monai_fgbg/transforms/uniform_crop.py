"""Patches placed anywhere."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MultiSampleTrait
from monai.utils import MAX_SEED

from .._core.checks import patch_size, whole_number
from .._core.limits import MAX_SAMPLES
from .._core.names import Naming
from ..arrays.metadata import Record
from ..geometry.grid import Shape, resolve_size
from ..geometry.plan import Box, Plan, numbered_plan
from ..rules.rule import Allow, allowing
from ..sampling.controls import DEFAULT_DRAW, DrawOptions, Request
from ..sampling.uniform import sample_uniform
from ..volumes.agreement import require_shape
from ..volumes.sources import Source, spatial_shape
from .cropper import Cropper, Cropperd, Planned
from .options import PerKey, built_from
from .random_state import Latest, Seeded, has_own_randomize


class RandSpatialCrop(Seeded, Cropper):
    """Cut one patch of `roi_size` at a random place. From a `Volume`, only the patch is read.

    It has the arguments and seeded results of MONAI's transform of this name. The keyword-only options are described
    under :doc:`controls`. The patch is a copy. With ``copy=False`` it is a view of the input, as in MONAI.

    Example:
        >>> RandSpatialCrop((4, -1))(np.ones((2, 8, 8))).shape
        torch.Size([2, 4, 8])
    """

    def __init__(
        self,
        roi_size: Sequence[int] | int,
        max_roi_size: Sequence[int] | int | None = None,
        random_center: bool = True,
        random_size: bool = False,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        allow: Allow = None,
    ) -> None:
        Cropper.__init__(self, locals())
        patch_size(roi_size, "roi_size")
        patch_size(max_roi_size if max_roi_size is not None else 1, "max_roi_size")
        self.roi_size = roi_size
        self.max_roi_size = max_roi_size
        self.random_center = random_center
        self.random_size = random_size
        self._latest = Latest(None)

    def _trace_steps(self) -> list[Record]:
        return [self.get_transform_info()]

    def _sample(self, random: np.random.RandomState, shape: Shape, count: int) -> Plan:
        size = resolve_size(self.roi_size, shape, "input", "roi_size")
        largest = resolve_size(self.max_roi_size, shape, "input", "max_roi_size") if self.random_size else None
        return sample_uniform(
            random, Request(shape, size, count, True, self._controls), largest, not self.random_center
        )

    def _draw(self, shape: Shape, order: DrawOptions = DEFAULT_DRAW) -> Plan:
        plan = Plan(shape, self._sample(self._random(order), shape, 1).boxes, ((),))
        self._latest.set(plan)
        return plan

    def randomize(self, img_size: Sequence[int]) -> None:
        self._draw(tuple(map(int, img_size)))

    def _plan_for(self, data: Source, drawer: Any, order: DrawOptions = DEFAULT_DRAW) -> Plan:
        shape = spatial_shape(data, "input")
        if not (has_own_randomize(self) or has_own_randomize(drawer)):
            return self._draw(shape, order)
        drawer.randomize(shape)
        return self._latest.get()

    def __call__(self, img: Source, randomize: bool = True, lazy: bool | None = None) -> torch.Tensor:
        plan = self._plan_for(img, self) if randomize else self._latest.get()
        if plan is None:
            raise RuntimeError("There is no draw to repeat: call randomize first.")
        require_shape(img, "input", plan.shape, "input of the draw")
        with allowing(self._allowed):
            return self._cutter(plan, lazy)(img, self._padding)[0]


class RandSpatialCropSamples(Seeded, Cropper, MultiSampleTrait):
    """Cut `num_samples` patches, each as `RandSpatialCrop` does, and return them as a list.

    Example:
        >>> len(RandSpatialCropSamples(4, num_samples=3)(np.ones((1, 8, 8))))
        3
    """

    def __init__(
        self,
        roi_size: Sequence[int] | int,
        num_samples: int,
        max_roi_size: Sequence[int] | int | None = None,
        random_center: bool = True,
        random_size: bool = False,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        allow: Allow = None,
    ) -> None:
        Cropper.__init__(self, locals())
        self.num_samples = whole_number(num_samples, "num_samples", limit=MAX_SAMPLES)
        self.cropper = built_from(RandSpatialCrop, locals(), allow=self._allowed)

    def _trace_steps(self) -> list[Record]:
        return [self.get_transform_info(), self.cropper.get_transform_info()]

    def randomize(self, data: Any = None) -> None:
        """As in MONAI, the draws happen in the call."""

    def __call__(self, img: Source, lazy: bool | None = None) -> list[torch.Tensor]:
        plan = self.cropper._sample(self.cropper._random(), spatial_shape(img, "input"), self.num_samples)
        with allowing(self._allowed):
            return self._cutter(plan, lazy)(img, self._padding)


class RandSpatialCropd(Seeded, Cropperd):
    """`RandSpatialCrop` for dictionaries. It returns one sample, with all `keys` cut at one place.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> RandSpatialCropd(["image", "label"], 10, pad_mode="edge")(case)["label"].shape
        torch.Size([1, 10, 10])
    """

    def __init__(
        self,
        keys: KeysCollection,
        roi_size: Sequence[int] | int,
        max_roi_size: Sequence[int] | int | None = None,
        random_center: bool = True,
        random_size: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        box_key: str | None = None,
        box_label_keys: KeysCollection | None = None,
        allow: Allow = None,
    ) -> None:
        Cropperd.__init__(self, RandSpatialCrop, locals())

    def randomize(self, img_size: Sequence[int]) -> None:
        self.cropper.randomize(img_size)

    def _plan(self, sample: dict[Hashable, Any], order: DrawOptions = DEFAULT_DRAW) -> Planned | None:
        if (key := self.first_key(sample)) == ():
            return None
        with Naming(sample, {"input": key}):
            return Planned(self.cropper._plan_for(sample[key], self, order), "first input", key)


class RandSpatialCropSamplesd(Seeded, Cropperd, MultiSampleTrait):
    """`RandSpatialCropSamples` for dictionaries. It returns a list of samples.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> [sample["image"].meta["patch_index"] for sample in RandSpatialCropSamplesd(["image", "label"], 4, 2)(case)]
        [0, 1]
    """

    def __init__(
        self,
        keys: KeysCollection,
        roi_size: Sequence[int] | int,
        num_samples: int,
        max_roi_size: Sequence[int] | int | None = None,
        random_center: bool = True,
        random_size: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        box_key: str | None = None,
        box_label_keys: KeysCollection | None = None,
        allow: Allow = None,
    ) -> None:
        Cropperd.__init__(self, RandSpatialCropSamples, locals())

    def randomize(self, data: Any = None) -> None:
        self.sub_seed = self._random().randint(MAX_SEED, dtype="uint32")

    def _plan(self, sample: dict[Hashable, Any], order: DrawOptions = DEFAULT_DRAW) -> Planned | None:
        if order.random is None:
            self.randomize()
        random = np.random.RandomState(
            order.random.randint(MAX_SEED, dtype="uint32") if order.random else self.sub_seed
        )
        key, samples = self.first_key(sample), self.cropper
        if key == ():
            return Planned(numbered_plan((), [Box((), ())] * samples.num_samples), "first input", key)
        with Naming(sample, {"input": key}):
            plan = samples.cropper._sample(random, spatial_shape(sample[key], "input"), samples.num_samples)
        return Planned(plan, "first input", key)


RandSpatialCropD = RandSpatialCropDict = RandSpatialCropd
RandSpatialCropSamplesD = RandSpatialCropSamplesDict = RandSpatialCropSamplesd
