"""`StagedChain`, which is all that a loader knows of the compiler."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from monai.transforms import Compose, RandomizableTrait, Transform

from .._core.steps import step_name
from ..runtime.program import crops_in, has_patches, leaves_of
from ..runtime.trace_ids import Retraced, traceable_parts
from ..transforms.compose import leaves, split, with_steps
from .accelerate import Accelerated, Options
from .fixed_steps import FoldingCompose
from .report import AS_IT_IS, CACHED, Line, Report

NOT_CACHED = "not cached"


class StagedChain:
    """A compiled chain in two parts: the `front`, which prepares a case, and the `rest`, which runs at each fetch.

    `chain` is a `Compose`, a list of steps, or the result of `accelerate`, which is used as it is unless more rules are
    `allowed` here.
    """

    def __init__(self, chain: Any, allowed: frozenset[str] = frozenset()) -> None:
        if not isinstance(chain, Accelerated):
            chain = Accelerated(chain, Options(allowed=allowed))._warned()
        elif allowed - chain._allowed:
            chain = Accelerated(chain, chain._options._replace(allowed=allowed))
        self._compiled: Accelerated = chain
        self._fixed_stages = len(chain._front().transforms)
        self._end, self._why_ended = self._fixed_stages, ""  # of the front

    def recompiled(self, chain: Any) -> StagedChain:
        """`chain` as it is now, after the user has edited it or has put it in the place of this one."""
        options = chain._options if isinstance(chain, Accelerated) else self._compiled._options
        return StagedChain(Accelerated(chain, options._replace(allowed=options.allowed | self.allowed)))

    def with_front_ending_before(self, step: Any, reason: str) -> StagedChain:
        """A chain whose `rest` begins with this `step` of the front. The report gives the `reason`."""
        stages = self.front().transforms
        return self._ending(next(at for at, stage in enumerate(stages) if id(step) in map(id, leaves(stage))), reason)

    def with_front_ending_as(self, other: StagedChain) -> StagedChain:
        """A chain whose front is cut short where that of `other` is."""
        return self._ending(other._end, other._why_ended) if other._why_ended and other._end < self._end else self

    def _ending(self, end: int, reason: str) -> StagedChain:
        changed = copy.copy(self)
        changed._end, changed._why_ended = end, reason
        return changed

    @property
    def whole(self) -> Compose:
        """Both parts, for a dataset."""
        if not self._why_ended:
            return self._compiled
        return with_steps(self._compiled, [*self.front().transforms, *self.rest.transforms])

    def front(self) -> Compose:
        """The steps whose result may be kept. It folds them, and applies the rules for the whole chain."""
        return self._shortened(self._compiled._front())

    def front_after(self, done: Sequence[Any]) -> Compose | None:
        """The `front` for a case on which a dataset has run the steps `done`. None if it does not begin with them."""
        remainder = self._compiled._front_after(done)
        return None if remainder is None else self._shortened(remainder)

    def _shortened(self, front: FoldingCompose) -> Compose:
        return front.part(0, len(front.transforms) - (self._fixed_stages - self._end)) if self._why_ended else front

    @property
    def rest(self) -> Compose:
        """A plain `Compose` of the stages after the front. Each is a `Fused`, or runs as it is."""
        rest = split(self._compiled._as_compose())[1]
        if not self._why_ended:
            return rest
        return with_steps(
            rest, [_AtEachFetch(self._compiled._front().part(self._end, self._fixed_stages)), *rest.transforms]
        )

    @property
    def allowed(self) -> frozenset[str]:
        """The names of the rules that are to refuse nothing while the `rest` runs."""
        return self._compiled._allowed

    @property
    def makes_patches(self) -> bool:
        return has_patches(self._compiled._program.nodes)

    @property
    def label_keys(self) -> set[Hashable]:
        """The keys by which its croppers choose their centers."""
        return {crop.label_key for crop in crops_in(self._compiled._program.steps)}

    @property
    def box_keys(self) -> list[Hashable]:
        """The keys of detection boxes and their labels, which a batch holds as lists."""
        return [key for step in self._compiled._program.steps if step.boxes for key in step.boxes.names]

    @property
    def slow_noise(self) -> list[str]:
        """The names of the steps that `fast_noise` would speed up."""
        steps = leaves_of(self._compiled._program.steps)
        return [step.name for step in steps if step.op is not None and step.op.has_faster_noise]

    def report(self, keeps_front: bool, done_by_monai: Sequence[Any] = ()) -> Report:
        """The report for a loader, whose dataset may have run some of the steps through a plain `Compose`."""
        report, left = self._compiled._report(is_cached=True), sum(1 for step in done_by_monai for _ in leaves(step))
        lines: list[Line] = []
        for line in report.lines:
            _, separator, notes = line.reason.partition("; ")
            if line.status == CACHED and left and not line.is_added:
                line, left = line._replace(reason="the dataset has run it, at MONAI's speed", is_folded=False), left - 1
            elif line.status == CACHED and self._why_ended and line.stage == self._end:
                line = line._replace(status=AS_IT_IS, reason=self._why_ended)
            elif line.status == CACHED and (line.stage > self._end or not keeps_front):
                line = line._replace(status=NOT_CACHED, reason=f"it runs at each fetch{separator}{notes}")
            lines.append(line)
        return Report(lines, report._chain)

    @property
    def stage_names(self) -> Mapping[str, str]:
        """For the name under which a stage is timed, what the report calls it."""
        return self._compiled._names()

    @property
    def front_seconds(self) -> Mapping[str, float]:
        """The time that each step of the front has taken in this process, on all threads."""
        return self._compiled._log.seconds


class _AtEachFetch(Transform, RandomizableTrait):
    """The end of a front, as a stage that no cache takes."""

    is_users_code = True

    def __init__(self, steps: Compose) -> None:
        self.steps, self.__name__ = steps, f"{step_name(next(leaves(steps)))} (with the fixed steps after it)"
        self.retrace = Retraced([steps], [[id(part) for part in traceable_parts(steps)]])

    def __call__(self, data: Any) -> Any:
        return self.retrace(self.steps(data))


def as_written(chain: Any) -> Any:
    """The user's own `Compose` or list of steps, whether `chain` is accelerated or not."""
    return chain._users_chain if isinstance(chain, Accelerated) else chain


def steps_in(chain: Any) -> Sequence[Any]:
    """The items of a list of steps. A `Compose` is one step."""
    written = as_written(chain)
    return written if isinstance(written, (list, tuple)) else [written]


def joined(first: Any, second: Any) -> Any:
    """A chain that runs `first` and then `second`, with the options of whichever is accelerated."""
    accelerated = [each for each in (second, first) if isinstance(each, Accelerated)]
    steps = [*steps_in(first), *steps_in(second)]
    if not accelerated:
        return steps
    allowed = frozenset[str]().union(*(each._allowed for each in accelerated))
    return Accelerated(steps, accelerated[0]._options._replace(allowed=allowed))
