"""`PatchLoader`: from a list of cases to batches on the device."""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .._core.buffers import BufferPool
from .._core.checks import number, whole_number
from .._core.interop import pinned
from .._core.threads import thread_count
from .._core.warnings import warn, warn_once
from ..arrays.samples import samples_in
from ..compiler.frontend.copies import own_copy
from ..compiler.staged import StagedChain, as_written
from ..kernels.operations import DeferredCheck
from ..rules.rule import Allow, checked_allow
from ..runtime.fused import Fused
from ..runtime.generators import warn_of_unseeded_steps
from ..runtime.hidden_draws import keeping_global_generators
from ..runtime.introspection import is_users_code
from ..runtime.per_thread import PerThread, threads_for
from ..transforms.compose import with_steps
from .balance import Balance
from .collate import PatchCollate
from .datasets import Source, require_acceptable, source_of, warn_of_opaque
from .devices import checked_device, metadata_keys, on_device
from .edits import front_digest, settings_of
from .gpu import GpuWorker
from .gpu_cache import naming_gpu_memory
from .parts import EpochSampler, PreparedDataset
from .prefetch import Prefetcher
from .prepared import PartlyKept
from .preview import PREVIEWED_PATCHES, figure_of
from .ranks import RankInfo, Rendezvous, rank_info
from .schedule import Cursor, OrderOptions, Schedule
from .storage import Storage
from .summary import COUNTED_PATCHES, Waits, class_lines, time_table
from .trial import warn_of_global_draws, with_random_steps_uncached
from .worker import Batch, BatchWorkers, Setup, settle, trial_batch

DEFAULT_MAX_THREADS = 8  # beyond this, they mostly wait for the GIL
SCRATCH_BUFFERS = 12  # idle ones for each thread, for the passes below the last


