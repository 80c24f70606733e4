"""`accelerate`, which runs a user's own chain patch-first."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from monai.transforms import Compose

from .._core.doubts import warn
from ..patches import kernels
from .box_paths import box_paths
from .folding import Policy
from .fused import Fused
from .generators import Drawing
from .report import Report
from .rules import kind_of
from .rules.rule import WARP
from .splitting import acts_as_flat, is_cacheable, runs_in_order, with_steps
from .staging import Staging
from .swapping import own_copy


def accelerate(chain: Any, *, resample_once: bool = False, strict: bool = False) -> Accelerated:
    """A faster `Compose` for `chain`, which is left as it is. Print its ``report`` to see what became of each step.

    From one seed it gives the values, affines, keys and trace of `chain`. See :doc:`accelerate`.

    Args:
        chain: a `Compose` or a list, of any transforms.
        resample_once: also fold rotations, zooms and changes of spacing into one resampling of each patch. Their
            parameters keep their meaning, but the values differ from MONAI's.
        strict: raise a ValueError if a step passes over a whole volume at each fetch.

    Example:
        >>> from monai.transforms import RandFlipd, RandSpatialCropd
        >>> fast = accelerate([RandSpatialCropd("image", 4), RandFlipd("image", prob=1)])
        >>> fast({"image": np.ones((1, 8, 8))})["image"].shape
        torch.Size([1, 4, 4])
    """
    fast = accelerate_for_threads(chain, resample_once, strict)
    if any(isinstance(stage, Fused) for stage in fast.transforms):
        kernels.numba_kernels()  # imported now, so that forked workers inherit it
    return fast


def accelerate_for_threads(chain: Any, resample_once: bool = False, strict: bool = False) -> Accelerated:
    """`accelerate` for a chain that stays in this process, where Numba can be loaded if and when it is needed."""
    if isinstance(chain, Accelerated):
        chain = chain._original
    steps = chain if isinstance(chain, (list, tuple)) else [chain]
    if strays := [step for step in steps if not callable(step)]:
        raise TypeError(f"accelerate takes a Compose or a list of transforms, but it got {strays[0]!r:.100}.")
    memo: dict[int, Any] = {}
    copies = [own_copy(step, memo) for step in steps]
    original = copies[0] if isinstance(chain, Compose) else Compose(copies)
    return _checked(Accelerated(original, resample_once), strict)


def _checked(fast: Accelerated, strict: bool) -> Accelerated:
    slow = [line for line in fast.report.lines if line.whole_volume]
    problem = " ".join(f"{line.name}: {line.reason}." for line in slow)
    if slow and strict:
        raise ValueError(f"With strict=True, no step may pass over a whole volume at each fetch. {problem}")
    if fast._crops and any("weight map" not in line.reason for line in slow):
        warn(f"The accelerated chain passes over whole volumes at each fetch. {problem}", stacklevel=4)
    if astray := [f"{line.name}: {line.reason}." for line in fast.report.lines if line.leaves_boxes]:
        warn(f"The detection boxes will not match their patches. {' '.join(astray)}", stacklevel=4)
    return fast


class Accelerated(Compose):
    """Its `transforms` are the stages. They hold the steps of a chain with the original nesting, which seeds them."""

    def __init__(self, original: Compose, resample_once: bool) -> None:
        self._seeded: Compose | None = None
        self._resample_once = resample_once
        in_order = runs_in_order(original)
        settings = {
            name: getattr(original, name) for name in ("map_items", "unpack_items", "log_stats", "lazy", "overrides")
        }
        super().__init__((), **settings if in_order else {"lazy": None})
        self._original = own_copy(original, {})  # for accelerating it again, as staging changes the steps
        self._seeded, self.R = original, original.R
        lazy = in_order and _is_lazy(original)
        if lazy and resample_once:
            self.lazy = lazy = False
            _adopt_overrides(original)
        steps = list(_flat_steps(original, self)) if in_order else [original]
        obstacle = "MONAI's lazy mode runs it; pass resample_once=True, or lazy=False to Compose" if lazy else None
        if self.unpack_items or not self.map_items:
            obstacle = "the chain has unpack_items or no map_items"
        staging = Staging(steps, Policy(resample_once, obstacle, box_paths(steps)), lazy)
        self.transforms = tuple(staging.stages)
        self._lines, self._crops = staging.lines, staging._cropped

    @property
    def report(self) -> Report:
        """What became of each step, and why. Call it with a case to time the steps."""
        return Report(self._lines, self._as_compose())

    def _with_drawing(self, step: Any, generator: str) -> Accelerated:
        """A chain like this one, in which `step` is known to draw from `generator`."""
        marked = own_copy(self._original, {id(step): Drawing(step, generator)})
        return _checked(Accelerated(marked, self._resample_once), strict=False)

    def _as_compose(self) -> Compose:
        plain = Compose((), self.map_items, self.unpack_items, self.log_stats, self.lazy, self.overrides)
        return with_steps(plain, self.transforms)

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Accelerated:
        if self._seeded is not None:
            self.R = self._seeded.set_random_state(seed, state).R
        return self

    def flatten(self) -> Compose:
        """`len` and `inverse` call this, and as a side effect it seeds the steps of a `Compose` again."""
        if self._seeded is not None:
            self._seeded.flatten()
        return with_steps(self._as_compose(), [*_inlined(self.transforms)])


def _adopt_overrides(chain: Compose) -> None:
    """In a lazy chain the `overrides` decide how a key is resampled. Its warps now take those as their own."""
    for at, step in enumerate(chain.transforms):
        if isinstance(step, Compose):
            step.overrides = {**(chain.overrides or {}), **(step.overrides or {})}
            _adopt_overrides(step)
        elif chain.overrides and kind_of(step) == WARP and hasattr(step, "padding_mode"):
            step = copy.copy(step) if is_cacheable(step) else step  # deterministic steps are shared
            for name in ("mode", "padding_mode"):
                given = [
                    chain.overrides.get(key, {}).get(name, own) for key, own in zip(step.keys, getattr(step, name))
                ]
                setattr(step, name, tuple({0: "nearest", 1: "bilinear"}.get(each, each) for each in given))
            chain.transforms = (*chain.transforms[:at], step, *chain.transforms[at + 1 :])


def _inlined(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        yield from _inlined(step.transforms) if type(step) is Compose else [step]


def _is_lazy(chain: Compose) -> bool:
    if chain.lazy is not None:
        return chain.lazy
    return any(
        _is_lazy(step) if isinstance(step, Compose) else getattr(step, "lazy", False) for step in chain.transforms
    )


def _flat_steps(chain: Compose, outer: Compose) -> Iterator[Any]:
    for step in chain.transforms:
        yield from _flat_steps(step, outer) if runs_in_order(step) and acts_as_flat(step, outer) else [step]
