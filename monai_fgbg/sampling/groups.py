"""Choosing a group of candidates for each patch, and then a voxel of that group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..index.segments import FEW
from .candidates import Candidates
from .controls import Controls
from .placement import ANYWHERE


def choose_groups(
    random: np.random.RandomState, shares: Sequence[float], uniform_share: float, count: int, exact: bool
) -> np.ndarray:
    """A group for each of `count` patches. ANYWHERE gets `uniform_share`, and `shares` divide the rest."""
    if uniform_share >= 1:
        return np.full(count, ANYWHERE)
    running = _running_shares(tuple(shares), uniform_share)
    if exact:
        # Evenly spaced quantiles from a random start give each group its share, rounded up or down without bias.
        quantiles = np.minimum((random.permutation(count) + random.random_sample()) / count, math.nextafter(1, 0))
    else:
        quantiles = random.random_sample(count)
    groups = running.searchsorted(quantiles, "right")
    if uniform_share:
        groups[groups == len(shares)] = ANYWHERE
    return groups


@lru_cache(maxsize=1024)
def _running_shares(shares: tuple[float, ...], uniform_share: float) -> np.ndarray:
    running = np.array(shares, np.float64)
    running = (running / running.sum()).cumsum()
    return running / (running[-1] / (1 - uniform_share))


def draw_in_groups(random: np.random.RandomState, candidates: Sequence[Candidates], groups: np.ndarray) -> Any:
    """A flat position from the group of each patch."""
    listed = groups.tolist()
    counts = [1 if group == ANYWHERE else candidates[group].count for group in listed]
    # Both forms draw the same numbers; the batched one has a start-up cost.
    draw = partial(random.randint, dtype=np.int64)  # the default has 32 bits on Windows
    return look_up(candidates, listed, draw(counts) if len(counts) > FEW else [int(draw(count)) for count in counts])


def look_up(candidates: Sequence[Candidates], groups: Any, ranks: Any) -> Any:
    """The flat position that each of `ranks` has in its group."""
    if len(ranks) <= FEW:  # array operations would cost more than they save
        return [ANYWHERE if group == ANYWHERE else candidates[group].at(rank) for group, rank in zip(groups, ranks)]
    positions, chosen = np.array(ranks, np.int64), np.asarray(groups)
    for group in np.unique(chosen).tolist():
        where = (chosen == group).nonzero()[0]
        positions[where] = ANYWHERE if group == ANYWHERE else candidates[group].take(positions[where])
    return positions


def refuse_unless_uniform(problem: str, controls: Controls) -> None:
    """Raise a ValueError for a case that has no candidates, unless `controls` allow patches anywhere."""
    if controls.on_empty != "uniform":
        raise ValueError(f"{problem} or pass on_empty='uniform' to the cropper to place such patches anywhere.")
