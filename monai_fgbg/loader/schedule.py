"""Which cases each batch of an epoch takes, and where in an epoch a loader stands."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import weights, whole_number

_DRAWN_AT_ONCE = 4096


class OrderOptions(NamedTuple):
    """The options of a loader that say which cases come when."""

    batch_size: int
    shuffle: bool
    steps: int | None
    weights: Any
    drop_last: bool
    sampler: Any
    fixed: bool

    def schedule(self, cases: int) -> Schedule | SampledSchedule:
        if self.sampler is not None:
            return SampledSchedule(self.sampler, cases, self.batch_size, self.drop_last, self.fixed)
        chances = None if self.weights is None else case_weights(self.weights, cases)
        return Schedule(cases, self.batch_size, self.shuffle, self.steps, chances, self.drop_last)


class Schedule(NamedTuple):
    """Which cases make up each batch of an epoch, as a function of the seed, the epoch and the rank."""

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


class SampledSchedule:
    """The order that a user's `sampler` gives, in the place of a `Schedule`. It has shared out the cases itself."""

    permutes, weights = False, None

    def __init__(self, sampler: Any, cases: int, batch_size: int, drop_last: bool, fixed: bool) -> None:
        if not (isinstance(sampler, Iterable) and isinstance(sampler, Sized)):
            raise TypeError(f"sampler must give positions of cases and have a length, got {sampler!r:.100}.")
        self.sampler, self.cases, self.batch_size, self.drop_last = sampler, cases, batch_size, drop_last
        self._fixed, self._order, self._epoch = fixed, list[int](), 0

    def length(self, ranks: int) -> int:
        return (len(self.sampler) + (self.batch_size - 1) * (not self.drop_last)) // self.batch_size

    def announced_epoch(self) -> int | None:
        """The epoch that was given to the sampler's `set_epoch` since the latest pass began, if one was."""
        epoch: int = getattr(self.sampler, "epoch", self._epoch)
        return None if epoch == self._epoch else epoch

    def batches(self, seed: int, epoch: int, rank: int, ranks: int, first: int = 0) -> Iterator[tuple[int, ...]]:
        if not (self._fixed and self._order):
            if hasattr(self.sampler, "set_epoch"):  # MONAI's engines call that only for a DataLoader
                self.sampler.set_epoch(epoch)
            self._order = list(map(operator.index, self.sampler))
        self._epoch = getattr(self.sampler, "epoch", 0)
        if strays := [at for at in self._order if not 0 <= at < self.cases]:
            raise ValueError(f"The sampler gave the position {strays[0]}, but there are {self.cases} cases.")
        starts = range(first * self.batch_size, self.length(1) * self.batch_size, self.batch_size)
        return (tuple(self._order[start : start + self.batch_size]) for start in starts)


@dataclass
class Cursor:
    """How far a loader has come: its epoch, and its position in that. A loader's state stores it."""

    epoch: int = 0
    position: int = 0  # the batches of this epoch that were handed over
    lead: int = 0  # how far the trainer's count of epochs is ahead of ours
    is_loaded: bool = False  # from a state, with no word from the trainer since
    has_begun: bool = False  # whether a pass over this epoch has
    end: int | None = None  # where the trainer would leave this epoch, if we must stop there for it
    _reentered: tuple[int, int] | None = None  # the first epoch after a state that lay at an end, and that end

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0)
        if epoch != self.epoch or self.has_begun:
            self.epoch, self.position, self.has_begun, self.end = epoch, 0, False, None

    def follow(self, announced: int, length: int) -> None:
        """`set_epoch` by the count of a trainer.

        Resumed at an epoch's end under `max_steps`, Lightning 2.6 enters the finished epoch again, takes at most one
        batch, and counts it as a further epoch. Its next epoch is then the rest of that one.
        """
        self.lead = min(self.lead, whole_number(announced, "epoch", 0))
        epoch = announced - self.lead
        if self.is_loaded:
            self.is_loaded = False
            if epoch == self.epoch + bool(self.position):
                self._reentered = epoch, self.position or length
        elif self._reentered is not None and epoch != self._reentered[0]:
            (first, end), self._reentered = self._reentered, None
            if epoch - 1 == first == self.epoch and self.position < min(2, end):
                self.lead, self.has_begun, self.end = self.lead + 1, False, end
                return
        self.set_epoch(epoch)
