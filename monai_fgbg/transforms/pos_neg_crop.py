"""Patches around foreground and background voxels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from monai.config import KeysCollection

from .._core.checks import number
from .._core.names import Naming
from ..geometry.plan import Plan
from ..index.coarse import on_fine_grid
from ..index.fgbg import compact_fgbg
from ..index.masks import LabelRule, checked_threshold
from ..index.voxel_index import is_coarse
from ..rules.rule import Allow
from ..sampling.controls import DEFAULT_DRAW, DrawOptions
from ..sampling.index_use import ScanOptions, take_indices
from ..sampling.label_source import has_lost_its_place, label_and_image, locate
from ..sampling.placement import ANYWHERE
from ..sampling.pos_neg import POSITIVE, sample_pos_neg
from ..volumes.sources import Source
from .center_cropper import CenterCropper, CenterCropperd, first_input
from .cropper import Cropper, Planned
from .options import PerKey


class RandCropByPosNegLabel(CenterCropper):
    """Cut `num_samples` patches, each on foreground with probability ``pos / (pos + neg)`` and else on background.

    It has the arguments and seeded results of MONAI's transform of this name. Indices may be compact or dense; with
    none, the label is scanned at each call. The keyword-only options are described under :doc:`controls`.

    Patches are copies. With ``copy=False`` they are views of the input, as in MONAI.

    Example:
        >>> label = np.eye(8)[None]
        >>> patches = RandCropByPosNegLabel(2, neg=0, num_samples=3)(label, label)
        >>> [bool(patch.any()) for patch in patches]
        [True, True, True]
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

    def _pair(self, fg_indices: Any, bg_indices: Any) -> tuple[Any, Any] | None:
        fg = self.fg_indices if fg_indices is None else fg_indices
        bg = self.bg_indices if bg_indices is None else bg_indices
        if (fg is None) != (bg is None):
            raise ValueError("Give both fg_indices and bg_indices, or neither: one alone cannot be used.")
        return None if fg is None else (fg, bg)

    def _sample(self, order: DrawOptions, label: Any, fg_indices: Any, bg_indices: Any, image: Any) -> Plan:
        options = ScanOptions(self.image_threshold, self._rule)
        found = locate(
            self,
            label,
            image,
            self._pair(fg_indices, bg_indices),
            options,
            compact_fgbg,
            partial(self._request, order=order),
        )
        return sample_pos_neg(self._random(order), found.candidates, found.request, *self._shares(order))

    def _shares(self, order: DrawOptions) -> tuple[float, float]:
        """Of the positives, and of the patches that are placed anywhere."""
        if order.aim is None:
            return self.pos_ratio, self._uniform_share
        return float(order.aim[0] == POSITIVE), float(order.aim[0] == ANYWHERE)

    def randomize(
        self, label: Source | None = None, fg_indices: Any = None, bg_indices: Any = None, image: Source | None = None
    ) -> None:
        self._draw(label, fg_indices, bg_indices, image)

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
        label, image = self.label if label is None else label, self.image if image is None else image
        if is_coarse(index := self.fg_indices if fg_indices is None else fg_indices):
            img = on_fine_grid({"img": img}, index).get("img", img)
        if not randomize:
            return self._crop(img, None, label, lazy)
        label, image = label_and_image(label, image, self._pair(fg_indices, bg_indices), lambda: img)
        return self._crop(img, (label, fg_indices, bg_indices, image), label, lazy)


class PosNegCropperd(CenterCropperd):
    """The base of the dictionary croppers that read a foreground and a background index."""

    def __init__(self, array_form: type[Cropper], arguments: Mapping[str, Any]) -> None:
        super().__init__(array_form, arguments)
        self.label_key = arguments["label_key"]
        self.image_key = arguments["image_key"]
        self.fg_indices_key = arguments["fg_indices_key"]
        self.bg_indices_key = arguments["bg_indices_key"]
        self._consumed_keys()

    def _consumed_keys(self) -> tuple[Hashable, ...]:
        keys = (self.fg_indices_key, self.bg_indices_key)
        if keys == (None, None):
            return ()
        if None in keys or keys[0] == keys[1]:
            raise ValueError(f"Give both fg_indices_key and bg_indices_key, as two keys, or neither; got {keys}.")
        return keys

    def _plan(self, sample: dict[Hashable, Any], order: DrawOptions = DEFAULT_DRAW) -> Planned:
        with Naming(sample, {"label": self.label_key, "image": self.image_key}):
            pair = take_indices(self, sample, self._consumed_keys(), self.image_key) or (None, None)
            given = sample.get(self.label_key), sample.get(self.image_key)
            label, image = label_and_image(*given, pair, partial(first_input, self, sample))
            plan = self._draw(sample, order, label, *pair, image)
        return Planned(plan, "label", None if has_lost_its_place(label, pair[0]) else self.label_key)

    def randomize(
        self, label: Source | None = None, fg_indices: Any = None, bg_indices: Any = None, image: Source | None = None
    ) -> None:
        self.cropper.randomize(label=label, fg_indices=fg_indices, bg_indices=bg_indices, image=image)


class RandCropByPosNegLabeld(PosNegCropperd):
    """`RandCropByPosNegLabel` for dictionaries. It returns a list of samples, without the two index keys.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> len(RandCropByPosNegLabeld(["image", "label"], "label", 4, num_samples=3)(case))
        3
    """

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
        super().__init__(RandCropByPosNegLabel, locals())


RandCropByPosNegLabelD = RandCropByPosNegLabelDict = RandCropByPosNegLabeld
