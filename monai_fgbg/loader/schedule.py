"""Which cases each batch of an epoch takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._core.checks import weights


class Schedule(NamedTuple):
    cases: int
    batch_size: int
    shuffle: bool
    steps: int | None
    weights: np.ndarray | None  # they sum to 1

    def length(self, ranks: int) -> int:
        return self.steps or -(-self._cases_per_rank(ranks) // self.batch_size)

    def _cases_per_rank(self, ranks: int) -> int:
        return self.steps * self.batch_size if self.steps else -(-self.cases // ranks)

    def order(self, seed: int, epoch: int, rank: int, ranks: int) -> np.ndarray:
        """The cases of one rank. All ranks get equally many, so an epoch may begin a further round of the cases."""
        count = self._cases_per_rank(ranks) * ranks
        random = np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4))  # its stream is frozen
        if self.weights is not None:
            order = random.choice(self.cases, count, p=self.weights)
        elif self.shuffle:
            order = np.concatenate([random.permutation(self.cases) for _ in range(-(-count // self.cases))])
        else:  # an epoch of so many steps goes on where the last one stopped
            order = (np.arange(count) + (epoch * count if self.steps else 0)) % self.cases
        return order[rank:count:ranks]


def case_weights(given: Any, cases: int) -> np.ndarray:
    values = np.array(weights(given.tolist() if hasattr(given, "tolist") else given, "weights"))
    if len(values) != cases or not values.any():
        raise ValueError(f"weights needs one number for each of the {cases} cases, and not only zeros.")
    return values / values.sum()
