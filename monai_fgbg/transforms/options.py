"""Reading the arguments of the transforms."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from ..rules.rule import Allow, checked_allow

Sample = Mapping[Any, Any]
Value = TypeVar("Value")
PerKey: TypeAlias = Value | Sequence[Value] | Mapping[Any, Value]


class TakesAllow:
    """The base of the transforms with the argument `allow`. They run inside ``allowing(self._allowed)``."""

    _allowed: tuple[str, ...] = ()

    def _allow(self, allow: Allow) -> None:
        # Cache keys hash the attributes of the instance, so there is none by default, and its order is fixed.
        if names := checked_allow(allow):
            self._allowed = tuple(sorted(names))


def built_from(kind: Callable[..., Value], arguments: Mapping[str, Any], **replaced: Any) -> Value:
    """Call `kind` with those of `arguments` that it takes. Signatures are spelled out, but only once each."""
    names = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in {**arguments, **replaced}.items() if name in names})


def pad_mode_of(arguments: Mapping[str, Any]) -> Any:
    """`keep_center` needs padding, and gets zeros unless told otherwise."""
    return "constant" if arguments.get("keep_center") and arguments["pad_mode"] is None else arguments["pad_mode"]


def per_key(value: Any, keys: Sequence[Hashable], name: str, default: Any) -> list[Any]:
    """One value per key, from one for all, a sequence in the order of `keys`, or a mapping with gaps."""
    if isinstance(value, Mapping):
        if unknown := [key for key in value if key not in keys]:
            raise ValueError(f"{name} names {unknown}, which are not among the keys {list(keys)}.")
        return [value.get(key, default) for key in keys]
    if not isinstance(value, (list, tuple)):
        return [value] * len(keys)
    if len(value) != len(keys):
        raise ValueError(f"{name} needs one value, or one for each of the keys {list(keys)}, got {value!r}.")
    return list(value)
