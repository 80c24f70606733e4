"""Whose records a trace holds. MONAI tells them by object ids, but ours are made by copies of the user's steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, TraceableTransform, Transform
from monai.utils import TraceKeys

from .._core.copies import with_metadata_of
from .._core.interop import TakesLists
from ..volumes.volume import Volume
from .introspection import reachable

_ID = TraceKeys.ID


def traceable_parts(step: object) -> list[TraceableTransform]:
    """The transforms inside `step` that leave records, in an order that is the same in every copy of it."""
    return [part for part in reachable(step) if isinstance(part, TraceableTransform)]


def id_table(step: object, user_ids: Sequence[int]) -> dict[int, int]:
    """A table from the ids of the parts of `step`, where they differ, to those of the user's."""
    return {id(part): own for part, own in zip(traceable_parts(step), user_ids) if id(part) != own}


def retrace(data: Any, new_id: Callable[[Any], Any]) -> None:
    """Change the id of every record in `data`, in place."""
    if isinstance(data, MetaTensor):
        data = data.applied_operations
    elif isinstance(data, Volume):
        data = data._header.applied_operations
    if isinstance(data, dict):
        if _ID in data and TraceKeys.CLASS_NAME in data:
            data[_ID] = new_id(data[_ID])
        data = data.values()
    elif not isinstance(data, (list, tuple)):
        return
    for item in data:
        if isinstance(item, (dict, list, MetaTensor, Volume)):
            retrace(item, new_id)


def retraced(data: Any, table: Mapping[int, int]) -> Any:
    """`data`, with the id of each record changed in place as `table` says."""
    if table:
        retrace(data, lambda old: table.get(old, old))
    return data


class Retraced(Transform, TakesLists):
    """Puts the ids of the user's steps into the records that `steps`, which run as they are, have left."""

    users_steps = ()

    def __init__(self, steps: Sequence[object], user_ids: Sequence[Sequence[int]]) -> None:
        self.steps, self.user_ids = tuple(steps), tuple(user_ids)
        self._table: tuple[int, dict[int, int]] = (0, {})

    def __call__(self, data: Any) -> Any:
        if self._table[0] != id(self):  # each copy has other ids
            pairs = [pair for own in zip(self.steps, self.user_ids) for pair in id_table(*own).items()]
            self._table = id(self), dict(pairs)
        return retraced(data, self._table[1])


def invertible_names(chain: object) -> set[str]:
    """The class names of the invertible transforms in `chain`."""
    return {type(part).__name__ for part in reachable(chain) if isinstance(part, InvertibleTransform)}


def for_any_copy(data: Any, names: set[str], own_ids: Mapping[int, int]) -> Any:
    """A copy of `data` in which every step that has one of `names` takes a record of its class for its own.

    `own_ids` leads from the ids of the user's steps to those of our copies. Any other id becomes MONAI's wildcard.
    """
    if isinstance(data, MetaTensor):
        data = with_metadata_of(data, data.as_tensor())
        for record in data.applied_operations:
            if isinstance(record, dict) and record.get(TraceKeys.CLASS_NAME) in names:
                retrace(record, lambda old: own_ids.get(old, TraceKeys.NONE))
        return data
    if type(data) is dict:
        return {key: for_any_copy(value, names, own_ids) for key, value in data.items()}
    return type(data)(for_any_copy(item, names, own_ids) for item in data) if type(data) in (list, tuple) else data
