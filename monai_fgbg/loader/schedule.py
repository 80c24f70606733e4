"""Which cases each batch of an epoch takes, and where in an epoch a loader stands."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import weights, whole_number
from .ranks import ALONE, RankInfo

_DRAWN_AT_ONCE = 4096


class Turn(NamedTuple):
    """What decides the order of one pass. The `shared_epoch` is the one that all ranks agree on; see `Cursor`."""

    seed: int
    epoch: int
    shared_epoch: int


class Schedule(NamedTuple):
    """Which cases make up each batch of an epoch, as a function of the seed, the epoch and the rank."""

    cases: int
    batch_size: int
    shuffle: bool
    steps: int | None
    weights: np.ndarray | None  # they sum to 1
    drop_last: bool
    is_exact: bool = False  # the ranks get each case once between them, and not equally many

    @property
    def permutes(self) -> bool:
        """Whether the ranks must have one seed in order to see each case once between them."""
        return self.shuffle and self.weights is None

    def length(self, place: RankInfo) -> int:
        return -(-self.cases_of(place) // self.batch_size)

    def cases_of(self, place: RankInfo) -> int:
        """Where all ranks get equally many, an epoch may begin a further round of the cases."""
        if self.steps:
            return self.steps * self.batch_size
        most = -(-self.cases // place.ranks)
        if self.drop_last and most < self.batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch: batch_size is {self.batch_size}, and an epoch has only {most} "
                f"cases{' on each rank' * (place.ranks > 1)}. Lower batch_size, or pass steps."
            )
        share = len(range(place.rank, self.cases, place.ranks)) if self.is_exact else most
        return share - share % self.batch_size if self.drop_last else share

    def batches(self, turn: Turn, place: RankInfo, first: int = 0) -> Iterator[tuple[int, ...]]:
        """The cases of each batch of one rank, from the batch `first` on. They are drawn as they are needed."""
        count = self.cases_of(place)
        epoch = turn.shared_epoch if place.ranks > 1 and self.weights is None else turn.epoch
        parts = self._order(turn.seed, epoch, count * place.ranks)
        share: Iterator[int] = itertools.islice(
            itertools.chain.from_iterable(part.tolist() for part in parts), place.rank, None, place.ranks
        )
        if epoch != turn.epoch and self.permutes:  # or else passes that are all left early would see the same cases
            share = _shuffled(share, -(-self.cases // place.ranks), np.random.RandomState(turn.epoch % 2**32))
        share = itertools.islice(share, first * self.batch_size, count)
        while batch := tuple(itertools.islice(share, self.batch_size)):
            yield batch

    def _order(self, seed: int, epoch: int, count: int) -> Iterator[np.ndarray]:
        random = np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4))  # its stream is frozen
        start = epoch * count if self.steps else 0  # an epoch of so many steps goes on where the last one stopped
        while True:
            if self.weights is not None:
                yield random.choice(self.cases, min(count, _DRAWN_AT_ONCE), p=self.weights)
            else:
                yield random.permutation(self.cases) if self.shuffle else np.roll(np.arange(self.cases), -start)


def _shuffled(cases: Iterator[int], count: int, random: np.random.RandomState) -> Iterator[int]:
    """The endless `cases`, with each `count` of them in another order."""
    while True:
        yield from random.permutation([*itertools.islice(cases, count)]).tolist()


def case_weights(given: Any, cases: int) -> np.ndarray:
    """The chance of each of so many `cases`, from the `weights` that the user has `given`."""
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

    def length(self, place: RankInfo) -> int:
        return (len(self.sampler) + (self.batch_size - 1) * (not self.drop_last)) // self.batch_size

    def announced_epoch(self) -> int | None:
        """The epoch that was given to the sampler's `set_epoch` since the latest pass began, if one was."""
        epoch: int = getattr(self.sampler, "epoch", self._epoch)
        return None if epoch == self._epoch else epoch

    def batches(self, turn: Turn, place: RankInfo, first: int = 0) -> Iterator[tuple[int, ...]]:
        if not (self._fixed and self._order):
            if hasattr(self.sampler, "set_epoch"):  # MONAI's engines call that only for a DataLoader
                self.sampler.set_epoch(turn.shared_epoch)
            self._order = list(map(operator.index, self.sampler))
        self._epoch = getattr(self.sampler, "epoch", 0)
        if strays := [at for at in self._order if not 0 <= at < self.cases]:
            raise ValueError(f"The sampler gave the position {strays[0]}, but there are {self.cases} cases.")
        starts = range(first * self.batch_size, self.length(ALONE) * self.batch_size, self.batch_size)
        return (tuple(self._order[start : start + self.batch_size]) for start in starts)


@dataclass
class Cursor:
    """How far a loader has come: its epoch, and its position in that. A loader's state stores it.

    A pass that is left early may have been one rank's look at a batch. So it begins a new epoch for the random steps,
    but not for the sharing of the cases among the ranks, which follows the `shared_epoch`.
    """

    epoch: int = 0
    position: int = 0  # the batches of this epoch that were handed over
    lead: int = 0  # how far the trainer's count of epochs is ahead of ours
    abandoned: int = 0  # the passes that were left early, since the epoch was last announced
    is_loaded: bool = False  # from a state, with no word from the trainer since
    has_begun: bool = False  # whether a pass over this epoch has
    end: int | None = None  # where the trainer would leave this epoch, if we must stop there for it
    _reentered: tuple[int, int] | None = None  # the first epoch after a state that lay at an end, and that end

    @property
    def shared_epoch(self) -> int:
        return self.epoch - self.abandoned

    def next_epoch(self, is_finished: bool) -> None:
        self.epoch, self.position, self.has_begun, self.end = self.epoch + 1, 0, False, None
        self.abandoned += not is_finished

    def hand_over(self, epoch: int, position: int, length: int) -> None:
        """Note that the batch at `position`, which counts from 1, goes to the caller, who may never ask for another."""
        self.epoch, self.position, self.has_begun = epoch, position, True
        if position == length:
            self.next_epoch(is_finished=length > 1)

    def finish(self, epoch: int, length: int) -> None:
        """Note that the caller has asked past the end. Only that tells a pass of one batch from a look at it."""
        if length == 1 and self.abandoned and self.epoch == epoch + 1:
            self.abandoned -= 1

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0)
        if epoch != self.epoch or self.has_begun:
            self.epoch, self.position, self.has_begun, self.end = epoch, 0, False, None
        if not self.position:
            self.abandoned = 0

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
