"""Timing contenders in turn, and the rows of the result table."""

from __future__ import annotations

import ctypes
import gc
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.data import get_track_meta, set_track_meta

Job = Callable[[], Any]

ROUNDS = 7
SECONDS_PER_TURN = 0.15


@dataclass
class Row:
    """`ratio` is the peer's figure over ours, so that above 1 we are ahead."""

    work: str
    peer: str
    theirs: float
    ours: float
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours if self.ours else float("inf")

    def __str__(self) -> str:
        figures = [f"{_figure(value)} {self.unit}" for value in (self.ours, self.theirs)]
        return f"| {self.work} | {figures[0]} | {self.peer} | {figures[1]} | {_figure(self.ratio)} |"


HEADER = "| work | ours | peer | theirs | theirs / ours |\n|---|--:|---|--:|--:|"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def milliseconds(*jobs: Job, rounds: int = ROUNDS) -> list[float]:
    """The median time of each job. They take turns, so that drift in the machine hits all alike."""
    for job in jobs:
        job()
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, own in zip(jobs, times):
            deadline = time.perf_counter() + SECONDS_PER_TURN
            while (start := time.perf_counter()) < deadline:
                job()
                own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in times]


def race(work: str, ours: Job, *peers: tuple[str, Job], rounds: int = ROUNDS) -> list[Row]:
    """A row for each peer, given as its name and its job."""
    mine, *others = milliseconds(ours, *(job for _, job in peers), rounds=rounds)
    return [Row(work, name, theirs, mine) for (name, _), theirs in zip(peers, others)]


def peak_megabytes(job: Job) -> float:
    """The most that Python and NumPy hold during `job`, with its result. Mapped files and torch are not traced."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def resident_megabytes(job: Job) -> float:
    """How far `job` raises the resident memory of this process at its peak. This needs Linux."""

    def status(name: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024 / 1e6

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that the process has kept would hide a part of the peak
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    job()
    return status("VmHWM") - before


def cost_of(job: Job, clock: Job) -> tuple[float, float]:
    """The milliseconds and the peak megabytes of one call."""
    marks: list[float] = []
    memory = resident_megabytes(lambda: marks.extend([clock(), (job(), clock())[1]]))
    return 1000 * (marks[1] - marks[0]), memory


def costs(work: str, ours: Job, peer: str, theirs: Job, clock: Job = time.perf_counter) -> list[Row]:
    """The time and the peak memory, beside a peer that takes so long that it runs only once."""
    ours()
    mine, others = sorted(cost_of(ours, clock) for _ in range(3))[1], cost_of(theirs, clock)
    return [Row(work, peer, others[0], mine[0]), Row(f"{work}, peak memory", peer, others[1], mine[1], "MB")]


@contextmanager
def metadata(tracked: bool) -> Iterator[None]:
    before = get_track_meta()
    set_track_meta(tracked)
    try:
        yield
    finally:
        set_track_meta(before)


def skipped(what: str, why: object) -> None:
    print(f"skipped {what}: {why}", file=sys.stderr)
