"""`accelerate`, which runs a user's own chain patch-first."""

from __future__ import annotations

import copy
import inspect
import operator
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from monai.transforms import Compose

from .._core.steps import step_name
from .._core.warnings import warn
from ..kernels.backend import host_backend
from ..ops.registry import ReadContext
from ..rules.rule import Allow, allowing, checked_allow
from ..runtime.autocast import without_autocast
from ..runtime.fused import Fused
from ..runtime.generators import missing_worker_seed, note_worker_seed, randomizables
from ..runtime.hidden_draws import Uncached
from ..runtime.logs import ChainLog
from ..runtime.program import has_patches, leaves_of
from ..runtime.trace_ids import for_any_copy, invertible_names, traceable_parts
from ..transforms.compose import is_lazy, runs_in_order, with_steps
from .compile import compile, stages_of
from .fixed_steps import Alone, FoldingCompose, allowed_in, checked_front, log_of, why_folded_differs
from .frontend.copies import as_eager, own_copy
from .lazy_modes import NEAREST_KEPT, with_nearest_kept
from .report import Report, corrected, lines_of
from .verify import why_cropper_differs


def accelerate(
    chain: Any = None,
    *compose_arguments: Any,
    transforms: Any = None,
    resample_once: bool = False,
    strict: bool = False,
    fast_noise: bool = False,
    allow: Allow = None,
    **compose_options: Any,
) -> Accelerated:
    """A faster `Compose` for `chain`, which is left as it is. Print its ``report`` to see what became of each step.

    It takes the arguments of `Compose`, so it can stand wherever that stands. From one seed it gives the values,
    affines, keys and trace of `chain`, except where those would be wrong. See :doc:`accelerate` and :doc:`rules`.

    Args:
        chain: a `Compose` or a list, of any transforms.
        transforms: another name for `chain`, as in `Compose`.
        resample_once: merge the warps around a crop, and changes of spacing, into one resampling of each patch. Their
            parameters keep their meaning, but the values differ from MONAI's.
        strict: raise a ValueError if a step passes over a whole volume at each fetch.
        fast_noise: draw Gaussian noise from a faster generator, and only where a patch needs it. It has MONAI's
            distribution, but other values.
        allow: the name of a rule, or several, whose input is to give MONAI's result and not be refused.
        **compose_options: ``map_items``, ``unpack_items``, ``log_stats``, ``lazy`` and ``overrides``, as in `Compose`.

    Example:
        >>> from monai.transforms import RandFlipd, RandSpatialCropd
        >>> fast = accelerate([RandSpatialCropd("image", 4), RandFlipd("image", prob=1)])
        >>> fast({"image": np.ones((1, 8, 8))})["image"].shape
        torch.Size([1, 4, 4])
    """
    if chain is not None and transforms is not None:
        raise TypeError("accelerate takes its steps either as chain or as transforms, but it got both.")
    chain = next(steps for steps in (chain, transforms, ()) if steps is not None)
    if unknown := compose_options.keys() - inspect.signature(Compose).parameters.keys():
        raise TypeError(f"accelerate got an unexpected keyword argument {min(unknown)!r}.")
    if compose_arguments or compose_options:
        chain = Compose(chain, *compose_arguments, **compose_options)
    fast = Accelerated(chain, Options(resample_once, fast_noise, allowed=checked_allow(allow)))._warned(strict)
    if any(isinstance(stage, Fused) for stage in fast.transforms):
        host_backend()  # Numba is imported now, so that forked workers inherit it
    return fast


class Options(NamedTuple):
    """The arguments of `accelerate`, and the steps that a loader has found it must keep out of the cached front."""

    resample_once: bool = False
    fast_noise: bool = False
    uncached: tuple[Uncached, ...] = ()  # for the user's steps that were seen to draw, although they do not say so
    allowed: frozenset[str] = frozenset()  # the names of rules