class PatchLoader:
    """Batches of patches from a dataset or a list of cases, as MONAI's `DataLoader` gives them. See :doc:`loader`.

    It accelerates the chain, prepares the front of it at once, and then cuts batches on threads, a few ahead.

    Args:
        cases: a dataset, which brings its own chain; or a list of MONAI's dictionaries, of paths or of arrays.
        chain: a `Compose` or a list of transforms, or the result of `accelerate`. It follows that of a dataset.
        batch_size: the number of cases in a batch. Each gives as many patches as its cropper cuts.
        dataset: another name for `cases`, as in `DataLoader`.
        cache_rate: the share of the cases that are kept once they are prepared; by default all, or those that a
            `CacheDataset` keeps. Any other is prepared for each batch that takes it. It does not change the batches.
        device: where the batches go. By default they stay where the chain puts them.
        cache_dir: keep the prepared cases in this patch cache, and not in memory.
        gpu_memory: how many bytes of volumes may stay on a CUDA device; by default, all loaders share a tenth of it.
        num_threads: by default as many as torch uses, up to 8. It does not change the batches.
        seed: batches are a function of it, the epoch, the position and the rank. By default it is drawn from torch.
        shuffle: take the cases in a new order in each epoch. That is the default, except for a dataset that has no
            random step, such as one for validation.
        sampler: gives the order of the cases and this rank's share of them, as in `DataLoader`.
        steps: the number of batches in an epoch; by default, as many as it takes to use each case once.
        weights: draw cases in proportion to these numbers, with replacement.
        fixed: give the same batches in every epoch, for validation.
        balance: have the shares of the label cropper hold over all cases, not only inside each.
        shard: under `torch.distributed`, share the cases among the ranks. Pass False if only one rank has this loader.
            The default is that of `shuffle`.
        progress: show a progress bar while the cases are prepared.
        drop_last: leave out the last batch of an epoch if it has fewer cases.
        collate_fn: makes a batch of the list of what the chain gave for each case, as in MONAI's loader. The default
            is a `PatchCollate`.
        num_workers: stands for `num_threads`, up to 8. With 0, that keeps its default.
        pin_memory: put batches that stay on the host into pinned memory, if there is a CUDA device.
        generator: the default `seed` is drawn from it.
        allow: the name of a rule, or several, whose input is to give MONAI's result and not be refused.
        **worker_options: the keywords of MONAI's and torch's loaders that concern their workers, such as
            ``persistent_workers`` and ``prefetch_factor``. They have no effect.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> crop = RandCropByPosNegLabeld(["image", "label"], "label", 4, num_samples=3)
        >>> [tuple(batch["image"].shape) for batch in PatchLoader([case] * 3, [crop], batch_size=2, progress=False)]
        [(6, 1, 4, 4), (3, 1, 4, 4)]
    """

    batch_sampler = None  # Lightning looks at it in any loader that has a sampler
    _rendezvous: Rendezvous | None  # the latest check between the ranks, unless a state was loaded since

    def __init__(
        self,
        cases: Any = None,
        chain: Any = None,
        batch_size: int = 1,
        *,
        dataset: Any = None,
        cache_rate: float | None = None,
        device: str | torch.device | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        gpu_memory: float | None = None,
        num_threads: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        steps: int | None = None,
        weights: Sequence[float] | None = None,
        fixed: bool = False,
        balance: bool = False,
        shard: bool | None = None,
        progress: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        generator: torch.Generator | None = None,
        allow: Allow = None,
        **worker_options: Any,
    ) -> None:
        require_acceptable(worker_options)
        if (cases is None) == (dataset is None):
            raise TypeError("PatchLoader takes either a dataset, or a list of cases and their chain.")
        if sampler is not None and (shuffle or steps is not None or weights is not None):
            raise ValueError(
                "A sampler decides which cases come, and in which order. Leave out shuffle, steps and weights."
            )
        if not (collate_fn is None or callable(collate_fn)):
            raise TypeError(f"collate_fn must be a function of a list of samples, got {collate_fn!r:.100}.")
        self._allowed = checked_allow(allow)
        self._given = (dataset if cases is None else cases), chain
        source = source_of(*self._given)
        # A dataset for validation or prediction is served as DataLoader serves it: whole, and in order.
        is_for_training = chain is not None or source.is_random
        self.batch_size = whole_number(batch_size, "batch_size")
        self._order = OrderOptions(
            self.batch_size,
            is_for_training if shuffle is None else shuffle,
            None if steps is None else whole_number(steps, "steps"),
            weights,
            bool(drop_last),
            sampler,
            fixed,
        )
        self._shard = sampler is None and (is_for_training if shard is None else shard)
        self._device, self._fixed, self._balances = checked_device(device), fixed, balance
        self._gpu = self._device if self._device is not None and self._device.type == "cuda" else None
        self._gpu_worker: GpuWorker | None = None
        self._collate_fn = PatchCollate() if collate_fn is None else collate_fn
        self._pins = pin_memory and self._gpu is None and torch.cuda.is_available()
        self._storage = Storage(
            None if cache_rate is None else number(cache_rate, "cache_rate", 0, 1),
            cache_dir,
            None if gpu_memory is None else number(gpu_memory, "gpu_memory"),
            progress,
        )
        self._wanted_threads = (
            min(whole_number(num_workers, "num_workers", 0) or thread_count(), DEFAULT_MAX_THREADS)
            if num_threads is None
            else whole_number(num_threads, "num_threads")
        )
        self._seed_is_given = seed is not None
        self._seed = (
            int(torch.randint(2**62, (), generator=generator)) if seed is None else whole_number(seed, "seed", 0)
        )
        self._at = Cursor()
        self._waits = Waits()
        if source.is_opaque:
            self._wanted_threads = 1
            warn_of_opaque(source)
        self._open(source)

    def _open(self, source: Source) -> None:
        """Prepare the cases of `source`, and make batches of them from now on."""
        self._source, self._schedule = source, self._order.schedule(len(source.cases))
        self._rendezvous, self._whole_passes = None, 0
        place = self._place()
        self._schedule.length(place.ranks)
        # With a cache on disk, one rank may well make its loader before the others.
        if place.ranks > 1 and not self._storage.patch_cache(source):
            self._meet(place, must_meet=True)
        with torch.cuda.device(self._gpu) if self._gpu else nullcontext(), naming_gpu_memory():
            chain = source.chain if isinstance(source.chain, StagedChain) else StagedChain(source.chain, self._allowed)
            chain, start = with_random_steps_uncached(chain, source.cases), time.perf_counter()
            self._prepared, self._resident = self._storage.prepare(
                source, chain, self._wanted_threads, place, self._gpu
            )
            self._preparing_seconds = time.perf_counter() - start
            self._front_digest = front_digest(chain) if source.runs_whole_chain else None
            self._start(chain)
            if self._gpu_worker is not None:
                with keeping_global_generators():
                    self._gpu_worker.check(partial(trial_batch, self._setup))
            if self._fixed:
                warn_of_global_draws(chain.rest, lambda: self._prepared.open(0, ())[0])

    def _start(self, chain: StagedChain) -> None:
        """Make batches from now on with the rest of `chain`, whose front has made the prepared cases."""
        rest = chain.rest
        opaque = with_steps(rest, [stage for stage in rest.transforms if not isinstance(stage, Fused)])
        warn_of_unseeded_steps(opaque)
        copies = PerThread(own_copy(opaque, {}))
        threads = threads_for(copies, self._wanted_threads)
        listed = chain.box_keys
        ours = self._collate_fn if type(self._collate_fn) is PatchCollate else None
        collate = (ours or PatchCollate())._for_loader(
            BufferPool(4 * (threads + 2), mapped=True), bool(self._gpu) or self._pins, listed
        )
        balance = self._balance(next(iter(rest.transforms), None)) if self._balances else None
        other_fn, scratch = None if ours else self._collate_fn, BufferPool(SCRATCH_BUFFERS * threads, mapped=True)
        if other_fn is not None and self._pins:
            other_fn = partial(_collated_and_pinned, other_fn)
        self._on_host: dict[int, str] = {}
        self._metadata = metadata_keys(chain.whole)
        # Torch lets several threads use the host and CUDA. Any other device gets its batches in the caller's thread.
        device = self._device if self._device is None or self._device.type in ("cpu", "cuda") else None
        setup = Setup(
            rest,
            self._source.names,
            self._prepared,
            balance,
            device,
            collate,
            other_fn,
            scratch,
            self._metadata,
            self._on_host,
            chain.allowed,
        )
        if self._gpu is not None:
            fault = None if self._gpu_worker is None else self._gpu_worker.fault
            self._gpu_worker = GpuWorker(self._gpu, partial(_sent, self._gpu, self._metadata), fault)
        self._setup, self._prefetcher = setup, Prefetcher(BatchWorkers(setup, copies).make, threads, self._gpu_worker)
        self._chain, self._opaque, self._settings = chain, opaque, settings_of(as_written(chain.whole))
        # A user's code may read values that change between two epochs, and that no copy of it holds.
        rerun = chain.whole if isinstance(self._prepared, PartlyKept) else opaque
        self._works_ahead = not (is_users_code(rerun) or self._source.is_opaque or self._order.sampler is not None)
        is_users = self._given[1] is None
        self.dataset = (
            self._source.dataset if is_users else PreparedDataset(self._source.cases, chain.whole, self._prepared)
        )

    def _balance(self, first: object) -> Balance:
        steps = first.groups[0].steps if isinstance(first, Fused) else ()
        step = next((step for step in steps if step.crop), None)
        keys = step.crop.index_keys if step and step.crop else ()
        return Balance(
            step, (self._prepared.open(at, keys)[0] for at in range(self._schedule.cases)), self._schedule.weights
        )

    def _follow_edits(self) -> None:
        """Take on what the user has changed in the dataset or the chain since the latest pass began."""
        source = source_of(*self._given)
        is_edited = (settings := settings_of(as_written(source.chain))) != self._settings
        current = self._chain.recompiled(source.chain) if is_edited else self._chain
        if not source.has_cases_of(self._source):
            self._open(replace(source, chain=current))
        elif source.runs_whole_chain and front_digest(current) != self._front_digest:
            cause = "A step in the cached front of the chain has changed, or a value that it reads"
            warn_once(self, "front", f"{cause}, so all cases are prepared again. Move that step after the crop.")
            self._open(replace(source, chain=current))
        elif is_edited and front_digest(current) == front_digest(self._chain):
            self._start(current)
        elif is_edited:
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
    def sampler(self) -> Any:
        """It lists the cases of the next epoch, and trainers announce each epoch to its `set_epoch`."""
        if not isinstance(schedule := self._schedule, Schedule):
            return schedule.sampler

        def cases() -> Iterator[int]:
            epoch = 0 if self._fixed else self._at.epoch + self._at.has_begun
            return itertools.chain.from_iterable(self._schedule.batches(self._seed, epoch, *self._place()))

        def set_epoch(epoch: int) -> None:
            self._at.follow(epoch, len(self))

        return EpochSampler(set_epoch, cases, schedule.cases_per_rank(self._place().ranks))

    def _place(self) -> RankInfo:
        return rank_info(self._shard)

    def _meet(self, place: RankInfo, must_meet: bool) -> None:
        """Check that the ranks agree. They take the seed of rank 0, unless different ones were given and do no harm."""
        schedule = self._schedule
        assert isinstance(schedule, Schedule)
        settings = {
            "the length": len(self),
            "the order": "weighted" if schedule.weights is not None else "shuffled" if schedule.shuffle else "as given",
            "the epoch and the position": ["fixed" if self._fixed else self._at.epoch, self._at.position],
        }
        rendezvous = Rendezvous.next(place)
        seed = rendezvous.agree(self._source.names, settings, self._seed, must_meet)
        if seed is not None and (schedule.permutes or not self._seed_is_given):
            self._seed = seed
        self._rendezvous, self._whole_passes, self._seed_is_given = rendezvous, 0, True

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
        self._seed, self._seed_is_given, self._rendezvous = seed, True, None

    def _layout(self) -> dict[str, int]:
        return {
            "cases": self._schedule.cases,
            "batch_size": self.batch_size,
            "length": len(self),
            "ranks": self._place().ranks,
        }

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._schedule, Schedule) and (announced := self._schedule.announced_epoch()) is not None:
            self._at.follow(announced, len(self))
        elif self._at.has_begun:  # the last pass was left early
            self.set_epoch(self._at.epoch + 1)
        self._follow_edits()
        place = self._place()
        if place.ranks > 1 and self._rendezvous is None:
            self._meet(place, must_meet=not self._seed_is_given)
        epoch, first, length = self._at.epoch, self._at.position, self._at.end or len(self)
        self._at.has_begun = True
        batches = self._prefetcher.results(self._tasks(epoch, first, place, self._works_ahead), length - first)
        with closing(batches), naming_gpu_memory():
            asked, checks = time.perf_counter(), deque[tuple[DeferredCheck, str]]()
            for position, batch in enumerate(batches, first + 1):
                self._waits.add(batch.seconds, (arrived := time.perf_counter()) - asked)
                self._at.epoch, self._at.position, self._at.has_begun = epoch, position, True
                if position == length:
                    self._end_pass(place)
                checks += batch.checks
                settle(checks, must_wait=position == length)
                yield self._handed_over(batch)
                self._waits.elapsed += (asked := time.perf_counter()) - arrived

    def _handed_over(self, batch: Batch) -> Any:
        if self._device is not None and self._device.type not in ("cpu", "cuda"):
            return on_device(batch.values, self._device, self._metadata)
        return batch.values

    def _end_pass(self, place: RankInfo) -> None:
        epoch = 0 if self._fixed else self._at.epoch
        self.set_epoch(self._at.epoch + 1)
        if place.ranks > 1 and self._rendezvous is not None and self._schedule.permutes:
            self._whole_passes += 1
            self._rendezvous.compare_pass(self._whole_passes, f"epoch {epoch} of seed {self._seed}")

    def _tasks(self, first_epoch: int, first: int, place: RankInfo, goes_on: bool) -> Iterator[Any]:
        """The seed and the cases of each batch from here on, also of later epochs if it `goes_on`."""
        rank = rank_info(self._shard or self._order.sampler is not None).rank
        for epoch in itertools.count(first_epoch) if goes_on else [first_epoch]:
            seeded, start = 0 if self._fixed else epoch, first if epoch == first_epoch else 0
            for position, cases in enumerate(self._schedule.batches(self._seed, seeded, *place, start), start + 1):
                yield (self._seed, seeded, position, rank + 1), cases

    def _advice_for_a_gpu(self) -> list[str]:
        if self._gpu_worker is None:
            return []
        if self._gpu_worker.fault is not None:
            return [self._gpu_worker.fault]
        return [
            f"{name} draws on the host and sends its noise, which accelerate(chain, fast_noise=True) spares."
            for name in self._chain.slow_noise
        ]

    def _upcoming(self, count: int) -> Iterator[list[Any]]:
        """The samples of the next batches, each with its history. Nothing that the loader will give depends on this."""
        if isinstance(self._schedule, Schedule):
            tasks = self._tasks(self._at.epoch, self._at.position, self._place(), goes_on=True)
        else:  # asking a sampler would move it on
            order = Schedule(self._schedule.cases, self.batch_size, True, count, None, False)
            tasks = (((self._seed, 0, at), own) for at, own in enumerate(order.batches(self._seed, 0, 0, 1)))
        setup = replace(self._setup, collate_fn=samples_in, keeps_history=True)
        workers = BatchWorkers(setup, PerThread(own_copy(self._opaque, {})))
        for task in itertools.islice(tasks, count):
            with keeping_global_generators():
                (batch,) = Prefetcher(workers.make, 1, self._gpu_worker).results([task], 1)
            yield batch.values

    def preview(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of patches from the next few batches, which is also saved if you give a `path`.

        Each has its label overlaid, and names its case and the random steps that fired. The loader does not move on.
        """
        if not self._at.has_begun:
            self._follow_edits()
        figure = figure_of(self._upcoming(PREVIEWED_PATCHES), self._chain.label_keys)
        if path is not None:
            figure.savefig(path, dpi=100)
        return figure

    def summary(self) -> str:
        """The report of the chain, where the data lives, how long each step took, and the classes of the patches.

        For those it makes the next batches, for about two seconds at most. The loader does not move on.
        """
        names = self._chain.stage_names
        lines = [str(self._chain.report), "", f"{self._schedule.cases:,} cases are {self._prepared}."]
        lines += [*self._resident, *self._on_host.values(), *self._advice_for_a_gpu()]
        if spent := self._chain.front_seconds:
            lines.append(f"Preparing them took {self._preparing_seconds:.3f} s. All threads have so far spent:")
            lines += time_table(spent, names)
        lines += self._waits.lines(self._prefetcher.threads, names)
        if self._chain.makes_patches:
            lines += class_lines(self._upcoming(COUNTED_PATCHES), self._chain.label_keys)
        return "\n".join(lines)


def _collated_and_pinned(collate_fn: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    return pinned(collate_fn(samples))


def _sent(device: torch.device, metadata: Collection[Hashable], batch: Batch) -> Batch:
    return batch._replace(values=on_device(batch.values, device, metadata))
