"""Trial runs of steps that may be random without saying so, or may draw where the loader's seed does not reach."""

from __future__ import annotations

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monai.transforms import Compose, Randomizable

from .._core.steps import step_name
from .._core.warnings import warn
from ..cache.fingerprint import digest
from ..cache.freshness import varies
from ..compiler.frontend.copies import is_ours, own_copy
from ..compiler.staged import StagedChain
from ..runtime.hidden_draws import keeping_global_generators, watching_generators
from ..runtime.introspection import is_users_code
from ..transforms.compose import leaves, with_steps

_TRIALS = 4  # a step in a container is not chosen each time
_WAY_OUT = "Make it a monai.transforms.Randomizable, such as RandLambdad, or move it after the crop."


def with_random_steps_uncached(chain: StagedChain, cases: Sequence[Any]) -> StagedChain:
    """`chain`, or one like it whose cached front ends before the first step that draws on the first of `cases`."""
    front = chain.front()
    steps = [*itertools.dropwhile(lambda step: not is_users_code(step), [*leaves(front)][::-1])][::-1]
    data = cases[0] if steps else None
    for original in steps:
        step = original
        with suppress(Exception):  # running may change the attributes that cache keys hash
            step = copy.deepcopy(original)
        alone = with_steps(front, [step])
        try:
            with watching_generators(step) as drawn:
                result = alone(copy.deepcopy(data))
        except Exception:  # preparing the cases names it, and a cache may serve where the chain cannot run
            return chain
        if is_users_code(step):
            if drawn:
                return chain.without_caching(original, drawn[0])
            if _is_unrepeatable(alone, data, result):
                problem = "gives another result each time, but it is cached, so each case keeps one outcome."
                warn(f"{step_name(step)} {problem} {_WAY_OUT}", stacklevel=3)
        data = result
    return chain


def _is_unrepeatable(alone: Compose, data: Any, result: Any) -> bool:
    if digest(alone(copy.deepcopy(data))) == digest(result):
        return False
    with tempfile.TemporaryDirectory() as scratch:  # this comparison allows for rounding
        return varies(alone, data, result, Path(scratch))


@contextmanager
def watching_for_draws(front: Compose) -> Iterator[None]:
    """A context that warns if a step of the cached `front` draws random numbers, as it may on only some cases."""
    suspects = list(filter(is_users_code, leaves(front)))
    with watching_generators() as drawn:
        yield
    if suspects and drawn:
        names = " or ".join(dict.fromkeys(map(step_name, suspects)))
        warn(
            f"Something drew from {drawn[0]} while the cases were prepared. If that was {names}, it is random for "
            f"some cases, and each of those keeps one outcome. {_WAY_OUT}",
            stacklevel=4,
        )


def warn_of_global_draws(rest: Compose, prepared: Callable[[], Any]) -> None:
    """For a loader whose epochs are to be equal: try the steps of `rest` that run as they are on a `prepared` case."""
    if all(map(is_ours, rest.transforms)):
        return
    chain, named = own_copy(rest, {}), dict[str, str]()
    with keeping_global_generators(), suppress(Exception):  # making a batch names a step that fails
        for _ in range(_TRIALS):
            data = prepared()
            for stage in chain.transforms:
                with watching_generators() as drawn:
                    data = with_steps(chain, [stage])(data)
                for generator in drawn:
                    inner = [step for step in leaves(stage, any_order=True) if not _draws_only_from_its_own(step)]
                    named[" or ".join(map(step_name, inner or [stage]))] = generator
    for name, generator in named.items():
        warn(
            f"{name} draws from {generator}, which the loader's seed does not reach, so the epochs differ in spite of "
            "fixed=True. Use a step that draws from its own self.R, as MONAI's Randomizable ones do, or leave it out.",
            stacklevel=4,
        )


def _draws_only_from_its_own(step: Any) -> bool:
    return isinstance(step, Randomizable) and not is_users_code(step)