class Accelerated(FoldingCompose):
    """The `Compose` that `accelerate` returns.

    Its `transforms` are the stages. They hold copies of the user's steps, whose original nesting seeds them.
    """

    _users_chain: Any

    def __init__(self, chain: Any, options: Options) -> None:
        self._seeded: Compose | None = None
        self._users_chain, self._options = chain._users_chain if isinstance(chain, Accelerated) else chain, options
        original, user_ids = _own_chain(self._users_chain, options.uncached)
        in_order = runs_in_order(original)
        self._kept_nearest = () if options.resample_once and in_order else with_nearest_kept(original, in_place=True)[1]
        names = ("map_items", "unpack_items", "log_stats", "lazy", "overrides")
        super().__init__((), **{name: getattr(original, name) for name in names} if in_order else {"lazy": None})
        self._seeded, self.R, self._allowed = original, original.R, options.allowed | allowed_in(chain)
        if in_order and options.resample_once and is_lazy(original):
            self.lazy = False
            original = as_eager(original)
        with allowing(self._allowed):
            self._program = compile(original, ReadContext(user_ids, options.fast_noise), options.resample_once)
        self.transforms, self._lines = tuple(stages_of(self._program)), lines_of(self._program)
        self._stages, self._log = self.transforms, log_of(self._program.steps)
        self.refuse_if_wrong()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """It pickles as the user's chain, its options and its generators, and so names none of our modules."""
        if self.transforms is not self._stages:  # a copy that holds a part of the chain
            return super().__reduce_ex__(protocol)
        generators = [part.R for part in randomizables(self._seeded)]
        return _Exported("accelerate"), (), (self._users_chain, self._options._asdict(), generators)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)
            return
        chain, options, generators = state
        Accelerated.__init__(self, chain, Options(**options))
        for part, generator in zip(randomizables(self._seeded), generators):
            part.R = generator
        self.R = generators[0]

    def __copy__(self) -> Accelerated:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Accelerated:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _warned(self, strict: bool = False) -> Accelerated:
        """Say what is slow or suspect about it."""
        slow = [line for line in self._lines if line.whole_volume]
        problem = " ".join(f"{line.name}: {line.reason}." for line in slow)
        if slow and strict:
            raise ValueError(f"With strict=True, no step may pass over a whole volume at each fetch. {problem}")
        if has_patches(self._program.nodes) and not all(line.is_unavoidable for line in slow):
            warn(f"The accelerated chain passes over whole volumes at each fetch. {problem}", stacklevel=3)
        return self

    @property
    def report(self) -> Report:
        """What became of each step, and why. Call it with a case to time the steps."""
        return self._report(self._program.has_cached_front)

    def _report(self, is_cached: bool) -> Report:
        """The report for a caller that does or does not cache the front."""
        for leaf in leaves_of(self._program.steps):
            if leaf.exact is not None:
                why_folded_differs(leaf.transform, leaf.log)
        lines = lines_of(self._program, is_cached)
        lines = [corrected(line, [NEAREST_KEPT] * (line.name in self._kept_nearest)) for line in lines]
        return Report(lines, self._folding(ChainLog()))

    def _names(self) -> dict[str, str]:
        """For the class of each stage, which may be one that we have added, what the report calls it."""
        names: dict[str, dict[str, None]] = {}
        for line in self._lines:
            names.setdefault(step_name(self.transforms[line.stage]), {})[line.name] = None
        return {stage: ", ".join(own) for stage, own in names.items()}

    def _folding(self, log: ChainLog) -> FoldingCompose:
        settings = self.map_items, self.unpack_items, self.log_stats, self.lazy, self.overrides
        return FoldingCompose((), *settings, log=log, allowed=self._allowed).between((), self.transforms, ())

    def _front(self) -> FoldingCompose:
        """The cached front, as a chain that folds it and applies the rules."""
        return checked_front(self)

    def _as_compose(self) -> Compose:
        plain = Compose((), self.map_items, self.unpack_items, self.log_stats, self.lazy, self.overrides)
        return with_steps(plain, self.transforms)

    def _front_after(self, done: Sequence[Any]) -> FoldingCompose | None:
        """What is left of the cached front for a case that the user's first steps, `done`, have been run on already.

        It is None if the front does not begin with those steps.
        """
        front = self._front()
        if all(map(operator.is_, done, front.transforms)) and len(done) <= len(front.transforms):
            return front.part(len(done), len(front.transforms))
        lines = [line for line in self._lines if line.stage < len(front.transforms) and not line.is_added]
        if [line.name for line in lines[: len(done)]] != list(map(step_name, done)):
            return None
        skipped = {line.stage for line in lines[: len(done)]}
        return front.between(done, [stage for at, stage in enumerate(front.transforms) if at not in skipped], ())

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Accelerated:
        if self._seeded is not None:
            self.R = self._seeded.set_random_state(seed, state).R
            note_worker_seed(self._seeded)
        return self

    def _run(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        if self._seeded is not None and (seed := missing_worker_seed(self._seeded)) is not None:
            self.set_random_state(seed)
        return super()._run(data, start, end, threading, lazy)

    def flatten(self) -> Compose:
        """`len` and `inverse` call this, and as a side effect it seeds the steps of a `Compose` again."""
        if self._seeded is not None:
            self._seeded.flatten()
        return with_steps(self._as_compose(), [*_inlined(self.transforms)])

    def inverse(self, data: Any) -> Any:
        """It does not matter which thread, copy or cache has made `data`."""
        own_ids = {
            user: id(own)
            for step in self._program.steps
            for own, user in zip(traceable_parts(step.transform), step.user_ids)
        }
        with without_autocast():
            return super().inverse(for_any_copy(data, invertible_names(self._seeded), own_ids))


class _Exported(NamedTuple):
    """A function of the package, which pickles under its public name, and not under that of its module."""

    name: str

    def __call__(self) -> Any:
        return pkgutil.resolve_name(f"monai_fgbg:{self.name}")()

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"monai_fgbg:{self.name}",)


def _own_chain(chain: Any, uncached: Sequence[Uncached]) -> tuple[Compose, dict[int, int]]:
    """A `Compose` that can run without touching `chain`, and for each object in it the id of the user's."""
    steps = chain if isinstance(chain, (list, tuple)) else [chain]
    if strays := [step for step in steps if not callable(step)]:
        raise TypeError(f"accelerate takes a Compose or a list of transforms, but it got {strays[0]!r:.100}.")
    memo: dict[int, Any] = {id(each.step): each for each in uncached}
    copies = [own_copy(step, memo, lambda cropper: not why_cropper_differs(cropper)) for step in steps]
    return copies[0] if isinstance(chain, Compose) else Compose(copies), {id(own): user for user, own in memo.items()}


def _inlined(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        inner = step.users_steps if type(step) is Alone else step.transforms if type(step) is Compose else None
        yield from [step] if inner is None else _inlined(inner)
