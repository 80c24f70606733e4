"""A `Compose` that folds the fixed steps at its start, and its log of how that went."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
from monai.data import get_track_meta

from .._core.checks import UnsupportedError, require
from .._core.compiled import is_numba_installed
from .._core.interop import TakesLists
from .._core.names import root_cause
from .._core.startup import charge, clocks
from .._core.steps import keys_of, step_name
from ..postprocessing import scores, steps
from ..postprocessing.corrections import Inversion
from ..postprocessing.inversion import invert
from ..postprocessing.scores import Scores
from ..preparation import intensities, loading, scan, spatial
from ..preparation.scan import Sample, Scan
from ..rules.chain import Link
from ..rules.rule import RefusedError, allowing, running_chain
from ..transforms.compose import InOrder, is_cacheable, runs_in_order, split, with_steps
from .checks import ChainChecks, case_of, links_of, undone_by

_MOVES = (
    *(mt.Orientationd, mt.SpatialCropd, mt.CenterSpatialCropd, mt.CenterScaleCropd),
    *(mt.SpatialPadd, mt.BorderPadd, mt.DivisiblePadd, mt.ResizeWithPadOrCropd),
)
_POINTWISE = (
    *(mt.ScaleIntensityRanged, mt.ThresholdIntensityd, mt.ConvertToMultiChannelBasedOnBratsClassesd),
    *(mt.CastToTyped, mt.EnsureTyped, mt.ToTensord),
)
# Each function either returns the next sample, or raises before it has changed any voxel.
PREPARATION: dict[type, Callable[[Any, Sample], Sample]] = {
    mt.LoadImaged: loading.load,
    mt.EnsureChannelFirstd: loading.ensure_channel_first,
    **dict.fromkeys(_MOVES, spatial.move),
    mt.CropForegroundd: spatial.crop_foreground,
    mt.Spacingd: spatial.change_spacing,
    mt.Resized: spatial.resize,
    **dict.fromkeys(_POINTWISE, intensities.change_values),
    mt.ScaleIntensityd: intensities.scale,
    mt.ScaleIntensityRangePercentilesd: intensities.scale_by_percentiles,
    mt.NormalizeIntensityd: intensities.normalize,
}
POSTPROCESSING = (mt.Activationsd, mt.AsDiscreted, mt.Invertd, mt.Activations, mt.AsDiscrete)
_ON_ARRAYS: dict[type, Callable[[Any, Any], Any]] = {mt.Activations: steps.activate, mt.AsDiscrete: steps.discretize}
_WITHOUT_METADATA = mt.Activations, mt.Activationsd, mt.AsDiscrete, mt.AsDiscreted
_WRITING = "(writing the tensors)"


def _ensure_type(step: mt.EnsureTyped, sample: Sample) -> Sample:
    """With its usual arguments, the step changes nothing about a key that is pending, and copies no other."""
    options = step.converter
    if options.data_type != "tensor" or not options.track_meta or options.device is not None or any(step.dtype):
        return intensities.change_values(step, sample)
    others = {key: sample[key] for key in step.key_iterator(sample) if not isinstance(sample[key], (Scan, Scores))}
    return sample | {key: options(value) for key, value in others.items()}


_ON_SAMPLES: dict[type, Callable[[Any, Sample], Sample]] = PREPARATION | {
    mt.EnsureTyped: _ensure_type,
    mt.Activationsd: steps.activate_each,
    mt.AsDiscreted: steps.discretize_each,
}


class StepLog:
    """The `seconds` that each step has taken in this process, and how many cases it ran on as it is, by reason."""

    # With no __dict__, it stays out of the hashes that name cache entries.
    __slots__ = ("corrections", "lock", "seconds", "unfolded")

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.unfolded = Counter[tuple[str, str]]()
        self.corrections: dict[tuple[str, str], None] = {}  # the name of a step, and how it has departed from MONAI's
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return StepLog, ()

    def __deepcopy__(self, _: Any) -> StepLog:
        return self  # the copies of a chain for other threads write to one log

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = clocks()
        yield
        with self.lock:
            charge(self.seconds, name, began)

    def count(self, step: Any, reason: str) -> None:
        """Note that `step`, or a part of it, has run as it is on one more case."""
        with self.lock:
            self.unfolded[step_name(step), reason] += 1

    def correct(self, step: Any, how: str) -> None:
        """Note `how` a `step` has departed from MONAI's."""
        self.corrections[step_name(step), how] = None

    def note(self, step: Any) -> str:
        """What the report says of how a fixed `step` runs. It is empty for one that is never folded."""
        if type(step) not in PREPARATION and type(step) not in POSTPROCESSING:
            return ""
        if type(step) in PREPARATION and not is_numba_installed():
            return "the extra monai_fgbg[numba] would fold it"
        with self.lock:
            own = [(reason, count) for (name, reason), count in self.unfolded.items() if name == step_name(step)]
        notes = [f"it ran as it is on {count:,} case(s), because {reason}" for reason, count in own]
        return "; ".join(notes or ["it is folded"])


