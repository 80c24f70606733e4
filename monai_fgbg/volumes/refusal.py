"""Makes code that takes a `Volume` for an array fail with advice, where it would be cryptic or silently wrong."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from monai.transforms import CastToType, EnsureType, ToNumpy, ToTensor, TraceableTransform

from .._core.arrays import torch_dtype
from .._core.interop import intercept
from .._core.warnings import warn_once

_NOT_AN_ARRAY = (
    "A Volume is a handle with no voxels in memory, and only the indexers and croppers of monai_fgbg can read it. "
    "Move this transform after the crop, or before ToVolumed (loading with LoadImaged), or call Volume.load()."
)


class _AdvisingType(type):
    """Adds the way out to the name of a class, since MONAI's errors print only the type of what they refuse."""

    def __str__(cls) -> str:  # MONAI's converters raise "Unsupported output type: {type}"
        return f"{cls.__name__}. {_NOT_AN_ARRAY}"


class NotAnArray(metaclass=_AdvisingType):
    """The base of `Volume`, which makes each use as an array raise an error with the way out."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Volume has no attribute {name!r}. {_NOT_AN_ARRAY}")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (int, float, np.number)):  # ``label == 1`` must not pass as False
            self._refuse()
        return self is other

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return True

    __array__ = __getitem__ = __setitem__ = __len__ = __neg__ = __abs__ = __invert__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __pow__ = __and__ = __or__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


@cache
def guard_monai_transforms() -> None:
    """Some of MONAI's transforms hand an unknown object on as it is. Once a user has made a Volume, they do not.

    No attribute of the Volume can stop them: `Orientation` reads only its shape, and the converters read nothing.
    """
    # Every spatial transform records itself through this method.
    intercept(TraceableTransform, "track_transform_meta", NotAnArray, NotAnArray._refuse)
    for converter in (EnsureType, ToTensor, ToNumpy, CastToType):
        intercept(converter, "__call__", NotAnArray, _converted)


def is_guarding() -> bool:
    """Whether `guard_monai_transforms` has been called in this process."""
    return bool(guard_monai_transforms.cache_info().currsize)


def _converted(convert: Callable[..., Any], converter: Any, volume: Any, dtype: Any = None) -> Any:
    """What a type converter of MONAI's makes of a Volume: one of the new dtype, or else the converted voxels."""
    wanted, device = converter.dtype if dtype is None else dtype, getattr(converter, "device", None)
    is_tensor = getattr(converter, "data_type", "numpy" if isinstance(converter, ToNumpy) else "tensor") == "tensor"
    stays = device is None or torch.device(device) in (volume.device, torch.device(volume.device.type))
    if is_tensor and stays and (cast := volume if wanted is None else volume._cast(torch_dtype(wanted))) is not None:
        return cast
    cost = f"{type(converter).__name__} loads all of {volume!r} to convert it."
    warn_once(converter, "volume", f"{cost} Move it after the crop, so that only patches are read.")
    return convert(converter, volume.load(), *([] if dtype is None else [dtype]))
