"""Makes the shares of a label cropper hold over a whole data set, and not only inside each case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from monai.transforms import Compose

from .._core.checks import weights
from .._core.warnings import warn
from ..index.region_index import RegionIndex
from ..runtime.fused import Fused
from ..sampling.groups import choose_groups
from ..sampling.placement import ANYWHERE
from ..transforms.cropper import Cropperd
from ..transforms.pos_neg_crop import RandCropByPosNegLabel
from ..transforms.region_crop import RandCropByRegions
from .prepared import PreparedCases


class Balance:
    """Each patch first gets its group. If its case has no voxel of that group, it is cut from a case that has."""

    def __init__(self, rest: Compose, prepared: PreparedCases, chances: np.ndarray | None) -> None:
        first = next(iter(rest.transforms), None)
        step = next((step for step in first.groups[0].steps if step.crop), None) if isinstance(first, Fused) else None
        crop = None if step is None else step.crop
        if step is None or crop is None or crop.label_key is None or not crop.given_index_keys:
            raise ValueError(
                "balance=True needs a cropper that draws from cached indices, such as RandCropByPosNegLabeld, as the "
                "first step that is not cached. The report of accelerate(chain) shows what is in the way, and a step "
                "of your own before it needs a CacheDataset."
            )
        inner = cast(Cropperd, step.transform).cropper
        samples = (prepared.open(at, crop.index_keys)[0] for at in range(len(prepared.source.cases)))
        self._has = np.array([_groups_of(inner, [sample[key] for key in crop.index_keys]) for sample in samples])
        self._chances = self._has.T * (1.0 if chances is None else chances)  # of each case, for each group
        if is_pos_neg := isinstance(inner, RandCropByPosNegLabel):
            shares, self._uniform_share = [inner.pos_ratio, 1 - inner.pos_ratio], inner._uniform_share
        else:
            shares = [1.0] * len(self._chances) if inner.ratios is None else weights(inner.ratios, "ratios")
            if len(shares) != len(self._chances):
                raise ValueError(f"There are {len(shares)} ratios, but the labels have {len(self._chances)} classes.")
            self._uniform_share = inner._controls.uniform_share(sum(shares))
        found = self._chances.any(axis=1)
        self._shares = (shares * found).tolist()
        if absent := [number for number, share in enumerate(shares) if share and not found[number]]:
            names = [("foreground", "background")[number] if is_pos_neg else number for number in absent]
            if not any(self._shares) and self._uniform_share < 1:
                raise ValueError(f"balance=True cannot draw anything: no case has {names}.")
            if is_pos_neg or inner.warn:
                warn(f"No case has {names}, so balance=True gives that share to the others.", stacklevel=3)
        self.count, self._exact = inner.num_samples, inner._controls.exact_ratio

    def draws(self, random: np.random.RandomState, case: int) -> list[tuple[int, tuple[int, int] | None]]:
        """For the patches that stand for `case`: each case to cut from, a group, and a number of patches."""
        draws = Counter[tuple[int, int]]()
        for group in choose_groups(random, self._shares, self._uniform_share, self.count, self._exact).tolist():
            if group == ANYWHERE or self._has[case, group]:
                draws[case, group] += 1
            else:
                chances = self._chances[group]
                draws[int(random.choice(len(chances), p=chances / chances.sum())), group] += 1
        return [(source, (group, count)) for (source, group), count in draws.items()]


def _groups_of(inner: Any, indices: Sequence[Any]) -> list[bool]:
    if len(indices) == 1:
        return [len(index) > 0 for index in indices[0]]
    sizes = [len(index) for index in indices]
    if isinstance(indices[0], RegionIndex) and isinstance(inner, RandCropByRegions):
        sizes[0] = len(inner._choice.eligible(indices[0]).rows)
    return [size > 0 for size in sizes]
