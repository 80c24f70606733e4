"""Patches around the voxels of chosen classes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from monai.config import KeysCollection

from .._checks import weights
from .._naming import describe
from ..centers.draws import draw_classes
from ..grid import Source
from ..index.classes import check_class_options, compact_classes
from ..index.compact import CompactIndex
from ..index.masks import LabelRule, checked_threshold
from .cropper import PerKey
from .label_cropper import LabelCropper, LabelCropperd, needs_cropped_grid


class RandCropByLabelClasses(LabelCropper):
    """Cut `num_samples` patches, each on a class that is chosen in proportion to `ratios`.

    It has the arguments and seeded results of MONAI's transform of this name. Indices may be compact or dense; with
    none, the label is scanned at each call. The keyword-only options are described under :doc:`controls`.

    Patches are **views** of the input unless ``copy=True``.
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
        copy: bool = False,
        pad_mode: str | None = None,
        pad_value: float = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
    ) -> None:
        controls = (keep_center, jitter, exact_ratio, uniform, on_empty)
        super().__init__(spatial_size, num_samples, lazy, copy, pad_mode, pad_value, *controls)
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

    def _scan(self, label: Source, image: Source | None) -> Sequence[Any]:
        cap = self.max_samples_per_class
        return compact_classes(label, self.num_classes, image, self.image_threshold, cap, self._rule)

    def randomize(
        self, label: Source | None = None, indices: list[Any] | None = None, image: Source | None = None
    ) -> None:
        indices = self.indices if indices is None else indices
        if isinstance(indices, CompactIndex):
            raise ValueError(f"The indices for the {describe('label')} must be a list with one index per class.")
        _, candidates, size, shape = self._prepare(label, image, indices)
        positions = draw_classes(self._random(), candidates, self.ratios, self.num_samples, self.warn, self._controls)
        self._place(positions, size, shape, self.allow_smaller)

    def __call__(
        self,
        img: Source,
        label: Source | None = None,
        image: Source | None = None,
        indices: list[Any] | None = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> list[torch.Tensor]:
        if randomize:
            label = self.label if label is None else label
            image = self.image if image is None else image
            if needs_cropped_grid(label, image, self.indices if indices is None else indices):
                label, image = None, img
            self.randomize(label, indices, image)
        return self._cut_draw(img, self._padding, lazy)


class RandCropByLabelClassesd(LabelCropperd):
    """`RandCropByLabelClasses` for dictionaries. It returns a list of samples, without `indices_key`."""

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
        copy: bool = False,
        pad_mode: PerKey[str] | None = None,
        pad_value: PerKey[float] = 0,
        keep_center: bool = False,
        jitter: float = 0.0,
        exact_ratio: bool = False,
        uniform: float = 0.0,
        on_empty: str = "raise",
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
    ) -> None:
        super().__init__(keys, allow_missing_keys, lazy, pad_mode, pad_value, keep_center)
        self.label_key = label_key
        self.image_key = image_key
        self.indices_key = indices_key
        self.cropper = RandCropByLabelClasses(
            spatial_size,
            ratios,
            num_classes=num_classes,
            num_samples=num_samples,
            image_threshold=image_threshold,
            allow_smaller=allow_smaller,
            warn=warn,
            max_samples_per_class=max_samples_per_class,
            lazy=lazy,
            copy=copy,
            pad_mode=self._any_pad_mode,
            keep_center=keep_center,
            jitter=jitter,
            exact_ratio=exact_ratio,
            uniform=uniform,
            on_empty=on_empty,
            ignore_values=ignore_values,
            label_channels=label_channels,
        )

    def _consumed_keys(self) -> tuple[Hashable, ...]:
        return () if self.indices_key is None else (self.indices_key,)

    def _randomize_with(self, label: Any, image: Any, indices: list[Any] | None) -> None:
        self.randomize(label, indices[0] if indices else None, image)

    def randomize(self, label: Source, indices: list[Any] | None = None, image: Source | None = None) -> None:
        self.cropper.randomize(label=label, indices=indices, image=image)


RandCropByLabelClassesD = RandCropByLabelClassesDict = RandCropByLabelClassesd
