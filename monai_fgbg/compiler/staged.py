"""`StagedChain`, which is all that a loader knows of the compiler."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from monai.transforms import Compose

from ..runtime.hidden_draws import Uncached
from ..runtime.program import crops_in, has_patches, leaves_of
from ..transforms.compose import split
from .accelerate import Accelerated, Options
from .report import Report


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

    def recompiled(self, chain: Any) -> StagedChain:
        """`chain` as it is now, after the user has edited it or has put it in the place of this one."""
        options = chain._options if isinstance(chain, Accelerated) else self._compiled._options
        return StagedChain(
            Accelerated(chain, options._replace(uncached=self._compiled._options.uncached, allowed=self.allowed))
        )

    def without_caching(self, step: Any, generator: str) -> StagedChain:
        """A chain like this whose front ends before `step`, which was seen to draw from `generator`."""
        options = self._compiled._options
        options = options._replace(uncached=(*options.uncached, Uncached(step, generator)))
        return StagedChain(Accelerated(self._compiled, options)._warned())

    @property
    def whole(self) -> Compose:
        """Both parts, for a dataset."""
        return self._compiled

    def front(self) -> Compose:
        """The steps whose result may be kept. It folds them, and applies the rules for the whole chain."""
        return self._compiled._front()

    def front_after(self, done: Sequence[Any]) -> Compose | None:
        """The `front` for a case on which a dataset has run the steps `done`. None if it does not begin with them."""
        return self._compiled._front_after(done)

    @property
    def rest(self) -> Compose:
        """A plain `Compose` of the stages after the front. Each is a `Fused`, or runs as it is."""
        return split(self._compiled._as_compose())[1]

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

    @property
    def report(self) -> Report:
        return self._compiled.report

    @property
    def stage_names(self) -> Mapping[str, str]:
        """For the name under which a stage is timed, what the report calls it."""
        return self._compiled._names()

    @property
    def front_seconds(self) -> Mapping[str, float]:
        """The time that each step of the front has taken in this process, on all threads."""
        return self._compiled._log.seconds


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
