"""A `Compose` that applies the rules, and folds the fixed steps at its start on whole volumes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt

from .._core.checks import UnsupportedError, require
from .._core.interop import TakesLists
from .._core.names import root_cause
from .._core.steps import step_name
from ..arrays.lazy_array import LazyArray
from ..arrays.whole import as_tensor
from ..ops.op import SampleOp
from ..ops.registry import op_of
from ..ops.tracing import exact_form
from ..rules.chain import Link
from ..rules.rule import RefusedError, allowing, running_chain
from ..runtime.autocast import with_autocast_in_users_steps, without_autocast
from ..runtime.logs import ChainLog, StepLog
from ..runtime.program import Step, leaves_of
from ..runtime.whole import require_suitable, run_on_whole
from ..transforms.checked_loading import checked
from ..transforms.compose import InOrder, is_cacheable, runs_in_order, split, with_steps
from .checks import ChainChecks, case_of, links_of, undone_by
from .corrections import Inversion
from .verify import why_exact_op_differs

_WRITING = "(writing the tensors)"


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
        self.checks = ChainChecks(links, starts[0], frozenset(free), are_applied=chain._applies_rules)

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
    _applies_rules = _compares = True

    def __init__(
        self, *arguments: Any, log: ChainLog | None = None, allowed: frozenset[str] = frozenset(), **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._log, self._allowed = log or ChainLog(), allowed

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
            with running_chain(self._allowed), without_autocast():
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
        return mt.Compose.__call__(with_autocast_in_users_steps(checked(self)), data, start, end, threading, lazy)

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

        log = self._log.of(step)

        def run(step: Any, data: Any) -> Any:
            if (folded := self._folded(step, log, owner, data)) is not None:
                return folded
            data = self._with_tensors(data)
            with self._log.timing(step_name(step)):
                alone = with_autocast_in_users_steps(checked(with_steps(owner, [step])))
                return mt.Compose.__call__(alone, data, threading=threading, lazy=False)

        if type(step) in (mt.Invertd, mt.Invert) and type(data) not in (list, tuple):
            site = plan.checks.site(unit.position)
            data = self._with_tensors(data) if type(step) is mt.Invert else data
            result = Inversion(site, undone_by(site.link), run, log.correct)(case_of(data))
            return result[None] if type(step) is mt.Invert else result
        return run(step, data)

    def _folded(self, step: Any, log: StepLog, owner: mt.Compose, data: Any) -> Any:
        """What `step` makes of `data`, or None if it must run as it is. It is read anew, as it may be edited."""
        try:
            op = exact_form(op_of(step), step)
        except UnsupportedError:
            return None  # the program has the reason
        is_bare = op.keys == (None,)
        try:
            require(not (owner.log_stats or owner.unpack_items), "the chain has log_stats or unpack_items")
            require(
                type(data) not in (dict, list, tuple) if is_bare else type(data) is dict, "of the type of its sample"
            )
            require_suitable(op, step, sample := {None: data} if is_bare else data)
            if self._compares and not log.is_compared and isinstance(op, SampleOp):
                op.require_suitable(sample)
            if self._compares and (not op.kind.is_bookkeeping or LazyArray in map(type, sample.values())):
                require(not (difference := why_folded_differs(step, log)), str(difference))
            with self._log.timing(step_name(step)):
                sample = run_on_whole(op, step, sample, log)
            return sample[None] if is_bare else sample
        except UnsupportedError as error:
            log.fall_back(str(error))
            return None

    def _with_tensors(self, data: Any) -> Any:
        """`data` with a tensor for each lazy array. It is our own dictionary then, so each is freed at once."""
        if type(data) is list:
            return [self._with_tensors(item) for item in data]
        if type(data) is not dict:
            return self._with_tensors({None: data})[None] if type(data) is LazyArray else data
        for key in [key for key in data if type(data[key]) is LazyArray]:
            with self._log.timing(_WRITING):
                data[key] = as_tensor(data[key])
        return data


def on_trial(steps: Sequence[Any]) -> FoldingCompose:
    """A chain that folds fixed `steps` without applying the rules or comparing them with MONAI first."""
    chain = FoldingCompose().between((), steps, ())
    chain._applies_rules = chain._compares = False
    return chain


def why_folded_differs(step: Any, log: StepLog) -> str | None:
    """How the exact op of a fixed `step` differs from the installed MONAI, if it does. Its `log` keeps the answer."""
    return log.difference if log.is_compared else why_exact_op_differs(step, log, on_trial)


class Alone(mt.Transform):
    """Folds fixed `steps` that are not in the front. Given the links `around` them, it applies their rules too."""

    users_steps: tuple[Any, ...] = ()

    def __init__(self, steps: Sequence[Step], around: Around | None) -> None:
        self.users_steps = tuple(step.transform for step in steps)
        self.__name__ = ", ".join(step.name for step in steps)
        self.chain = FoldingCompose(log=log_of(steps)).between((), self.users_steps, ())
        self.chain._around, self.chain._applies_rules = around or Around(), around is not None

    def __call__(self, data: Any) -> Any:
        return self.chain(data)


def log_of(steps: Sequence[Step]) -> ChainLog:
    """A log for a chain that runs `steps`, in which each writes to its own."""
    return ChainLog((leaf.transform, leaf.log) for leaf in leaves_of(steps))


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