class _Unit(NamedTuple):
    """The step at `index` of the chain `owner`, which is or lies in the `stage`-th step of the whole chain."""

    stage: int
    owner: mt.Compose
    index: int  # type: ignore[assignment]
    position: int  # among the links of the rules

    @property
    def step(self) -> Any:
        return self.owner.transforms[self.index]


class _Plan:
    """How a chain of these `stages` runs its fixed steps and their checks. It is made again for a copy of the chain.

    The `units` are those fixed steps that MONAI's lazy mode does not run. At the stage `end`, the case is prepared
    as far as the user's own steps go, and is checked for all that follows.
    """

    __slots__ = ("checks", "end", "end_position", "lazy", "stages", "units")

    def __init__(self, chain: FoldingCompose, lazy: bool | None) -> None:
        self.stages, self.lazy = chain.transforms, lazy
        by_stage = [list(links_of(stage, lazy, chain.overrides)) for stage in self.stages]
        starts = list(itertools.accumulate(map(len, by_stage), initial=len(chain._around.before)))
        fixed = itertools.takewhile(lambda stage: is_cacheable(stage) and not _is_added(stage), self.stages)
        eager = [at for at, _ in enumerate(fixed) if all(link.overrides is None for link in by_stage[at])]
        self.units = [unit for at in eager for unit in _units_of(at, chain, at, starts[at])]
        self.end = eager[-1] + 1 if eager else 0
        self.end_position = starts[self.end]
        free = {starts[0], *(unit.position for unit in self.units), *(starts[at + 1] for at in eager)}
        links = [*chain._around.before, *itertools.chain(*by_stage), *chain._around.after]
        self.checks = ChainChecks(links, starts[0], frozenset(free))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _is_added(stage: Any) -> bool:
    return hasattr(type(stage), "users_steps")


def _units_of(stage: int, owner: mt.Compose, index: int, position: int) -> Iterator[_Unit]:
    step = owner.transforms[index]
    if not (runs_in_order(step) and (step.map_items, step.unpack_items) == (owner.map_items, owner.unpack_items)):
        yield _Unit(stage, owner, index, position)
        return
    for at, inner in enumerate(step.transforms):
        yield from _units_of(stage, step, at, position)
        position += len(list(links_of(inner)))


class Around:
    """The steps that come `before` and `after` a part of a chain. Copies of that part share them."""

    __slots__ = ("after", "before")

    def __init__(self, before: Sequence[Link] = (), after: Sequence[Link] = ()) -> None:
        self.before, self.after = tuple(before), tuple(after)

    def __reduce__(self) -> tuple[Any, ...]:
        return Around, (self.before, self.after)

    def __deepcopy__(self, _: Any) -> Around:
        return self


