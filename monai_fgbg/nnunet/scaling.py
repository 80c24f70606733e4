"""Whether steps that run as they are would be faster in nnU-Net's processes, because they hold the GIL."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core.threads import disable_helper_threads
from .frontend import Stage
from .patches import BatchStep, Patches, Random
from .worker import BatchMaker

_TRIAL_SECONDS, _MARGIN = 1.0, 1.25


class Load(NamedTuple):
    """How many `cores` the threads kept busy with a job, and the CPU `seconds` of one call."""

    cores: float
    seconds: float


def load_of(job: Callable[[], Any], threads: int, seconds: float) -> Load:
    """Repeat `job` on so many `threads`. Cores are counted only while all of those have work."""

    def repeat() -> tuple[int, float]:
        calls, start = 0, time.thread_time()
        while not calls or time.perf_counter() < began + seconds:
            job()
            calls += 1
        return calls, time.thread_time() - start

    with ThreadPoolExecutor(threads, "monai_fgbg trial", disable_helper_threads) as pool:
        began, used = time.perf_counter(), time.process_time()
        running = [pool.submit(repeat) for _ in range(threads)]
        time.sleep(max(began + seconds - time.perf_counter(), 0))
        cores = (time.process_time() - used) / (time.perf_counter() - began)
        calls, taken = map(sum, zip(*(own.result() for own in running)))
    return Load(cores, taken / calls)


def why_slower(worker: BatchMaker, theirs: Any, threads: int, processes: int) -> str | None:
    """None unless `worker` would take longer for a batch than nnU-Net's loader `theirs` in its `processes`.

    Our folded steps are faster and release the GIL, so only the others are tried.
    """
    opaque = [stage for stage in worker.chain.stages if stage.op is stage.original]
    if not opaque or processes < 2:
        return None
    mine = load_of(partial(_run_again, _inputs_of(worker, opaque)), threads, _TRIAL_SECONDS)
    # The machine may be shared or have a quota. A hash shows what it gives to work that needs no GIL.
    cores = load_of(partial(hashlib.sha256, bytes(1 << 22)), processes, _TRIAL_SECONDS / 4).cores
    if mine.cores * _MARGIN >= cores:
        return None
    seconds = load_of(theirs.generate_train_batch, 1, 2 * _TRIAL_SECONDS).seconds
    if (ratio := (mine.seconds / mine.cores) / (max(seconds, mine.seconds) / cores)) < _MARGIN:
        return None
    names = ", ".join(
        dict.fromkeys(type(getattr(own, "transform", own)).__name__ for stage in opaque for own in stage.original.steps)
    )
    return (
        f"the steps that run as they are ({names}) keep only {mine.cores:.1f} of {cores:.0f} cores busy on threads, so "
        f"a batch would take {ratio:.1f} times as long. Steps that spend their time in NumPy or torch use more cores"
    )


def _inputs_of(worker: BatchMaker, opaque: list[Stage]) -> list[tuple[BatchStep, Patches]]:
    inputs = []

    def recording(op: BatchStep, patches: Patches, random: Random) -> Patches:
        inputs.append((op, _cloned(patches)))
        return op(patches, random)

    stages = [own._replace(op=partial(recording, own.op)) if own in opaque else own for own in worker.chain.stages]
    replace(worker, chain=worker.chain._replace(stages=stages))((0,), None)
    return inputs


def _run_again(inputs: list[tuple[BatchStep, Patches]]) -> None:
    random = np.random.default_rng()
    for op, patches in inputs:
        op(_cloned(patches), random)


def _cloned(patches: Patches) -> Patches:
    labels = [own.clone() for own in patches.labels] if isinstance(patches.labels, list) else patches.labels.clone()
    return Patches(patches.images.clone(), labels, patches.extras)
