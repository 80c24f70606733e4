"""Tasks for a GPU are collected until all patches have asked for theirs, and then run in a few launches."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from ...tasks import Derive, Numbers, Task
from ...transfers import Download
from .launch_table import launch, on_one_device, variant_of
from .scheduler import schedule_waves
from .validation import is_validated

Check = Callable[[np.ndarray], None]  # raises if the numbers show bad input


class DeferredCheck(NamedTuple):
    """Checks of input whose numbers are still on their way from a GPU."""

    numbers: Download
    checks: Sequence[tuple[int, Check]]  # each with its count of rows

    def settle(self) -> None:
        for rows, (_, check) in zip(self.numbers.result().split([count for count, _ in self.checks]), self.checks):
            check(rows.numpy())


class _Queue(NamedTuple):
    """The tasks that wait for one device, and the checks that wait for their results."""

    submissions: list[list[Task]]  # no task needs another of its own list
    checks: list[tuple[torch.Tensor, Check]]


_queues: ContextVar[dict[torch.device, _Queue] | None] = ContextVar("monai_fgbg_queues", default=None)
# If this is set, nobody waits for a check.
deferred_checks: ContextVar[list[DeferredCheck] | None] = ContextVar("monai_fgbg_checks", default=None)


@contextmanager
def batched() -> Iterator[dict[torch.device, _Queue]]:
    """A context at whose end all tasks run that were submitted inside.

    Until then, only other tasks may use their results.
    """
    if (queues := _queues.get()) is not None:
        yield queues
        return
    token = _queues.set(queues := defaultdict(lambda: _Queue([], [])))
    try:
        yield queues
    finally:
        _queues.reset(token)
    for device, queue in queues.items():
        with torch.cuda.device(device):
            _run(queue, device)


def submit(tasks: Sequence[Task]) -> None:
    """Have `tasks` run at the end of the enclosing `batched`, or at once if there is none."""
    with batched() as queues:
        for device, own in itertools.groupby(tasks, attrgetter("out.device")):
            queues[device].submissions.append([task for task in own if task.out.numel()])


def check_when_ready(numbers: Numbers, check: Check) -> None:
    """Call `check` with `numbers`: now if they are on the host, and else once they have arrived from their GPU."""
    if isinstance(numbers, np.ndarray):
        check(numbers)
        return
    with batched() as queues:
        queues[numbers.device].checks.append((numbers, check))


def _run(queue: _Queue, device: torch.device) -> None:
    tasks = on_one_device(list(itertools.chain(*queue.submissions)), device)
    variants = list(map(variant_of, tasks))
    kinds = [task.formula if isinstance(task, Derive) else variant for task, variant in zip(tasks, variants)]
    proven = {variant for variant in set(variants) if variant and is_validated(variant, device)}
    waves = [
        (variants[wave[0]], [tasks[at] for at in wave])
        for wave in schedule_waves(tasks, kinds, len(queue.submissions) > 1)
    ]
    launch([(variant if variant in proven else None, wave) for variant, wave in waves], device)
    if queue.checks:
        numbers = Download(torch.cat([own for own, _ in queue.checks]))
        check = DeferredCheck(numbers, [(len(own), check) for own, check in queue.checks])
        if (checks := deferred_checks.get()) is None:
            check.settle()
        else:
            checks.append(check)
