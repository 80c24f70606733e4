"""The parts of `PatchLoader.summary`."""

from __future__ import annotations

import itertools
import textwrap
import time
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from .._core.names import root_cause
from .._core.startup import STARTUP, starting_up
from ..compiler.staged import StagedChain
from .prepared import PreparedCases
from .preview import class_shares

COUNTED_PATCHES, _MOST_SECONDS = 128, 2.0
_LISTED_CLASSES, _WIDTH = 8, 100


def chain_lines(chain: StagedChain, prepared: PreparedCases) -> list[str]:
    """What has become of each step, and where the cases are."""
    source = prepared.source
    is_slow = source.is_cached_slowly and prepared.uses_cache_of_dataset
    report = chain.report(not prepared.keeps_none, source.cached_steps if is_slow else ())
    if source.is_opaque:
        fetching = f"{type(source.dataset).__name__} makes each of its {len(source.cases):,} items in its own way"
        lines = [f"{fetching}, on one thread, so the loader cannot speed that up."]
        return [*lines, *[str(report)] * bool(report.lines), *[str(prepared)] * (not prepared.keeps_none)]
    advice = (
        "The dataset has filled its cache at MONAI's speed, and we ran its steps again to check the cases. "
        "Write accelerate for its Compose, so that we fill it."
    )
    return [str(report), "", str(prepared), *[advice] * (is_slow and bool(source.cached_steps))]


def gpu_advice(chain: StagedChain, fault: str | None) -> list[str]:
    """Why the batches are not made on the GPU, or what slows that down."""
    way_out = "draws on the host and sends its noise, which accelerate(chain, fast_noise=True) spares."
    return [fault] if fault is not None else [f"{name} {way_out}" for name in chain.slow_noise]


def preparation_lines(chain: StagedChain, prepared: PreparedCases, start: float) -> list[str]:
    """The seconds that the loader took to `start`, and the time of each step of the front."""
    if not chain.front_seconds:
        return []
    apart = ", after the dataset had filled its cache" if prepared.uses_cache_of_dataset else ""
    return [
        f"The loader took {start:.3f} s to start{apart}.",
        "In preparing cases, all threads together have so far spent:",
        *time_table(chain.front_seconds, chain.stage_names),
    ]


class Waits:
    """How long the caller has waited. A wait goes to the steps in proportion to their time in that batch."""

    def __init__(self) -> None:
        self.batches, self.elapsed, self.seconds = 0, 0.0, Counter[str]()
        self.latest_work = deque[float](maxlen=32)  # the seconds that a thread has spent on each batch

    def add(self, work: Mapping[str, float], waited: float) -> None:
        self.batches, self.elapsed = self.batches + 1, self.elapsed + waited
        self.latest_work.append(total := sum(work.values()))
        self.seconds.update({step: waited * seconds / total for step, seconds in work.items()})

    def lines(self, threads: int, names: Mapping[str, str]) -> list[str]:
        if not self.batches:
            return []
        startup = self.seconds[STARTUP]
        waited = sum(self.seconds.values()) - startup
        share = waited / max(self.elapsed - startup, 1e-9)
        title = (
            f"The caller waited {waited:.3f} s for {self.batches:,} batches from {threads} thread{'s' * (threads > 1)}"
        )
        return [f"{title}, which is {share:.1%} of its loop:", *time_table(self.seconds, names)]


def time_table(seconds: Mapping[str, float], names: Mapping[str, str]) -> list[str]:
    """The steps under the `names` of the report, the slowest first. Start-up stands apart."""
    steps = Counter({names.get(step, step): own for step, own in seconds.items() if step != STARTUP})
    return [f"{own:10.3f} s  {step}" for step, own in steps.most_common()]


def startup_lines() -> list[str]:
    """The time of loading and compiling kernels, which a dataset may have spent before the loader was made."""
    seconds = starting_up.seconds()
    line = f"This process has spent {seconds:.3f} s on loading and compiling kernels, which the tables leave out."
    return [line] * (seconds >= 0.001)


def class_lines(batches: Iterable[Sequence[Any]], label_keys: Collection[Hashable]) -> list[str]:
    """The share of patches that hold each class, from as many of the `batches` as take a moment."""
    counts, total, deadline = Counter[tuple[str, int]](), 0, None
    try:
        for samples in batches:
            if (own := class_shares(samples, label_keys)) is None:
                return []
            counts, total = counts + own, total + len(samples)
            deadline = deadline or time.perf_counter() + _MOST_SECONDS
            if total >= COUNTED_PATCHES or time.perf_counter() > deadline:
                break
    except RuntimeError as error:  # the rest of the summary helps to find the cause
        return [f"The classes of the patches are not known, because a batch failed: {root_cause(error)}"]
    if len(counts) <= _LISTED_CLASSES:
        shares = ", ".join(f"{kind} {at} in {count / total:.0%}" for (kind, at), count in sorted(counts.items()))
        return [f"Of the next {total:,} patches, the label has {shares}."] if counts else []
    lines = [f"The share of the next {total:,} patches that hold each {min(counts)[0]}, for those that occur:"]
    by_share = sorted(counts, key=lambda each: (-_tenths(counts[each], total), each))
    for tenths, classes in itertools.groupby(by_share, lambda each: _tenths(counts[each], total)):
        heading, numbers = f"{10 * tenths:5} to {10 * tenths + 10:3}%  ", ", ".join(str(at) for _, at in classes)
        lines += textwrap.wrap(numbers, _WIDTH, initial_indent=heading, subsequent_indent=" " * len(heading))
    return lines


def _tenths(count: int, total: int) -> int:
    return min(10 * count // total, 9)
