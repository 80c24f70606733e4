"""`PatchLoader`: from a list of cases to batches on the device."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

import torch

from .._core.buffers import BufferPool
from .._core.checks import number, whole_number
from .._core.doubts import warn
from .._core.threads import thread_count
from ..cache.fingerprint import digest
from ..chains.accelerate import Accelerated, Options
from ..chains.fused import Fused
from ..chains.per_thread import PerThread, threads_for
from ..chains.reseeding import warn_of_unseeded_steps
from ..chains.splitting import split, with_steps
from ..chains.swapping import own_copy
from ..kernels.queue import Doubt
from .balance import Balance
from .batching import Batch, Makers, Setup, settle
from .collate import PatchCollate
from .cursor import Cursor
from .edits import settings_of
from .moving import checked_device, hand_over, metadata_keys, on_device
from .parts import EpochSampler, PreparedDataset
from .prefetch import Prefetcher
from .prepared import InMemory, OnDisk, Prepared
from .ranks import Meeting, Place, place_in_group
from .residence import move_to_device, naming_gpu_memory
from .schedule import Schedule, case_weights
from .trial import watching_for_draws, with_drawing_steps_uncached

DEFAULT_MAX_THREADS = 8  # beyond this, they mostly wait for the GIL
SCRATCH_BUFFERS = 12  # idle ones for each thread, for the passes below the last


class PatchLoader:
    """Batches of patches from `cases`, as MONAI's `DataLoader` gives them. See :doc:`loader`.

    It accelerates `chain`, prepares the front of it at once, and then cuts batches on threads, a few ahead.

    Args:
        cases: MONAI's dictionaries, of paths or of arrays.
        chain: a `Compose` or a list of transforms, or the result of `accelerate`.
        batch_size: the number of cases in a batch. Each gives as many patches as its cropper cuts.
        device: where the batches go. By default they stay where the chain puts them.
        cache_dir: keep the prepared cases in this patch cache, and not in memory.
        gpu_memory: how many bytes of volumes may stay on a CUDA device; by default a quarter of its free memory.
        num_threads: by default as many as torch uses, up to 8. It does not change the batches.
        seed: batches are a function of it, the epoch, the position and the rank. By default it is drawn from torch.
        shuffle: take the cases in a new order in each epoch.
        steps: the number of batches in an epoch; by default, as many as it takes to use each case once.
        weights: draw cases in proportion to these numbers, with replacement.
        fixed: give the same batches in every epoch, for validation.
        balance: have the shares of the label cropper hold over all cases, not only inside each.
        shard: under `torch.distributed`, share the cases among the ranks. Pass False if only one rank has this loader.
        progress: show a progress bar while the cases are prepared.
        drop_last: leave out the last batch of an epoch if it has fewer cases.
        collate_fn: makes a batch of the list of what the chain gave for each case, as in MONAI's loader. The default
            is a `PatchCollate`.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> crop = RandCropByPosNegLabeld(["image", "label"], "label", 4, num_samples=3)
        >>> [tuple(batch["image"].shape) for batch in PatchLoader([case] * 3, [crop], batch_size=2, progress=False)]
        [(6, 1, 4, 4), (3, 1, 4, 4)]
    """

    batch_sampler = None  # Lightning looks at it in any loader that has a sampler
    _meeting: Meeting | None  # the latest check between the ranks, unless a state was loaded since

    def __init__(
        self,
        cases: Sequence[Any],
        chain: Any,
        batch_size: int = 1,
        *,
        device: str | torch.device | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        gpu_memory: float | None = None,
        num_threads: int | None = None,
        seed: int | None = None,
        shuffle: bool = True,
        steps: int | None = None,
        weights: Sequence[float] | None = None,
        fixed: bool = False,
        balance: bool = False,
        shard: bool = True,
        progress: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if isinstance(cases, (str, Mapping)) or not len(cases):
            raise ValueError("cases must be a list with a dictionary for each case, and it must not be empty.")
        self.batch_size = whole_number(batch_size, "batch_size")
        chances = None if weights is None else case_weights(weights, len(cases))
        steps = None if steps is None else whole_number(steps, "steps")
        self._schedule = Schedule(len(cases), self.batch_size, shuffle, steps, chances, bool(drop_last))
        self._device, self._fixed, self._shard = checked_device(device), fixed, shard
        if not (collate_fn is None or callable(collate_fn)):
            raise TypeError(f"collate_fn must be a function of a list of samples, got {collate_fn!r:.100}.")
        self._collate_fn = collate_fn = PatchCollate() if collate_fn is None else collate_fn
        budget = None if gpu_memory is None else number(gpu_memory, "gpu_memory")
        threads = (
            min(thread_count(), DEFAULT_MAX_THREADS)
            if num_threads is None
            else whole_number(num_threads, "num_threads")
        )
        self._seed = int(torch.randint(2**62, ())) if seed is None else whole_number(seed, "seed", 0)
        self._seed_is_given = seed is not None
        self._at = Cursor()
        self._cases, self._meeting, self._whole_passes = cases, None, 0
        place = place_in_group(shard)
        self._schedule.length(place.ranks)
        if place.ranks > 1 and cache_dir is None:  # with a cache, one rank may well make its loader before the others
            self._meet(place, must_meet=True)

        self._gpu = self._device if self._device is not None and self._device.type == "cuda" else None
        self._wanted_threads, self._balances = threads, balance
        self._batches, self._waited, self._elapsed = 0, Counter[str](), 0.0
        with torch.cuda.device(self._gpu) if self._gpu else nullcontext(), naming_gpu_memory():
            self._prepare(chain, cache_dir, budget, progress and not place.rank, place)
            self._start(self._chain)

    def _prepare(self, chain: Any, cache_dir: object, budget: float | None, shows_progress: bool, place: Place) -> None:
        cases, threads = self._cases, self._wanted_threads
        accelerated = chain if isinstance(chain, Accelerated) else Accelerated(chain, Options())._warned()
        self._chain = with_drawing_steps_uncached(accelerated, cases[0])
        front, rest = split(self._chain._as_compose())
        self._prepared: Prepared
        with watching_for_draws(front):
            if cache_dir is None:
                self._prepared = InMemory(cases, front, threads, shows_progress, *place)
            else:
                self._prepared = OnDisk(cases, self._chain, cache_dir, threads, shows_progress)
        self._resident: list[str] = []
        if (gpu := self._gpu) is not None:
            budget = torch.cuda.mem_get_info(gpu)[0] / 4 if budget is None else budget
            self._resident = move_to_device(self._prepared, len(cases), next(iter(rest.transforms), None), gpu, budget)
            torch.cuda.synchronize(gpu)  # the threads read them on other streams

    def _start(self, chain: Accelerated) -> None:
        """Make batches from now on with the rest of `chain`, whose front has made the prepared cases."""
        _, rest = split(chain._as_compose())
        opaque = with_steps(rest, [stage for stage in rest.transforms if not isinstance(stage, Fused)])
        warn_of_unseeded_steps(opaque)
        copies = PerThread(own_copy(opaque, {}))
        self._threads = threads_for(copies, self._wanted_threads)
        listed = [key for step in chain._steps if step.boxes for key in step.boxes.names]  # also without their note
        ours = self._collate_fn if type(self._collate_fn) is PatchCollate else None
        collate = (ours or PatchCollate())._for_loader(
            BufferPool(4 * (self._threads + 2), mapped=True), bool(self._gpu), listed
        )
        balance = self._balance(next(iter(rest.transforms), None)) if self._balances else None
        other_fn, scratch = None if ours else self._collate_fn, BufferPool(SCRATCH_BUFFERS * self._threads, mapped=True)
        self._on_host: dict[int, str] = {}
        self._metadata = metadata_keys(chain._as_compose())
        # Torch lets several threads use the host and CUDA. Any other device gets its batches in the caller's thread.
        device = self._device if self._device is None or self._device.type in ("cpu", "cuda") else None
        setup = Setup(
            rest,
            self._cases,
            self._prepared,
            balance,
            device,
            collate,
            other_fn,
            scratch,
            self._metadata,
            self._on_host,
        )
        self._prefetcher = Prefetcher(Makers(setup, copies).make, self._threads, self._gpu)
        self._chain, self._settings = chain, settings_of(chain._users_chain)
        self.dataset = PreparedDataset(self._cases, chain, self._prepared)

    def _balance(self, first: object) -> Balance:
        crop = first.crops[0] if isinstance(first, Fused) and first.groups[0].crop_at is not None else None
        samples = (self._prepared.open(at, crop.index_keys if crop else ())[0] for at in range(len(self._cases)))
        return Balance(crop, samples, self._schedule.weights)

    def _follow_edits(self) -> None:
        if (settings := settings_of(self._chain._users_chain)) == self._settings:
            return
        edited = Accelerated(self._chain, self._chain._options)
        if len({digest(split(each._as_compose())[0].transforms) for each in (edited, self._chain)}) == 1:
            self._start(edited)
        else:
            self._settings = settings
            warn(
                "The chain was changed in a way that affects the cases which the loader has prepared, such as in a "
                "cached step or in what a cropper scans for. Its changes are ignored; make a new PatchLoader.",
                stacklevel=3,
            )

    @property
    def drop_last(self) -> bool:
        return self._schedule.drop_last

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any]:
        return self._collate_fn

    @property
    def sampler(self) -> EpochSampler:
        """It lists the cases of the next epoch, and trainers announce each epoch to its `set_epoch`."""

        def cases() -> Iterator[int]:
            epoch = 0 if self._fixed else self._at.epoch + self._at.has_begun
            return itertools.chain.from_iterable(self._schedule.batches(self._seed, epoch, *self._place()))

        def set_epoch(epoch: int) -> None:
            self._at.follow(epoch, len(self))

        return EpochSampler(set_epoch, cases, self._schedule.cases_per_rank(self._place().ranks))

    def _place(self) -> Place:
        return place_in_group(self._shard)

    def _meet(self, place: Place, must_meet: bool) -> None:
        """Check that the ranks agree. They take the seed of rank 0, unless different ones were given and do no harm."""
        schedule = self._schedule
        settings = {
            "the length": len(self),
            "the order": "weighted" if schedule.weights is not None else "shuffled" if schedule.shuffle else "as given",
            "the epoch and the position": ["fixed" if self._fixed else self._at.epoch, self._at.position],
        }
        meeting = Meeting.next(place)
        seed = meeting.agree(self._cases, settings, self._seed, must_meet)
        if seed is not None and (schedule.permutes or not self._seed_is_given):
            self._seed = seed
        self._meeting, self._whole_passes, self._seed_is_given = meeting, 0, True

    def __len__(self) -> int:
        return self._schedule.length(self._place().ranks)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position that was just loaded for that epoch is kept."""
        self._at.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Plain values, from which `load_state_dict` resumes after the last batch that was handed over."""
        at = self._at
        return {"seed": self._seed, "epoch": at.epoch, "position": at.position, "lead": at.lead, **self._layout()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Have the next pass go on where `state` was taken."""
        layout = self._layout()
        if missing := [name for name in ("seed", "epoch", "position", *layout) if name not in state]:
            raise ValueError(f"This is not the state of a PatchLoader: it lacks {missing}.")
        seed, epoch, position = (whole_number(state[name], name, 0) for name in ("seed", "epoch", "position"))
        changes = [f"{name} was {state[name]} and is {now}" for name, now in layout.items() if state[name] != now]
        if position and (changes or position >= len(self)):
            raise ValueError(
                f"The loader cannot resume at batch {position} of an epoch: {', '.join(changes) or 'there is none'}. "
                "Use set_epoch to start that epoch again."
            )
        self._at = Cursor(epoch, position, whole_number(state.get("lead", 0), "lead", 0), is_loaded=True)
        self._seed, self._seed_is_given, self._meeting = seed, True, None

    def _layout(self) -> dict[str, int]:
        return {
            "cases": self._schedule.cases,
            "batch_size": self.batch_size,
            "length": len(self),
            "ranks": self._place().ranks,
        }

    def __iter__(self) -> Iterator[Any]:
        if self._at.has_begun:  # the last pass was left early
            self.set_epoch(self._at.epoch + 1)
        self._follow_edits()
        place = self._place()
        if place.ranks > 1 and self._meeting is None:
            self._meet(place, must_meet=not self._seed_is_given)
        epoch, first, length = self._at.epoch, self._at.position, self._at.end or len(self)
        self._at.has_begun = True
        batches = self._prefetcher.results(self._tasks(epoch, first, place), length - first)
        with closing(batches), naming_gpu_memory():  # type: ignore[type-var]
            asked, doubts = time.perf_counter(), deque[tuple[Doubt, str]]()
            for position, batch in enumerate(batches, first + 1):
                self._account(batch, arrived := time.perf_counter(), asked)
                self._at.epoch, self._at.position, self._at.has_begun = epoch, position, True
                if position == length:
                    self._end_pass(place)
                doubts += batch.doubts
                settle(doubts, must_wait=position == length)
                yield self._handed_over(batch)
                self._elapsed += (asked := time.perf_counter()) - arrived

    def _handed_over(self, batch: Batch) -> Any:
        if batch.ready is not None:
            hand_over(batch.values, batch.ready, self._gpu)
        elif self._device is not None and self._device.type != "cpu":
            return on_device(batch.values, self._device, self._metadata)
        return batch.values

    def _end_pass(self, place: Place) -> None:
        epoch = 0 if self._fixed else self._at.epoch
        self.set_epoch(self._at.epoch + 1)
        if place.ranks > 1 and self._meeting is not None and self._schedule.permutes:
            self._whole_passes += 1
            self._meeting.compare_pass(self._whole_passes, f"epoch {epoch} of seed {self._seed}")

    def _tasks(self, first_epoch: int, first: int, place: Place) -> Iterator[Any]:
        """The seed and the cases of each batch from here on, also of later epochs."""
        for epoch in itertools.count(first_epoch):
            seeded, start = 0 if self._fixed else epoch, first if epoch == first_epoch else 0
            for position, cases in enumerate(self._schedule.batches(self._seed, seeded, *place, start), start + 1):
                yield (self._seed, seeded, position, place.rank + 1), cases

    def _account(self, batch: Batch, arrived: float, asked: float) -> None:
        """A wait is put down to the steps in proportion to their time in that batch."""
        self._batches += 1
        self._elapsed += arrived - asked
        total = sum(batch.seconds.values())
        self._waited.update({step: (arrived - asked) * seconds / total for step, seconds in batch.seconds.items()})

    def summary(self) -> str:
        """The report of the chain, where the data lives, and how long the caller has waited and on which steps."""
        lines = [str(self._chain.report), "", f"{self._schedule.cases:,} cases are {self._prepared}."]
        lines += [*self._resident, *self._on_host.values()]
        waited = sum(self._waited.values())
        if self._batches:
            lines.append(
                f"The caller waited {waited:.3f} s for {self._batches:,} batches from {self._threads} thread(s), "
                f"which is {waited / self._elapsed:.1%} of its loop:"
            )
            lines += [f"{seconds:10.3f} s  {step}" for step, seconds in self._waited.most_common()]
        return "\n".join(lines)