class FoldingCompose(InOrder):
    """A `Compose` that applies the rules, and folds those fixed steps at its start that prepare or post-process a case.

    Its `transforms` are the user's own steps, so the keys of caches do not depend on what is folded.
    """

    _around = Around()
    _plan: _Plan | None = None

    def __init__(
        self, *arguments: Any, log: StepLog | None = None, allowed: frozenset[str] = frozenset(), **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._log, self._allowed = log or StepLog(), allowed

    def part(self, start: int, stop: int) -> FoldingCompose:
        """A chain of only these stages, whose rules still know of the others."""
        return self.between(self.transforms[:start], self.transforms[start:stop], self.transforms[stop:])

    def between(self, before: Sequence[Any], stages: Sequence[Any], after: Sequence[Any]) -> FoldingCompose:
        """A chain of `stages` with these settings, whose rules know of the stages `before` and `after` them."""
        earlier, later = ([*links_of(with_steps(self, each), None)] for each in (before, after))
        chain: Any = with_steps(self, stages)
        chain._around, chain._plan = Around([*self._around.before, *earlier], [*later, *self._around.after]), None
        return chain

    def _planned(self, lazy: bool | None = None) -> _Plan:
        lazy, plan = self.lazy if lazy is None else lazy, self._plan
        if plan is None or plan.stages is not self.transforms or plan.lazy != lazy:
            plan = self._plan = _Plan(self, lazy)
        return plan

    def refuse_if_wrong(self) -> None:
        """Raise if a rule refuses this chain whatever its data."""
        with allowing(self._allowed):
            _ = self._planned().checks.found

    def _run(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        try:
            with running_chain(self._allowed):
                return self._run_stages(data, start, end, threading, lazy)
        except RuntimeError as error:  # `Compose` wraps one around whatever a step raises
            if isinstance(refusal := root_cause(error), RefusedError):
                raise refusal from None
            raise

    def _run_stages(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        plan, stop = self._planned(lazy), len(self.transforms) if end is None else end
        if not 0 <= start <= stop <= len(self.transforms) or 0 < plan.end <= start or plan.end < start:
            return self._as_it_is(data, start, end, threading, lazy)
        at = start
        for unit in (unit for unit in plan.units if start <= unit.stage < stop):
            if unit.stage > at:  # lazy steps, whose pending work MONAI does before this step in any case
                data = self._with_tensors(data)
                self._check(partial(plan.checks.apply, self._position_after(plan, at)), data)
                data = self._as_it_is(data, at, unit.stage, threading, lazy)
            data, at = self._through(plan, unit, data, threading), unit.stage + 1
        if plan.end <= stop:
            is_cached = stop < len(self.transforms) or bool(self._around.after)
            self._check(partial(plan.checks.apply_once, plan.end_position, is_cached=is_cached), data)
            at = max(at, min(plan.end, stop))
        data = self._with_tensors(data)
        while at < stop and _is_added(stage := self.transforms[at]) and is_cacheable(stage) and not plan.lazy:
            with self._log.timing(step_name(stage)):
                data, at = self._as_it_is(data, at, at + 1, threading, lazy), at + 1
        return self._as_it_is(data, at, end, threading, lazy)

    def _as_it_is(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        return mt.Compose.__call__(loading.checked(self), data, start, end, threading, lazy)

    def _position_after(self, plan: _Plan, count: int) -> int:
        """The position among the links after the first `count` stages."""
        return plan.checks.first + len([*links_of(with_steps(self, self.transforms[:count]))])

    def _check(self, apply: Callable[[Any], None], data: Any) -> None:
        if type(data) in (list, tuple):
            for item in data:
                self._check(apply, item)
        else:
            apply(data)

    def _through(self, plan: _Plan, unit: _Unit, data: Any, threading: bool) -> Any:
        """`data` after the checks of one step, and after that step."""
        step, owner = unit.step, unit.owner
        takes_lists = isinstance(step, mt.Compose) or (TakesLists is not object and isinstance(step, TakesLists))
        are_samples = type(data) in (list, tuple) and all(type(item) not in (list, tuple) for item in data)
        if are_samples and owner.map_items and not (takes_lists or owner.unpack_items):
            return [self._through(plan, unit, item, threading) for item in data]
        self._check(partial(plan.checks.apply, unit.position), data)

        def run(step: Any, data: Any) -> Any:
            if not (owner.log_stats or owner.unpack_items) and (folded := self._folded(step, data)) is not None:
                return folded
            data = self._with_tensors(data)
            with self._log.timing(step_name(step)):
                return mt.Compose.__call__(
                    loading.checked(with_steps(owner, [step])), data, threading=threading, lazy=False
                )

        if type(step) in (mt.Invertd, mt.Invert) and type(data) not in (list, tuple):
            site, note = plan.checks.site(unit.position), partial(self._log.correct, step)
            result = Inversion(site, undone_by(site.link), run, note)(case_of(self._with_tensors(data, (Scan,))))
            return result[None] if type(step) is mt.Invert else result
        return run(step, data)

    def _folded(self, step: Any, data: Any) -> Any:
        """What `step` makes of `data`, or None if it must run as it is."""
        kind = type(step)
        fold = (_ON_SAMPLES if type(data) is dict else _ON_ARRAYS).get(kind)
        if kind is mt.Invertd and type(data) is dict:
            fold = partial(invert, note=partial(self._log.count, step))
        if fold is None:
            return None
        try:
            require(get_track_meta() or kind in _WITHOUT_METADATA, "track_meta is off")
            require(len(set(keys_of(step))) == len(keys_of(step)), "it has a key twice")
            values = data.values() if type(data) is dict else [data]
            require(not any(getattr(value, "pending_operations", ()) for value in values), "its input is lazy")
            if kind in POSTPROCESSING and type(data) is dict:
                data = self._with_tensors(data, (Scan,))
            with self._log.timing(step_name(step)):
                return fold(step, data)
        except UnsupportedError as error:
            self._log.count(step, str(error))
        except (RefusedError, Warning):  # the user may have asked for warnings to be errors
            raise
        except Exception as error:  # if the input or an argument is at fault, MONAI's own step will say so
            self._log.count(step, f"of {root_cause(error)!r:.200}")
        return None

    def _with_tensors(self, data: Any, kinds: tuple[type, ...] = (Scan, Scores)) -> Any:
        """`data` with a tensor for each pending value. It is our own dictionary then, so each is freed at once."""
        if type(data) is list:
            return [self._with_tensors(item, kinds) for item in data]
        if type(data) is not dict:
            return self._with_tensors({None: data})[None] if isinstance(data, kinds) else data
        for key in [key for key in data if isinstance(data[key], kinds)]:
            with self._log.timing(_WRITING):
                data[key] = (scan if isinstance(data[key], Scan) else scores).as_tensor(data[key])
        return data


class Alone(mt.Transform):
    """Runs a fixed `step` that is not in the front with its checks and corrections, between the links around it."""

    def __init__(self, step: Any, before: Sequence[Link], after: Sequence[Link]) -> None:
        self.users_steps, self.__name__ = (step,), step_name(step)
        self.chain = FoldingCompose().between((), [step], ())
        self.chain._around = Around(before, after)

    users_steps: tuple[Any, ...] = ()

    def __call__(self, data: Any) -> Any:
        return self.chain(data)


def checked_front(chain: mt.Compose, allowed: frozenset[str] = frozenset()) -> FoldingCompose:
    """The cached front of any `chain`, as one that is folded and applies the rules for all of `chain`."""
    front, rest = split(chain)
    settings = front.map_items, front.unpack_items, front.log_stats, front.lazy, front.overrides
    folding = FoldingCompose((), *settings, log=getattr(chain, "_log", None), allowed=allowed | allowed_in(chain))
    return folding.between((), front.transforms, rest.transforms)


def allowed_in(chain: Any) -> frozenset[str]:
    """The names of the rules that `chain` allows, or an accelerated chain inside it. It may be a list of steps."""
    steps = chain.transforms if isinstance(chain, mt.Compose) else chain if isinstance(chain, (list, tuple)) else ()
    return frozenset(chain._allowed if isinstance(chain, FoldingCompose) else ()).union(*map(allowed_in, steps))
