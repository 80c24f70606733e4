"""Patches around the voxels of chosen classes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from monai.config import KeysCollection

from .._core.checks import weights
from .._core.names import Naming, describe
from ..geometry.plan import Plan
from ..index.classes import check_class_options, compact_classes
from ..index.compact import CompactIndex
from ..index.masks import LabelRule, checked_threshold
from ..rules.rule import Allow
from ..sampling.classes import sample_classes
from ..sampling.controls import DEFAULT_DRAW, DrawOptions
from ..sampling.index_use import ScanOptions, take_indices
from ..sampling.label_source import has_lost_its_place, label_and_image, locate
from ..volumes.sources import Source
from .center_cropper import CenterCropper, CenterCropperd, first_input
from .cropper import Planned
from .options import PerKey


class RandCropByLabelClasses(CenterCropper):
    """Cut `num_samples` patches, each on a class that is chosen in proportion to `ratios`.

    It has the arguments and seeded results of MONAI's transform of this name. Indices may be compact or dense; with
    none, the label is scanned at each call. The keyword-only options are described under :doc:`controls`.

    Patches are copies. With ``copy=False`` they are views of the input, as in MONAI.

    Example:
        >>> label = np.eye(8)[None]
        >>> RandCropByLabelClasses(1, ratios=[0, 1], num_classes=2)(label, label)[0].item()
        1.0
    """

    def __init__(
        self,
        spatial_size: Sequence[int] | int,
        ratios: list[float | int] | None = None,
        label: Source | None = None,
        num_classes: int | None = None,
        num_samples: int = 1,
        image: Source | None = None,
        image_threshold: float = 0.0,
        indices: list[Any] | None = None,
        allow_smaller: bool = False,
        warn: bool = True,
        max_samples_per_class: int | None = None,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(locals())
        check_class_options(num_classes, max_samples_per_class)
        if ratios is not None and not (any(weights(ratios, "ratios")) or uniform):
            raise ValueError(f"ratios must give some class a weight above zero, got {ratios}.")
        self.ratios = ratios
        self.label = label
        self.num_classes = num_classes
        self.image = image
        self.image_threshold = checked_threshold(image_threshold)
        self.indices = indices
        self.allow_smaller = allow_smaller
        self.warn = warn
        self.max_samples_per_class = max_samples_per_class
        self._rule = LabelRule.from_options(label_channels, ignore_values)

    def _sample(self, order: DrawOptions, label: Any, indices: Any, image: Any) -> Plan:
        indices = self.indices if indices is None else indices
        if isinstance(indices, CompactIndex):
            raise ValueError(f"The indices for the {describe('label')} must be a list with one index per class.")
        options = ScanOptions(self.image_threshold, self._rule, True, self.max_samples_per_class)
        scan = partial(compact_classes, num_classes=self.num_classes, cap=options.cap)
        found = locate(self, label, image, indices, options, scan, partial(self._request, order=order))
        ratios = self.ratios if order.aim is None else [float(at == order.aim[0]) for at in range(len(found.indices))]
        return sample_classes(self._random(order), found.candidates, found.request, ratios, self.warn)

    def randomize(
        self, label: Source | None = None, indices: list[Any] | None = None, image: Source | None = None
    ) -> None:
        self._draw(label, indices, image)

    def __call__(
        self,
        img: Source,
        label: Source | None = None,
        image: Source | None = None,
        indices: list[Any] | None = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> list[torch.Tensor]:
        label, image = self.label if label is None else label, self.image if image is None else image
        label, image = label_and_image(label, image, self.indices if indices is None else indices, lambda: img)
        return self._crop(img, (label, indices, image) if randomize else None, label, lazy)


class RandCropByLabelClassesd(CenterCropperd):
    """`RandCropByLabelClasses` for dictionaries. It returns a list of samples, without `indices_key`.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> len(RandCropByLabelClassesd(["image", "label"], "label", 4, num_classes=2, num_samples=3)(case))
        3
    """

    def __init__(
        self,
        keys: KeysCollection,
        label_key: str,
        spatial_size: Sequence[int] | int,
        ratios: list[float | int] | None = None,
        num_classes: int | None = None,
        num_samples: int = 1,
        image_key: str | None = None,
        image_threshold: float = 0.0,
        indices_key: str | None = None,
        allow_smaller: bool = False,
        allow_missing_keys: bool = False,
        warn: bool = True,
        max_samples_per_class: int | None = None,
        lazy: bool = False,
        *,
        copy: bool | None = None,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        box_key: str | None = None,
        box_label_keys: KeysCollection | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(RandCropByLabelClasses, locals())
        self.label_key = label_key
        self.image_key = image_key
        self.indices_key = indices_key

    def _consumed_keys(self) -> tuple[Hashable, ...]:
        return () if self.indices_key is None else (self.indices_key,)

    def _plan(self, sample: dict[Hashable, Any], order: DrawOptions = DEFAULT_DRAW) -> Planned:
        with Naming(sample, {"label": self.label_key, "image": self.image_key}):
            (indices,) = take_indices(self, sample, self._consumed_keys(), self.image_key) or (None,)
            given = sample.get(self.label_key), sample.get(self.image_key)
            label, image = label_and_image(*given, indices, partial(first_input, self, sample))
            plan = self._draw(sample, order, label, indices, image)
        is_unplaced = indices is not None and has_lost_its_place(label, indices[0])
        return Planned(plan, "label", None if is_unplaced else self.label_key)

    def randomize(self, label: Source, indices: list[Any] | None = None, image: Source | None = None) -> None:
        self.cropper.randomize(label=label, indices=indices, image=image)


RandCropByLabelClassesD = RandCropByLabelClassesDict = RandCropByLabelClassesd
