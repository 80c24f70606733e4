"""`Rule`, which refuses one kind of input, and the names that a user has allowed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec

Facts = ParamSpec("Facts")
Allow = str | Iterable[str] | None  # the argument `allow`

RULES: dict[str, Rule[...]] = {}
_allowed: ContextVar[frozenset[str]] = ContextVar("monai_fgbg_allowed", default=frozenset())
_is_strict: ContextVar[bool] = ContextVar("monai_fgbg_is_strict", default=False)
_NO_CHANGE = nullcontext()


class RefusedError(ValueError):
    """A chain or a case cannot be what its user means. No fallback may catch this."""


@dataclass(frozen=True)
class Rule(Generic[Facts]):
    """Call it with the arguments of its `test`, which returns a message for input that is to be refused.

    The message names the key, the file, the cause and the edit that mends it. If the test `can_misjudge`, a user may
    allow the input by the `name` of the rule, and then gets MONAI's result.
    """

    name: str
    test: Callable[Facts, str | None]
    can_misjudge: bool

    def __call__(self, *facts: Facts.args, **named: Facts.kwargs) -> None:
        if not self.is_allowed and (message := self.test(*facts, **named)):
            raise RefusedError(
                f'{message} If it is intended, pass allow="{self.name}".' if self.can_misjudge else message
            )

    @property
    def is_allowed(self) -> bool:
        """Whether the chain or the transform that is running allows this rule."""
        return self.name in _allowed.get()

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Rule[...]:
    return RULES[name]


def rule(name: str, *, can_misjudge: bool = True) -> Callable[[Callable[Facts, str | None]], Rule[Facts]]:
    """A decorator that makes the `Rule` of this `name` from its test."""

    def register(test: Callable[Facts, str | None]) -> Rule[Facts]:
        RULES[name] = made = Rule(name, test, can_misjudge)
        return made

    return register


def checked_allow(allow: Allow) -> frozenset[str]:
    """The names in a user's argument `allow`. One that cannot be allowed raises a ValueError."""
    names = [] if allow is None else list(allow) if isinstance(allow, Iterable) and type(allow) is not str else [allow]
    known = sorted(name for name, each in RULES.items() if each.can_misjudge)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"allow takes the name of a rule or a list of them, but got {unknown[0]!r}. They are {known}.")
    return frozenset(map(str, names))


def allowing(names: Collection[str]) -> AbstractContextManager[None]:
    """A context in which the rules of these `names` refuse nothing, beside those that are allowed already."""
    return _allowing(names) if names else _NO_CHANGE  # croppers enter it at every call


@contextmanager
def _allowing(names: Collection[str]) -> Iterator[None]:
    token = _allowed.set(_allowed.get().union(names))
    try:
        yield
    finally:
        _allowed.reset(token)


@contextmanager
def running_chain(allowed: Collection[str]) -> Iterator[None]:
    """The context in which `accelerate`, `PatchLoader` and the patch cache run a chain. It `is_strict`."""
    token = _is_strict.set(True)
    try:
        with allowing(allowed):
            yield
    finally:
        _is_strict.reset(token)


def is_strict() -> bool:
    """Whether to refuse even what MONAI's own tests require a plain transform to run."""
    return _is_strict.get()
