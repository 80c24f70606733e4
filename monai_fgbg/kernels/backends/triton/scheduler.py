"""Sorting the tasks of a batch into waves. The tasks of a wave are alike and independent, and share one launch."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from ...tasks import Task, inputs_of


def schedule_waves(tasks: Sequence[Task], kinds: Sequence[Hashable], may_depend: bool) -> list[list[int]]:
    """The positions of `tasks` by wave. The longest chain leads, and shorter ones join it where their kind is due."""
    if not may_depend:
        return [[at for at, own in enumerate(kinds) if own == kind] for kind in dict.fromkeys(kinds)]
    followers = _followers(tasks)
    waiting, remaining = [0] * len(tasks), [0] * len(tasks)
    for at in reversed(range(len(tasks))):
        for later in followers[at]:
            waiting[later] += 1
            remaining[at] = max(remaining[at], remaining[later] + 1)
    ready, waves = [at for at, count in enumerate(waiting) if not count], []
    while ready:
        kind = kinds[max(ready, key=remaining.__getitem__)]
        waves.append([at for at in ready if kinds[at] == kind])
        ready = [at for at in ready if kinds[at] != kind]
        for later in (later for at in waves[-1] for later in followers[at]):
            waiting[later] -= 1
            if not waiting[later]:
                ready.append(later)
    return waves


def _followers(tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, the later ones that use what it writes or write what it uses."""
    uses = [(*_span(task.out), at, True) for at, task in enumerate(tasks)]
    uses += [(*_span(each), at, False) for at, task in enumerate(tasks) for each in inputs_of(task)]
    by_region: dict[int, list[tuple[int, bool]]] = defaultdict(list)
    region = end = -1
    for start, stop, at, writes in sorted(uses):
        region, end = (region, max(end, stop)) if start < end else (start, stop)
        by_region[region].append((at, writes))
    followers: list[set[int]] = [set() for _ in tasks]
    for own in by_region.values():
        writer: list[int] = []
        readers: list[int] = []
        for at, writes in sorted(own):
            for earlier in (*writer, *readers) if writes else writer:
                if earlier != at:
                    followers[earlier].add(at)
            if writes:
                writer, readers = [at], []
            else:
                readers.append(at)
    return followers


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start, steps = tensor.data_ptr(), tensor.stride()
    items = sum(map(operator.mul, tensor.shape, steps)) - sum(steps)
    return start, start + (items + 1) * tensor.itemsize
