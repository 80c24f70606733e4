"""Which cases each batch of an epoch takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import weights

_DRAWN_AT_ONCE = 4096


class Schedule(NamedTuple):
    cases: int
    batch_size: int
    shuffle: bool
    steps: int | None
    weights: np.ndarray | None  # they sum to 1
    drop_last: bool

    @property
    def permutes(self) -> bool:
        """Whether the ranks must have one seed in order to see each case once between them."""
        return self.shuffle and self.weights is None

    def length(self, ranks: int) -> int:
        return -(-self.cases_per_rank(ranks) // self.batch_size)

    def cases_per_rank(self, ranks: int) -> int:
        """All ranks get equally many, so an epoch may begin a further round of the cases."""
        if self.steps:
            return self.steps * self.batch_size
        share = -(-self.cases // ranks)
        if self.drop_last and share < self.batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch: batch_size is {self.batch_size}, and an epoch has only {share} "
                f"cases{' on each rank' * (ranks > 1)}. Lower batch_size, or pass steps."
            )
        return share - share % self.batch_size if self.drop_last else share

    def batches(self, seed: int, epoch: int, rank: int, ranks: int, first: int = 0) -> Iterator[tuple[int, ...]]:
        """The cases of each batch of one rank, from the batch `first` on. They are drawn as they are needed."""
        count = self.cases_per_rank(ranks) * ranks
        order = itertools.chain.from_iterable(part.tolist() for part in self._order(seed, epoch, count))
        own = itertools.islice(order, first * self.batch_size * ranks + rank, count, ranks)
        while batch := tuple(itertools.islice(own, self.batch_size)):
            yield batch

    def _order(self, seed: int, epoch: int, count: int) -> Iterator[np.ndarray]:
        random = np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4))  # its stream is frozen
        start = epoch * count if self.steps else 0  # an epoch of so many steps goes on where the last one stopped
        while True:
            if self.weights is not None:
                yield random.choice(self.cases, min(count, _DRAWN_AT_ONCE), p=self.weights)
            else:
                yield random.permutation(self.cases) if self.shuffle else np.roll(np.arange(self.cases), -start)


def case_weights(given: Any, cases: int) -> np.ndarray:
    values = np.array(weights(given.tolist() if hasattr(given, "tolist") else given, "weights"))
    if len(values) != cases or not values.any():
        raise ValueError(f"weights needs one number for each of the {cases} cases, and not only zeros.")
    return np.asarray(values / values.sum())
