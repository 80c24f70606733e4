"""Drawing a region, then a voxel inside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import number, whole_number
from .._core.names import describe
from ..geometry.plan import Plan
from ..index.region_index import RegionIndex
from .candidates import Candidates
from .controls import Request
from .groups import choose_groups, draw_in_groups
from .placement import plan_around
from .pos_neg import POSITIVE, pos_neg_shares


class Eligible(NamedTuple):
    """The regions that may be drawn, and their running weights."""

    rows: np.ndarray
    running: np.ndarray


@dataclass(frozen=True)
class RegionChoice:
    """How likely each region is."""

    size_power: float
    min_size: int
    k_largest: int | None
    class_weights: tuple[tuple[int, float], ...] | None

    @classmethod
    def from_options(cls, size_power: float, min_size: int, k_largest: int | None, class_weights: Any) -> RegionChoice:
        if class_weights is not None:
            pairs = class_weights.items() if isinstance(class_weights, Mapping) else enumerate(class_weights)
            # JSON configs can only have strings as keys.
            class_weights = tuple(
                (whole_number(int(c) if isinstance(c, str) else c, "class_weights", 0), number(w, "class_weights"))
                for c, w in pairs
            )
            if not any(weight for _, weight in class_weights):
                raise ValueError("class_weights must give some class a weight above zero.")
        return cls(
            number(size_power, "size_power", -np.inf),
            whole_number(min_size, "min_size", 0),
            None if k_largest is None else whole_number(k_largest, "k_largest"),
            class_weights,
        )

    def eligible(self, index: RegionIndex) -> Eligible:
        """Worked out once per index and process, which keeps each draw to a binary search."""
        if self not in index._tables:
            index._tables[self] = self._weigh(index)
        return index._tables[self]

    def _weigh(self, index: RegionIndex) -> Eligible:
        sizes = index.region_sizes
        large_enough = (sizes >= self.min_size).nonzero()[0]
        groups = [(large_enough, 1.0)]
        if self.class_weights is not None:
            by_class = large_enough[index.region_classes[large_enough].argsort(kind="stable")]
            wanted = [number for number, _ in self.class_weights]
            ends = (index.region_classes[by_class].searchsorted(wanted, side).tolist() for side in ("left", "right"))
            groups = [(by_class[low:high], w) for (_, w), low, high in zip(self.class_weights, *ends) if w]
        all_rows, all_weights = [np.empty(0, np.int64)], [np.empty(0)]
        for rows, share in groups:
            if self.k_largest is not None:
                rows = rows[np.argsort(-sizes[rows], kind="stable")[: self.k_largest]]
            if len(rows):
                logs = self.size_power * np.log(sizes[rows], dtype=np.float64)  # in logs, so no power overflows
                weights = np.exp(logs - logs.max())
                all_rows.append(rows)
                all_weights.append(weights * (share / weights.sum()))
        running = np.concatenate(all_weights).cumsum()
        return Eligible(np.concatenate(all_rows), running / running[-1] if len(running) else running)


def sample_regions(
    random: np.random.RandomState,
    index: Any,
    background: Candidates,
    request: Request,
    pos_ratio: float,
    uniform_share: float,
    choice: RegionChoice,
) -> Plan:
    """A plan of patches around regions.

    Each patch notes the id and the class of its region, which are 0 unless it is a positive.
    """
    if not isinstance(index, RegionIndex):
        raise ValueError(
            f"The foreground index of the {describe('label')} is a {type(index).__name__}, which knows no regions. "
            "Make it with RegionsToIndicesd."
        )
    controls, count = request.controls, request.patches
    rows, running = choice.eligible(index)
    pos_ratio, uniform_share = pos_neg_shares(len(rows), background.count, pos_ratio, uniform_share, controls)
    groups = choose_groups(random, (pos_ratio, 1 - pos_ratio), uniform_share, count, controls.exact_ratio)
    positive = groups == POSITIVE
    positions: Any = np.empty(count, np.int64)
    ids, classes = np.zeros((2, count), np.int64)
    if positive.any():
        drawn = rows[running.searchsorted(random.random_sample(int(positive.sum())), "right")]
        ranks = random.randint(index._bounds[drawn], index._bounds[drawn + 1], dtype=np.int64)
        positions[positive] = index._positions.take(ranks)
        ids[positive], classes[positive] = index.region_ids[drawn], index.region_classes[drawn]
    if not positive.all():
        positions[~positive] = draw_in_groups(random, (index._positions, background), groups[~positive])
    plan = plan_around(random, positions, request)
    return plan.noting("region", ids.tolist()).noting("region_class", classes.tolist())
