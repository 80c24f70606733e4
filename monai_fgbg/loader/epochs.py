"""A loader's way through its cases: their order, this rank's share of them, and the state to resume from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from .._core.checks import whole_number
from .datasets import Source
from .parts import EpochSampler
from .ranks import ALONE, RankInfo, agreed_seed, longest_part, rank_info
from .schedule import Cursor, SampledSchedule, Schedule, Turn, case_weights
from .worker import BatchRequest


class OrderOptions(NamedTuple):
    """The options of a loader that say which cases come when, as the user gave them."""

    batch_size: int
    shuffle: bool | None
    steps: int | None
    weights: Any
    drop_last: bool
    sampler: Any
    fixed: bool
    shard: bool | None


class Epochs:
    """Says which batches each pass over `source` has. Unless the `seed` `is_given`, the ranks take that of rank 0."""

    def __init__(self, options: OrderOptions, source: Source, seed: int, is_given: bool) -> None:
        self._options, self._seed, self._seed_is_given = options, seed, is_given
        is_random, is_weighted = source.is_random, options.weights is not None
        self._shuffles = source.dataset is None and is_random if options.shuffle is None else bool(options.shuffle)
        has_random_order = self._shuffles or is_weighted
        self.is_for_validation = options.fixed or not (has_random_order or is_random)
        wants_share = has_random_order and not options.fixed if options.shard is None else options.shard
        self._shards = bool(wants_share) and options.sampler is None
        says_nothing = options.shuffle is None and options.shard is None and options.sampler is None
        self._is_ambiguous = says_nothing and not (has_random_order or self.is_for_validation)
        self.at, self._count = Cursor(), 0
        self.follow(source)

    def follow(self, source: Source) -> None:
        """Go through the cases of `source` from now on."""
        if self._is_ambiguous and rank_info(True).ranks > 1:
            raise ValueError(
                "This dataset has a random step, so on several ranks it could be for training or for validation. Pass "
                "shuffle=True to share its cases among the ranks, or shuffle=False to give each rank all of them."
            )
        self._source = source
        if len(source.cases) != self._count:
            self._count = len(source.cases)
            self.schedule = self._schedule_for(self._count)
            self._has_compared_cases = self._has_agreed = self._has_own_part = False
        self.schedule.length(self.place)

    def _schedule_for(self, count: int) -> Schedule | SampledSchedule:
        batch_size, _, steps, weights, drop_last, sampler, fixed, _ = self._options
        if sampler is not None:
            return SampledSchedule(sampler, count, batch_size, drop_last, fixed)
        chances = None if weights is None else case_weights(weights, count)
        is_exact = self.is_for_validation and weights is None
        return Schedule(count, batch_size, self._shuffles, steps, chances, drop_last, is_exact)

    @property
    def place(self) -> RankInfo:
        """This process's place among those that share out one list of cases."""
        return rank_info(self._shards and not self._has_own_part)

    @property
    def length(self) -> int:
        return self.schedule.length(self.place)

    def length_for(self, count: int) -> int:
        """The length of the next pass, if the dataset then has `count` cases."""
        if count != self._count:
            return self._schedule_for(count).length(self.place)
        self._compare_cases(must_meet=False)
        return self.length

    def _compare_cases(self, must_meet: bool) -> None:
        """Find out whether the script has shared out the cases itself."""
        if self._has_compared_cases or self.place.ranks == 1:
            return
        schedule = cast(Schedule, self.schedule)  # what a sampler gives is never shared
        longest = longest_part(self.place, self._source.names, schedule.length(ALONE), must_meet)
        self._has_compared_cases, self._has_own_part = True, longest is not None
        if longest is not None and longest > self.length and not schedule.is_exact:
            self.schedule = schedule._replace(steps=longest)

    def meet(self, must_meet: bool) -> None:
        """Check that the ranks agree. They take the seed of rank 0, unless different ones were given and do no harm."""
        self._compare_cases(must_meet or not self._seed_is_given)
        if self._has_agreed or self.place.ranks == 1:
            return
        schedule = cast(Schedule, self.schedule)  # what a sampler gives is never shared
        settings = {
            "the length": self._layout()["length"],
            "the order": "weighted" if schedule.weights is not None else "shuffled" if schedule.shuffle else "as given",
            "the epoch and the position": ["fixed" if self._options.fixed else self.at.shared_epoch, self.at.position],
        }
        seed = agreed_seed(self.place, settings, self._seed, must_meet or not self._seed_is_given)
        if seed is not None and (schedule.permutes or not self._seed_is_given):
            self._seed = seed
        self._has_agreed = self._seed_is_given = True

    def move_to_next_pass(self) -> None:
        """Leave a pass that was not finished, and follow an epoch that was announced to the user's sampler."""
        at = self.at
        announced = None if isinstance(self.schedule, Schedule) else self.schedule.announced_epoch()
        if announced is not None and not (at.abandoned and not at.has_begun and announced == at.shared_epoch):
            at.follow(announced, self.length)
        elif at.has_begun:
            at.next_epoch(is_finished=False)

    def requests(self, goes_on: bool) -> Iterator[BatchRequest]:
        """The seed and the cases of each batch from here on, also of later epochs if it `goes_on`."""
        at, place = replace(self.at), self.place
        rank = rank_info(self._shards or self._options.sampler is not None).rank
        while self.length:
            turn = self._turn(at)
            for position, cases in enumerate(self.schedule.batches(turn, place, at.position), at.position + 1):
                yield (self._seed, turn.epoch, position, rank + 1), cases
            if not goes_on:
                return
            at.next_epoch(is_finished=True)

    def upcoming(self, count: int) -> Iterator[BatchRequest]:
        """The next `count` requests, or ones like them if asking the user's sampler would move it on."""
        if isinstance(self.schedule, Schedule):
            return itertools.islice(self.requests(goes_on=True), count)
        order = Schedule(self._count, self._options.batch_size, True, count, None, False)
        return (((self._seed, 0, at), cases) for at, cases in enumerate(order.batches(Turn(self._seed, 0, 0), ALONE)))

    def _turn(self, at: Cursor) -> Turn:
        return Turn(self._seed, 0, 0) if self._options.fixed else Turn(self._seed, at.epoch, at.shared_epoch)

    @property
    def sampler(self) -> Any:
        """The user's, or one that lists the cases of the next pass."""
        if not isinstance(self.schedule, Schedule):
            return self.schedule.sampler

        def cases() -> Iterator[int]:
            if (at := replace(self.at)).has_begun:
                at.next_epoch(is_finished=False)
            return itertools.chain.from_iterable(self.schedule.batches(self._turn(at), self.place))

        return EpochSampler(lambda epoch: self.at.follow(epoch, self.length), cases, self.schedule.cases_of(self.place))

    def state(self) -> dict[str, int]:
        cursor = {name: getattr(self.at, name) for name in ("epoch", "position", "lead", "abandoned")}
        return {"seed": self._seed, **cursor, **self._layout()}

    def load(self, state: Mapping[str, int]) -> None:
        self._compare_cases(must_meet=False)
        layout = self._layout()
        if missing := [name for name in ("seed", "epoch", "position", *layout) if name not in state]:
            raise ValueError(f"This is not the state of a PatchLoader: it lacks {missing}.")
        seed, epoch, position, lead, abandoned = (
            whole_number(state.get(name, 0), name, 0) for name in ("seed", "epoch", "position", "lead", "abandoned")
        )
        if self._has_own_part:  # the state may be that of another rank
            del layout["cases"]
        changes = [f"{name} was {state[name]} and is {now}" for name, now in layout.items() if state[name] != now]
        if position and (changes or position >= layout["length"]):
            raise ValueError(
                f"The loader cannot resume at batch {position} of an epoch: {', '.join(changes) or 'there is none'}. "
                "Use set_epoch to start that epoch again."
            )
        self.at = Cursor(epoch, position, lead, min(abandoned, epoch), is_loaded=True)
        self._seed, self._seed_is_given, self._has_agreed = seed, True, False

    def _layout(self) -> dict[str, int]:
        """It is the same on all ranks that share out one list."""
        ranks = self.place.ranks
        length = self.schedule.length(RankInfo(0, ranks))
        return {"cases": self._count, "batch_size": self._options.batch_size, "length": length, "ranks": ranks}
