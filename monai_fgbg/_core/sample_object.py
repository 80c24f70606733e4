"""The base of our immutable objects that travel in sample dictionaries, caches and worker queues."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from .interop import collate_as_list

Self = TypeVar("Self", bound="SampleObject")


class NewerFormatError(ValueError):
    """What was stored is from a later release, and must be left alone."""


class SampleObject:
    """An immutable value with a versioned stored form.

    It is a plain class on purpose. Caches and `EnsureTyped` strip ndarray and Tensor subclasses, `CacheDataset`
    rebuilds a Sequence, and `decollate_batch` takes apart whatever has ``__iter__``.
    """

    __slots__ = ()
    _FORMAT_VERSION: ClassVar[int]

    def __init_subclass__(cls) -> None:
        # PersistentDataset loads with weights_only, and would recompute at every access for an unknown class.
        torch.serialization.add_safe_globals([cls])
        ForkingPickler.register(cls, _reduce_for_process)

    def _state(self) -> dict[str, Any]:
        """The stored form: plain values, with arrays only at the top level."""
        raise NotImplementedError

    def _restore(self, state: dict[str, Any]) -> None:
        """Check `state`, whose arrays may be NumPy's or torch's, and take it on."""
        raise NotImplementedError

    def _pickled_state(self) -> dict[str, Any]:
        return stored_state(self)

    def _assign(self: Self, **fields: Any) -> Self:
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable; cannot set {name!r}.")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable; cannot delete {name!r}.")

    def __copy__(self: Self) -> Self:
        return self

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # weights_only admits tensors but not ndarrays.
        return {
            name: torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
            for name, value in self._pickled_state().items()
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        name = type(self).__name__
        version = state.get("version") if isinstance(state, dict) else None
        if isinstance(version, int) and version > self._FORMAT_VERSION:
            raise NewerFormatError(
                f"This {name} was stored in format {version}, and this release reads up to format "
                f"{self._FORMAT_VERSION}. Upgrade monai_fgbg, or use another cache folder."
            )
        try:
            if not isinstance(version, int) or version < 1:
                raise ValueError("it has no format version")
            self._restore(state)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise damage_error(type(self), error) from error


def damage_error(kind: type, cause: object) -> ValueError:
    """The error for a stored object of the class `kind` that cannot be read, with the way out."""
    return ValueError(f"A stored {kind.__name__} is damaged ({cause}). Delete the cache file to rebuild it.")


def stored_state(value: SampleObject) -> dict[str, Any]:
    """The state of `value` with its format version."""
    return {"version": value._FORMAT_VERSION, **value._state()}


def from_state(cls: type[Self], state: dict[str, Any]) -> Self:
    """The inverse of `stored_state`."""
    value = object.__new__(cls)
    value.__setstate__(state)
    return value


def _reduce_for_process(value: SampleObject) -> tuple[Any, ...]:
    # Between processes each tensor costs a shared-memory file descriptor; ndarrays go as bytes.
    return from_state, (type(value), value._pickled_state())


collate_as_list(SampleObject)
