"""Makes the shares of a label cropper hold over a whole data set, and not only inside each case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .._core.checks import weights
from .._core.doubts import warn
from ..chains.fused import Fused
from ..index.region_index import RegionIndex
from ..sampling.groups import choose_groups
from ..sampling.placement import ANYWHERE
from ..sampling.pos_neg import POSITIVE


class Balance:
    """Each patch first gets its group. If its case has no voxel of that group, it is cut from a case that has."""

    def __init__(self, stage: Any, samples: Iterable[Any], chances: np.ndarray | None) -> None:
        cropper = stage.cropper if isinstance(stage, Fused) else None
        if not (hasattr(cropper, "label_key") and cropper._consumed_keys()):  # type: ignore[union-attr]
            raise ValueError(
                "balance=True needs a cropper that draws from cached indices, such as RandCropByPosNegLabeld, as the "
                "first step that is not cached. The report of accelerate(chain) shows what is in the way."
            )
        inner = stage.cropper.cropper
        self._has = np.array([_groups_of(stage.cropper, sample) for sample in samples])
        self._chances = self._has.T * (1.0 if chances is None else chances)  # of each case, for each group
        if hasattr(inner, "pos_ratio"):
            shares, self._uniform_share = [inner.pos_ratio, 1 - inner.pos_ratio], inner._uniform_share
        else:
            shares = [1.0] * len(self._chances) if inner.ratios is None else weights(inner.ratios, "ratios")
            if len(shares) != len(self._chances):
                raise ValueError(f"There are {len(shares)} ratios, but the labels have {len(self._chances)} classes.")
            self._uniform_share = inner._controls.uniform_share(sum(shares))
        found = self._chances.any(axis=1)
        self._shares = (shares * found).tolist()
        if absent := [number for number, share in enumerate(shares) if share and not found[number]]:
            names = [
                ("foreground", "background")[number] if hasattr(inner, "pos_ratio") else number for number in absent
            ]
            if not any(self._shares) and self._uniform_share < 1:
                raise ValueError(f"balance=True cannot draw anything: no case has {names}.")
            if getattr(inner, "warn", True):
                warn(f"No case has {names}, so balance=True gives that share to the others.", stacklevel=3)
        self._count, self._exact = inner.num_samples, inner._controls.exact_ratio

    def draws(self, random: np.random.RandomState, case: int) -> list[tuple[int, int, int]]:
        """For the patches that stand for `case`: each case to cut from, a group, and a number of patches."""
        draws = Counter[tuple[int, int]]()
        for group in choose_groups(random, self._shares, self._uniform_share, self._count, self._exact).tolist():
            if group == ANYWHERE or self._has[case, group]:
                draws[case, group] += 1
            else:
                chances = self._chances[group]
                draws[int(random.choice(len(chances), p=chances / chances.sum())), group] += 1
        return [(*place, count) for place, count in draws.items()]

    def aim(self, stage: Fused, group: int, count: int) -> None:
        """Have the cropper of `stage`, which belongs to one thread, cut `count` patches from `group`."""
        inner = stage.cropper.cropper
        anywhere = float(group == ANYWHERE)
        inner.num_samples = count
        inner._controls = replace(inner._controls, uniform=anywhere, exact_ratio=False, aimed=True)
        if hasattr(inner, "pos_ratio"):
            inner.pos_ratio, inner._uniform_share = float(group == POSITIVE), anywhere
        else:
            inner.ratios = [float(number == group) for number in range(len(self._shares))]


def _groups_of(cropper: Any, sample: Any) -> list[bool]:
    indices = [sample[key] for key in cropper._consumed_keys()]
    if len(indices) == 1:
        return [len(index) > 0 for index in indices[0]]
    sizes = [len(index) for index in indices]
    if isinstance(indices[0], RegionIndex) and hasattr(cropper.cropper, "_choice"):
        sizes[0] = len(cropper.cropper._choice.eligible(indices[0]).rows)
    return [size > 0 for size in sizes]
