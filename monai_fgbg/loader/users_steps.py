"""What a loader does about steps of the user's own, which may read anything and may be random without saying so."""

from __future__ import annotations

import copy
import tempfile
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from monai.data import ImageReader
from monai.transforms import Compose, Randomizable

from .._core.steps import step_name
from .._core.warnings import warn
from ..cache.fingerprint import digest
from ..cache.freshness import varies
from ..compiler.frontend.copies import is_ours, own_copy
from ..compiler.staged import StagedChain
from ..runtime.hidden_draws import keeping_global_generators, watching_generators
from ..runtime.introspection import is_from_a_library, is_users_code, reachable
from ..transforms.compose import leaves, with_steps
from .datasets import Source

_TRIALS = 4  # a step in a container is not chosen each time


def runs_users_code(step: Any) -> bool:
    """Whether `step` is the user's, or is given code of theirs that may read anything, such as a `select_fn`."""
    return any(map(_may_read_anything, reachable(step))) or is_users_code(step)


def _may_read_anything(value: object) -> bool:
    if isinstance(value, types.FunctionType):  # as `lambda x: x > 0` does not
        is_closed = not (value.__code__.co_names or value.__closure__ or value.__defaults__ or value.__kwdefaults__)
        is_flat = not any(isinstance(constant, types.CodeType) for constant in value.__code__.co_consts)
        return not (is_closed and is_flat) and not is_from_a_library(value)
    is_code = (callable(value) and hasattr(value, "__dict__")) or isinstance(value, ImageReader)
    return (
        is_code
        and not isinstance(value, (partial, types.MethodType, types.BuiltinFunctionType))
        and is_users_code(value)
    )


def users_steps_to_keep(chain: StagedChain, source: Source) -> list[Any]:
    """The user's steps in the front that `DataLoader` would run at each fetch."""
    cached = {id(leaf) for step in source.cached_steps for leaf in leaves(step)}
    return [step for step in leaves(chain.front()) if id(step) not in cached and runs_users_code(step)]


def ending_before_users_step(chain: StagedChain, step: Any, is_slow: bool) -> StagedChain:
    """`chain` with a front that ends before `step`, which may give another result in each epoch."""
    if is_slow:
        warn(
            f"{step_name(step)} runs your own code, whose result may change between epochs. So it runs at each fetch, "
            "on whole volumes, as do the steps after it. If it always gives the same, keep its result by using a "
            "CacheDataset, or by giving PatchLoader a cache_dir.",
            stacklevel=5,
        )
    return chain.with_front_ending_before(step, "it runs your own code; a CacheDataset would keep its result")


def ending_before_random_step(chain: StagedChain, suspects: Sequence[Any], case: Any) -> StagedChain:
    """`chain`, with a front that ends before the first of the `suspects` that is random on this `case`."""
    front, data, waiting = chain.front(), case, set(map(id, suspects))
    for original in leaves(front):
        if not waiting:
            break
        step = original
        with suppress(Exception):  # running may change the attributes that cache keys hash
            step = copy.deepcopy(original)
        alone = with_steps(front, [step])
        try:
            with watching_generators(step) as drawn:
                result = alone(copy.deepcopy(data))
        except Exception:  # preparing the cases names it, and a cache may serve where the chain cannot run
            break
        if id(original) in waiting and (drawn or _is_unrepeatable(alone, data, result)):
            reason = f"it draws from {drawn[0]}" if drawn else "it gives another result each time"
            warn(
                f"{step_name(step)} is not cached, because {reason}. So it gets whole volumes at each fetch; move it "
                "after the crop.",
                stacklevel=5,
            )
            return chain.with_front_ending_before(original, reason)
        data, waiting = result, waiting - {id(original)}
    return chain


def _is_unrepeatable(alone: Compose, data: Any, result: Any) -> bool:
    if digest(alone(copy.deepcopy(data))) == digest(result):
        return False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # this allows for rounding
        return varies(alone, data, result, Path(scratch))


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
