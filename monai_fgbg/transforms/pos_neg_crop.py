"""Patches around foreground and background voxels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from monai.config import KeysCollection

from .._checks import number
from ..centers.candidates import Candidates
from ..centers.draws import draw_pos_neg
from ..grid import Shape, Source
from ..index.fgbg import compact_fgbg
from ..index.masks import LabelRule, checked_threshold
from .cropper import PerKey
from .label_cropper import LabelCropper, LabelCropperd, needs_cropped_grid


class RandCropByPosNegLabel(LabelCropper):
    """Cut `num_samples` patches, each on foreground with probability ``pos / (pos + neg)`` and else on background.

    It has the arguments and seeded results of MONAI's transform of this name. Indices may be compact or dense; with
    none, the label is scanned at each call. The keyword-only options are described under :doc:`controls`.

    Patches are **views** of the input unless ``copy=True``.
    """

    def __init__(
        self,
        spatial_size: Sequence[int] | int,
        label: Source | None = None,
        pos: float = 1.0,
        neg: float = 1.0,
        num_samples: int = 1,
        image: Source | None = None,
        image_threshold: float = 0.0,
        fg_indices: Any = None,
        bg_indices: Any = None,
        allow_smaller: bool = False,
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
        weight = number(pos, "pos") + number(neg, "neg")
        if not (weight or uniform):
            raise ValueError("Incompatible values: pos=0 and neg=0.")
        self.pos_ratio = pos / (pos + neg) if weight else 0.0
        self.label = label
        self.image = image
        self.image_threshold = checked_threshold(image_threshold)
        self.fg_indices = fg_indices
        self.bg_indices = bg_indices
        self.allow_smaller = allow_smaller
        self._uniform_share = self._controls.uniform_share(weight)
        self._rule = LabelRule.from_options(label_channels, ignore_values)

    def _scan(self, label: Source, image: Source | None) -> Sequence[Any]:
        return compact_fgbg(label, image, self.image_threshold, self._rule)

    def _indices(self, fg_indices: Any, bg_indices: Any) -> tuple[Any, Any] | None:
        fg = self.fg_indices if fg_indices is None else fg_indices
        bg = self.bg_indices if bg_indices is None else bg_indices
        if (fg is None) != (bg is None):
            raise ValueError("Give both fg_indices and bg_indices, or neither: one alone cannot be used.")
        return None if fg is None else (fg, bg)

    def _draw_from(self, indices: Sequence[Any], candidates: list[Candidates], size: Shape, shape: Shape) -> None:
        shares = (self.pos_ratio, self._uniform_share)
        positions = draw_pos_neg(self._random(), candidates, *shares, self.num_samples, self._controls)
        self._place(positions, size, shape, self.allow_smaller)

    def randomize(
        self, label: Source | None = None, fg_indices: Any = None, bg_indices: Any = None, image: Source | None = None
    ) -> None:
        self._draw_from(*self._prepare(label, image, self._indices(fg_indices, bg_indices)))

    def __call__(
        self,
        img: Source,
        label: Source | None = None,
        image: Source | None = None,
        fg_indices: Any = None,
        bg_indices: Any = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> list[torch.Tensor]:
        if randomize:
            label = self.label if label is None else label
            image = self.image if image is None else image
            if needs_cropped_grid(label, image, self._indices(fg_indices, bg_indices)):
                label, image = None, img
            self.randomize(label, fg_indices, bg_indices, image)
        return self._cut_draw(img, self._padding, lazy)


class PosNegCropperd(LabelCropperd):
    """The base of the dictionary croppers that read a foreground and a background index."""

    def _set_keys(
        self, label_key: str, image_key: str | None, fg_indices_key: str | None, bg_indices_key: str | None
    ) -> None:
        self.label_key = label_key
        self.image_key = image_key
        self.fg_indices_key = fg_indices_key
        self.bg_indices_key = bg_indices_key
        self._consumed_keys()

    def _consumed_keys(self) -> tuple[Hashable, ...]:
        keys = (self.fg_indices_key, self.bg_indices_key)
        if keys == (None, None):
            return ()
        if None in keys or keys[0] == keys[1]:
            raise ValueError(f"Give both fg_indices_key and bg_indices_key, as two keys, or neither; got {keys}.")
        return keys

    def _randomize_with(self, label: Any, image: Any, indices: list[Any] | None) -> None:
        fg_indices, bg_indices = indices or (None, None)
        self.randomize(label, fg_indices, bg_indices, image)

    def randomize(
        self, label: Source | None = None, fg_indices: Any = None, bg_indices: Any = None, image: Source | None = None
    ) -> None:
        self.cropper.randomize(label=label, fg_indices=fg_indices, bg_indices=bg_indices, image=image)


class RandCropByPosNegLabeld(PosNegCropperd):
    """`RandCropByPosNegLabel` for dictionaries. It returns a list of samples, without the two index keys."""

    def __init__(
        self,
        keys: KeysCollection,
        label_key: str,
        spatial_size: Sequence[int] | int,
        pos: float = 1.0,
        neg: float = 1.0,
        num_samples: int = 1,
        image_key: str | None = None,
        image_threshold: float = 0.0,
        fg_indices_key: str | None = None,
        bg_indices_key: str | None = None,
        allow_smaller: bool = False,
        allow_missing_keys: bool = False,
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
        self._set_keys(label_key, image_key, fg_indices_key, bg_indices_key)
        self.cropper = RandCropByPosNegLabel(
            spatial_size,
            pos=pos,
            neg=neg,
            num_samples=num_samples,
            image_threshold=image_threshold,
            allow_smaller=allow_smaller,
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


RandCropByPosNegLabelD = RandCropByPosNegLabelDict = RandCropByPosNegLabeld
