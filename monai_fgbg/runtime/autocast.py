"""Keeping a caller's `torch.autocast` away from MONAI's steps and ours.

In half precision, the grid of a warp is off by a good part of a voxel. A step of the user's may run a network, so it
gets the caller's setting back.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from monai.transforms import Compose, LazyTrait

from ..transforms.compose import InOrder, with_steps
from .introspection import is_users_code

_DEVICES = ("cpu", "cuda")
_suspended: ContextVar[tuple[str, ...]] = ContextVar("monai_fgbg_suspended_autocast", default=())
_NO_CHANGE = nullcontext()


def without_autocast() -> AbstractContextManager[None]:
    """A context in which autocast is off on the CPU and on CUDA."""
    devices = tuple(filter(torch.is_autocast_enabled, _DEVICES))
    return _switched(devices, False) if devices else _NO_CHANGE


def with_autocast_in_users_steps(chain: Compose) -> Compose:
    """`chain`, or a copy in which the user's steps, at any depth, get the autocast that `without_autocast` turned off.

    Those that can be lazy are spatial steps, so they stay without it.
    """
    if not _suspended.get():
        return chain
    changed: Any = with_steps(chain, [*map(_with_autocast_if_users, chain.transforms)])
    changed.get_transform_info = chain.get_transform_info  # an inverse looks for the id of `chain` in the trace
    return changed


def _with_autocast_if_users(step: Any) -> Any:
    if isinstance(step, InOrder) or not is_users_code(step):  # a chain of ours does this when it is called
        return step
    if isinstance(step, Compose):
        return with_autocast_in_users_steps(step)
    return step if isinstance(step, LazyTrait) else _WithAutocast(step)


class _WithAutocast:
    """Calls `step` under the autocast that `without_autocast` turned off."""

    def __init__(self, step: Any) -> None:
        self.step = step

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.step)  # `Compose` tells by `isinstance` how to call a step

    def __repr__(self) -> str:
        return repr(self.step)  # `Compose` names the step that has failed

    def __call__(self, *data: Any) -> Any:
        with _switched(_suspended.get(), True):
            return self.step(*data)


@contextmanager
def _switched(devices: tuple[str, ...], enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_suspended.reset, _suspended.set(() if enabled else devices))
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=enabled))  # it keeps the caller's dtype
        yield
