"""The front of a chain, which is the same at every fetch, and the rest."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from monai.transforms import Compose, InvertibleTransform, RandomizableTrait, Transform

from .._core.forks import GlobalLock
from .cropper import Cropper, Cropperd


class InOrder(Compose):
    """The base of our own subclasses of `Compose`, whose `_run` gives what running each step in turn would."""

    def __call__(
        self, input_: Any, start: int = 0, end: int | None = None, threading: bool = False, lazy: bool | None = None
    ) -> Any:
        return self._run(input_, start, end, threading, lazy)

    def _run(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        return Compose.__call__(self, data, start, end, threading, lazy)


def runs_in_order(step: Any) -> bool:
    """Whether `step` is a `Compose` that runs each of its steps in turn.

    `OneOf` and its kin are subclasses of `Compose` that do not.
    """
    return isinstance(step, Compose) and type(step).__call__ in (Compose.__call__, InOrder.__call__)


def is_cacheable(step: Any) -> bool:
    """Whether `step` gives the same result at every fetch, by the rule of MONAI's `CacheDataset`."""
    if runs_in_order(step):
        return all(map(is_cacheable, step.transforms))
    return isinstance(step, Transform) and not isinstance(step, (RandomizableTrait, Cropper, Cropperd))


def split(chain: Compose) -> tuple[Compose, Compose]:
    """The cached front of `chain`, and the rest.

    They hold the steps of `chain` itself, so seeding `chain` seeds them.
    """
    if not runs_in_order(chain):
        return with_steps(Compose(), []), with_steps(Compose(lazy=None), [chain])
    steps = list(chain.transforms)
    at = next((at for at, step in enumerate(steps) if not is_cacheable(step)), len(steps))
    front, rest = steps[:at], steps[at:]
    if rest and runs_in_order(nested := rest[0]):
        inner_front, inner_rest = split(nested)
        if inner_front.transforms:
            front += inner_front.transforms if acts_as_flat(nested, chain) else [inner_front]
        rest[0] = inner_rest
    return with_steps(chain, front), with_steps(chain, rest)


def with_steps(chain: Compose, steps: Sequence[Any]) -> Compose:
    """A chain with the settings of `chain`. Making a new `Compose` would seed the steps again."""
    changed = copy.copy(chain)
    changed.transforms = tuple(steps)
    return changed


def acts_as_flat(nested: Compose, outer: Compose) -> bool:
    """Whether a nested chain gives what its steps would in the outer one.

    A nested chain takes `lazy` from the outer one, and applies what is pending when it ends.
    """
    eager = outer.lazy is False or (outer.lazy is None and nested.lazy is False)
    return eager and (nested.map_items, nested.unpack_items) == (outer.map_items, outer.unpack_items)


def leaves(step: Any, any_order: bool = False) -> Iterator[Any]:
    """The steps of a chain without its nesting; with `any_order`, also those inside `OneOf` and its kin."""
    if isinstance(step, Compose) if any_order else runs_in_order(step):
        for inner in step.transforms:
            yield from leaves(inner, any_order)
    else:
        yield step


def is_lazy(chain: Compose) -> bool:
    """Whether MONAI's lazy mode runs any step of `chain`."""
    if chain.lazy is not None:
        return bool(chain.lazy)
    return any(
        is_lazy(step) if isinstance(step, Compose) else getattr(step, "lazy", False) for step in chain.transforms
    )


def inverse_of(step: object, data: Any, allow_missing_keys: bool) -> Any:
    """Undo one step on a sample.

    `Invertd` allows missing keys only on the steps that it can see, so this passes that on.
    """
    if not isinstance(step, InvertibleTransform):
        return data
    with allowing_missing_keys(step if allow_missing_keys else None):
        return step.inverse(data)


_lenient, _lock = Counter[int](), GlobalLock()  # how many contexts hold each step, by its id


@contextmanager
def allowing_missing_keys(chain: Any) -> Iterator[None]:
    """As MONAI's `allow_missing_keys_mode`, but a step is strict again only when no thread is in such a context."""
    with _lock.held():
        steps = [
            step
            for step in leaves(chain, any_order=True)
            if id(step) in _lenient or getattr(step, "allow_missing_keys", None) is False
        ]
        _lenient.update(map(id, steps))
        for step in steps:
            step.allow_missing_keys = True
    try:
        yield
    finally:
        with _lock.held():
            _lenient.subtract(map(id, steps))
            for step in steps:
                if id(step) in _lenient and not _lenient[id(step)]:
                    del _lenient[id(step)]
                    step.allow_missing_keys = False
