"""nnU-Net's worker processes, with our stand-ins in them.

nnU-Net spawns each worker, which then spends seconds on importing torch, and would spend more on MONAI. On Linux we
have one server do the importing, and fork the workers from that. It is as clean a parent: it has no GPU and no threads.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from multiprocessing.context import SpawnContext
from typing import Any

from .._core.warnings import FgBgWarning
from .overrides import replaced
from .stand_ins import STAND_INS, standing_in

_HAS_SERVER = sys.platform == "linux"
_Base: Any = multiprocessing.get_context("forkserver" if _HAS_SERVER else "spawn").Process  # type: ignore[attr-defined]


class _Worker(_Base):
    """A process that runs with our stand-ins for its `stages`."""

    stages: Collection[str]

    def run(self) -> None:
        usual = warnings.formatwarning
        warnings.formatwarning = lambda message, category, *place, **named: (
            f"warning: {message}\n" if category is FgBgWarning else usual(message, category, *place, **named)
        )
        with standing_in(self.stages):
            super().run()


class _Context(SpawnContext):
    """Takes the place of the "spawn" context, and makes such processes."""

    def __init__(self, stages: Collection[str]) -> None:
        self._stages = stages

    def Process(self, *given: Any, **named: Any) -> _Worker:  # type: ignore[override]
        worker = _Worker(*given, **named)
        worker.stages = self._stages
        return worker


def start_server() -> None:
    """Have the server begin its imports, beside those of this process. It ends when this process does."""
    if not _HAS_SERVER:
        return
    modules = {path.partition(":")[0] for row in STAND_INS for path in row.relies_on}
    multiprocessing.set_forkserver_preload(["monai_fgbg.cli", __name__, *sorted(modules)])
    # It must find the packages that this process finds, and asking whether there is a GPU must not start CUDA in it.
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        importlib.import_module("multiprocessing.forkserver").ensure_running()
    finally:
        for name in settings:
            os.environ.pop(name)
        os.environ.update(before)


@contextmanager
def workers_standing_in(stages: Collection[str]) -> Iterator[None]:
    """A context in which the processes that nnU-Net spawns have our stand-ins for these `stages`."""
    start_server()
    usual = multiprocessing.get_context

    def get_context(method: str | None = None) -> Any:
        return _Context(stages) if method == "spawn" else usual(method)

    with replaced(multiprocessing, "get_context", get_context):
        yield
