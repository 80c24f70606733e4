"""The state that MONAI's two-step protocol needs. A call that draws and cuts in one step never reads it."""

from __future__ import annotations

import threading
from typing import Any


class Latest:
    """What `randomize` left for a later call with ``randomize=False``. A thread sees its own, if it has any."""

    def __init__(self, value: Any) -> None:
        self._of_any_thread = value
        self._thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Latest, (self.get(),)

    def get(self) -> Any:
        return getattr(self._thread, "value", self._of_any_thread)

    def set(self, value: Any) -> None:
        self._of_any_thread = self._thread.value = value


def has_own_randomize(transform: Any) -> bool:
    """Whether a user's code has replaced `randomize`, which then decides the centers."""
    return not str(getattr(transform.randomize, "__module__", "")).startswith("monai_fgbg.")
