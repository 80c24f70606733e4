"""Keeping a caller's `torch.autocast` away from MONAI's steps and ours.

In half precision, the grid of a warp is off by a good part of a voxel. A step of the user's may run a network, so it
gets the caller's setting back.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar

import torch

from .introspection import is_users_code

_DEVICES = ("cpu", "cuda")
_suspended: ContextVar[tuple[str, ...]] = ContextVar("monai_fgbg_suspended_autocast", default=())
_NO_CHANGE = nullcontext()


def without_autocast() -> AbstractContextManager[None]:
    """A context in which autocast is off, except inside `autocast_for`."""
    devices = tuple(filter(torch.is_autocast_enabled, _DEVICES))
    return _switched(devices, False) if devices else _NO_CHANGE


def is_autocast_suspended() -> bool:
    """Whether `without_autocast` has turned it off for a device."""
    return bool(_suspended.get())


def autocast_for(step: object) -> AbstractContextManager[None]:
    """The context in which to run `step`: if it is the user's code, autocast is as it was before `without_autocast`."""
    return _switched(devices, True) if (devices := _suspended.get()) and is_users_code(step) else _NO_CHANGE


@contextmanager
def _switched(devices: tuple[str, ...], enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_suspended.reset, _suspended.set(() if enabled else devices))
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=enabled))  # it keeps the caller's dtype
        yield
