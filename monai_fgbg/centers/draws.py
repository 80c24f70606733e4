"""Drawing voxels. With no controls, each draw uses the random state exactly as MONAI's does."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import numpy as np

from .._checks import weights
from .._naming import describe
from ..grid import Shape, Source
from ..index.segments import FEW
from ..index.weights import WeightIndex
from .candidates import Candidates
from .controls import Controls
from .placement import ANYWHERE

POSITIVE, NEGATIVE = 0, 1


def choose_groups(
    random: np.random.RandomState, shares: Sequence[float], uniform_share: float, count: int, exact: bool
) -> np.ndarray:
    """A group for each of `count` patches. ANYWHERE gets `uniform_share`, and `shares` divide the rest."""
    if uniform_share >= 1:
        return np.full(count, ANYWHERE)
    running = np.array(shares, np.float64)
    running = (running / running.sum()).cumsum()
    running /= running[-1] / (1 - uniform_share)
    if exact:
        # Evenly spaced quantiles from a random start give each group its share, rounded up or down without bias.
        quantiles = np.minimum((random.permutation(count) + random.random_sample()) / count, math.nextafter(1, 0))
    else:
        quantiles = random.random_sample(count)
    groups = running.searchsorted(quantiles, "right")
    if uniform_share:
        groups[groups == len(shares)] = ANYWHERE
    return groups


def draw_in_groups(random: np.random.RandomState, candidates: Sequence[Candidates], groups: np.ndarray) -> np.ndarray:
    """A flat position from the group of each patch."""
    listed = groups.tolist()
    counts = [1 if group == ANYWHERE else candidates[group].count for group in listed]
    # Both forms draw the same numbers; the batched one has a start-up cost.
    ranks = random.randint(counts).tolist() if len(counts) > FEW else list(map(random.randint, counts))
    return _look_up(candidates, listed, ranks)


def pos_neg_shares(
    foreground: int, background: int, pos_ratio: float, uniform_share: float, controls: Controls
) -> tuple[float, float]:
    """`pos_ratio` and `uniform_share` for a case with these numbers of candidates."""
    if (foreground and background) or uniform_share >= 1:
        return pos_ratio, uniform_share
    if not (foreground or background):
        _refuse_unless_uniform(
            f"No sampling location available: the {describe('label')} has no foreground, and no background either. "
            "Background counts only where the image exceeds image_threshold and the label is not ignored, so lower "
            "image_threshold, leave the image out,",
            controls,
        )
        return pos_ratio, 1.0
    pos_ratio = 1 if foreground else 0
    warnings.warn(
        f"Num foregrounds {foreground}, Num backgrounds {background} in the {describe('label')}, unable to generate "
        f"class balanced samples, setting `pos_ratio` to {pos_ratio}. Check the label and image_threshold.",
        stacklevel=4,
    )
    return pos_ratio, uniform_share


def draw_pos_neg(
    random: np.random.RandomState,
    candidates: Sequence[Candidates],
    pos_ratio: float,
    uniform_share: float,
    count: int,
    controls: Controls,
) -> np.ndarray:
    """Flat positions from foreground and background `candidates`."""
    sizes = [group.count for group in candidates]
    pos_ratio, uniform_share = pos_neg_shares(sizes[POSITIVE], sizes[NEGATIVE], pos_ratio, uniform_share, controls)
    if uniform_share or controls.exact_ratio:
        groups = choose_groups(random, (pos_ratio, 1 - pos_ratio), uniform_share, count, controls.exact_ratio)
        return draw_in_groups(random, candidates, groups)
    chosen, ranks = [], []
    fraction, below = random.random_sample, random.randint
    for _ in range(count):  # MONAI alternates the two kinds of draw, so these cannot be batched
        group = POSITIVE if fraction() < pos_ratio else NEGATIVE
        chosen.append(group)
        ranks.append(below(sizes[group]))
    return _look_up(candidates, chosen, ranks)


def draw_classes(
    random: np.random.RandomState,
    candidates: Sequence[Candidates],
    ratios: Sequence[float] | None,
    count: int,
    warn: bool,
    controls: Controls,
) -> np.ndarray:
    """Flat positions from one group of `candidates` per class."""
    stated = [1.0] * len(candidates) if ratios is None else weights(ratios, "ratios")
    if len(stated) != len(candidates):
        raise ValueError(f"There are {len(stated)} ratios, but the {describe('label')} has {len(candidates)} classes.")
    uniform_share = controls.uniform_share(sum(stated))  # absent classes pass their share to the other classes
    shares = [share if group.count else 0.0 for share, group in zip(stated, candidates)]

    def absent() -> list[int]:
        return [number for number, share in enumerate(stated) if share != shares[number]]

    if uniform_share < 1 and not any(shares):
        _refuse_unless_uniform(
            f"The {describe('label')} has no voxel of any class with a ratio above zero (classes {absent()}). "
            "Give a ratio to a class that it has, check image_threshold,",
            controls,
        )
        uniform_share = 1.0
    elif warn and shares != stated:
        warnings.warn(
            f"no available indices of class {', '.join(map(str, absent()))} to crop in the {describe('label')}, "
            "setting the crop ratio of this class to zero. Pass warn=False if that is expected.",
            stacklevel=4,
        )
    return draw_in_groups(random, candidates, choose_groups(random, shares, uniform_share, count, controls.exact_ratio))


def draw_weighted(
    random: np.random.RandomState, weight_map: Source, size: Shape, shape: Shape, count: int, controls: Controls
) -> np.ndarray:
    """Flat positions in proportion to `weight_map`."""
    # Like MONAI's, the region leaves out the last center at which a patch fits on each axis.
    region = tuple(
        slice(0, length)
        if controls.keep_center
        else slice(patch // 2, length - patch + patch // 2)
        if length > patch
        else slice(length // 2, length // 2 + 1)
        for patch, length in zip(size, shape)
    )
    index = WeightIndex(weight_map, region, warn_if_blank=controls.on_empty != "uniform")
    weighted = np.arange(count)
    if controls.uniform:
        groups = choose_groups(random, (1,), controls.uniform_share(1), count, controls.exact_ratio)
        weighted = weighted[groups != ANYWHERE]
    if index.usable:
        within = index.locate(random.random_sample(len(weighted)))
    else:
        within = random.randint(0, math.prod(index.shape), len(weighted))
    voxels = [at + axis.start for at, axis in zip(np.unravel_index(within, index.shape), region)]
    positions = np.full(count, ANYWHERE, np.int64)
    positions[weighted] = np.ravel_multi_index(voxels, shape)
    return positions


def _look_up(candidates: Sequence[Candidates], groups: list[int], ranks: list[int]) -> np.ndarray:
    if len(ranks) <= FEW:  # array operations would cost more than they save
        return np.array(
            [ANYWHERE if g == ANYWHERE else candidates[g].at(rank) for g, rank in zip(groups, ranks)], np.int64
        )
    positions, chosen = np.array(ranks, np.int64), np.array(groups)
    for group in set(groups):
        where = (chosen == group).nonzero()[0]
        positions[where] = ANYWHERE if group == ANYWHERE else candidates[group].take(positions[where])
    return positions


def _refuse_unless_uniform(problem: str, controls: Controls) -> None:
    if controls.on_empty != "uniform":
        raise ValueError(f"{problem} or pass on_empty='uniform' to the cropper to place such patches anywhere.")
