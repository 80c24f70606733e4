"""`PatchLoader`: from a list of cases to batches on the device."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

import torch

from .._core.checks import number, whole_number
from .._core.threads import thread_count
from .._core.warnings import warn_once
from ..compiler.staged import StagedChain, as_written
from ..rules.rule import Allow, checked_allow
from .balance import Balance
from .batches import Batches, BatchOptions
from .collate import PatchCollate
from .datasets import Source, require_acceptable, source_of, warn_of_opaque
from .devices import checked_device
from .edits import front_digest, settings_of, values_of_front
from .epochs import Epochs, OrderOptions
from .gpu_cache import move_to_device, naming_gpu_memory
from .parts import PreparedDataset
from .preview import PREVIEWED_PATCHES, figure_of
from .ranks import ALONE, RankInfo
from .storage import Storage
from .summary import COUNTED_PATCHES, Waits, chain_lines, class_lines, gpu_advice, preparation_lines, startup_lines
from .users_steps import runs_users_code, warn_of_global_draws

DEFAULT_MAX_THREADS = 8  # beyond this, they mostly wait for the GIL


class PatchLoader:
    """Batches of patches from a dataset or a list of cases, as MONAI's `DataLoader` gives them. See :doc:`loader`.

    It accelerates the chain, runs the front of it once for each case, and cuts batches on threads, a few ahead.

    Args:
        cases: a dataset, which brings its own chain; or a list of MONAI's dictionaries, of paths or of arrays.
        chain: a `Compose` or a list of transforms, or the result of `accelerate`. It follows that of a dataset.
        batch_size: the number of cases in a batch. Each gives as many patches as its cropper cuts.
        dataset: another name for `cases`, as in `DataLoader`.
        cache_rate: the share of the cases that are kept once they are prepared; by default all that fit, or those
            that a `CacheDataset` keeps. Any other is prepared for each batch. It does not change the batches.
        device: where the batches go. By default they stay where the chain puts them.
        cache_dir: keep the prepared cases in this patch cache, and not in memory.
        gpu_memory: how many bytes of volumes may stay on a CUDA device; by default, all loaders share a tenth of it.
        num_threads: by default as many as torch uses, up to 8. It does not change the batches.
        seed: batches are a function of it, the epoch, the position and the rank. By default it is drawn from torch.
        shuffle: take the cases in a new order in each epoch. That is the default only for a list of cases whose
            chain is random.
        sampler: gives the order of the cases and this rank's share of them, as in `DataLoader`.
        steps: the number of batches in an epoch; by default, as many as it takes to use each case once.
        weights: draw cases in proportion to these numbers, with replacement.
        fixed: give the same batches in every epoch, for validation.
        balance: have the shares of the label cropper hold over all cases, not only inside each.
        shard: under `torch.distributed`, share the cases among the ranks. That is the default if their order is
            random and not `fixed`. Pass False if only one rank has such a loader.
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
        self._given = (dataset if cases is None else cases), chain
        source = source_of(*self._given)
        self.batch_size, self.drop_last = whole_number(batch_size, "batch_size"), bool(drop_last)
        steps = None if steps is None else whole_number(steps, "steps")
        order = OrderOptions(self.batch_size, shuffle, steps, weights, self.drop_last, sampler, fixed, shard)
        drawn = int(torch.randint(2**62, (), generator=generator)) if seed is None else whole_number(seed, "seed", 0)
        self._epochs = Epochs(order, source, drawn, is_given=seed is not None)
        self._storage = Storage(
            None if cache_rate is None else number(cache_rate, "cache_rate", 0, 1), cache_dir, progress
        )
        threads = (
            min(whole_number(num_workers, "num_workers", 0) or thread_count(), DEFAULT_MAX_THREADS)
            if num_threads is None
            else whole_number(num_threads, "num_threads")
        )
        device = checked_device(device)
        self._options = BatchOptions(
            1 if source.is_opaque else threads,
            device,
            PatchCollate() if collate_fn is None else collate_fn,
            pin_memory and (device is None or device.type != "cuda") and torch.cuda.is_available(),
        )
        self._gpu_memory = None if gpu_memory is None else number(gpu_memory, "gpu_memory")
        self._order, self._balances, self._waits = order, balance, Waits()
        if source.is_opaque:
            warn_of_opaque(source)
        # With a cache on disk, one rank may well make its loader before the others.
        if not self._storage.patch_cache(source):
            self._epochs.meet(must_meet=True)
        self._open(source, StagedChain(source.chain, checked_allow(allow)), self._epochs.place)

    def _open(self, source: Source, chain: StagedChain, place: RankInfo) -> None:
        """Prepare the cases of `source`, together with the other ranks of `place`, and make batches of them."""
        began, is_for_training = time.perf_counter(), source.is_random and not self._order.fixed
        values = values_of_front(chain)
        with torch.cuda.device(gpu) if (gpu := self._options.gpu) else nullcontext(), naming_gpu_memory():
            self._chain, self._prepared = self._storage.prepare(
                source, chain, self._options.threads, place, is_for_training
            )
            self._resident: list[str] = []
            self._move_to_gpu()
            self._starting_seconds = time.perf_counter() - began
            self._front_digest, self._front_is_users = front_digest(self._chain), runs_users_code(self._chain.front())
            keeps_results = not (self._prepared.keeps_none or self._prepared.uses_cache_of_dataset)
            # What has changed while the cases were prepared is a counter or a log.
            self._front_values = values & values_of_front(self._chain) if keeps_results else set()
            self._start(self._chain)
            self._batches.check_gpu()
            if self._order.fixed:
                warn_of_global_draws(self._chain.rest, lambda: self._prepared.open(0, ())[0])

    def _move_to_gpu(self) -> None:
        """Move the volumes of the cases that were prepared since the last time."""
        if (gpu := self._options.gpu) and self._prepared.are_new and self._prepared.source.is_stored:
            first = next(iter(self._chain.rest.transforms), None)
            with naming_gpu_memory():
                self._resident = move_to_device(self._prepared, first, gpu, self._gpu_memory)
            torch.cuda.synchronize(gpu)  # the side stream reads them, whichever stream or thread has written them

    def _start(self, chain: StagedChain) -> None:
        """Make batches from now on with the rest of `chain`, whose front has made the prepared cases."""
        balance = Balance(chain.rest, self._prepared, self._epochs.schedule.weights) if self._balances else None
        fault = self._batches.gpu_fault if hasattr(self, "_batches") else None
        self._batches: Batches = Batches(chain, self._prepared, balance, self._options, fault)
        self._chain, self._settings = chain, settings_of(as_written(self._prepared.source.chain))

    def _follow_edits(self) -> None:
        """Take on what the user has changed in the dataset, its files or its chain since the latest pass began."""
        source, earlier = source_of(*self._given), self._prepared.source
        self._epochs.follow(source)
        is_edited = settings_of(as_written(source.chain)) != self._settings
        fresh = self._chain.recompiled(source.chain) if is_edited else None
        chain = self._chain if fresh is None else fresh.with_front_ending_as(self._chain)
        has_other_front = (is_edited or self._front_is_users) and front_digest(chain) != self._front_digest
        has_other_front |= bool(self._front_values and self._front_values - values_of_front(chain))
        if has_other_front and not (self._prepared.keeps_none or self._prepared.uses_cache_of_dataset):
            cause = "A step in the cached front of the chain has changed, or a value that it reads"
            warn_once(self, "front", f"{cause}, so all cases are prepared again. Move that step after the crop.")
        if has_other_front or not _has_cache_of(source, earlier):
            self._open(source, fresh or self._chain.recompiled(source.chain), ALONE)
            return
        self._prepared.begin_pass(source, self._storage.kept(source))
        if is_edited or (self._balances and not all(map(self._prepared.is_unchanged, range(len(source.cases))))):
            self._start(chain)
        self._batches.forget_stale()
        self._move_to_gpu()

    @property
    def dataset(self) -> Any:
        """The one that was given. With a `chain`, it is one that gives what that makes of each case."""
        given, chain = self._given
        return (
            given if chain is None else PreparedDataset(self._prepared.source.cases, self._chain.whole, self._prepared)
        )

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any]:
        return self._options.collate_fn

    @property
    def sampler(self) -> Any:
        """It lists the cases of the next epoch, and trainers announce each epoch to its `set_epoch`."""
        return self._epochs.sampler

    def __len__(self) -> int:
        return self._epochs.length_for(len(self._given[0]))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position that was just loaded for that epoch is kept."""
        self._epochs.at.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Plain values, from which `load_state_dict` resumes after the last batch that was handed over."""
        return self._epochs.state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Have the next pass go on where `state` was taken."""
        self._epochs.load(state)

    def __iter__(self) -> Iterator[Any]:
        epochs = self._epochs
        epochs.move_to_next_pass()
        self._follow_edits()
        epochs.meet(must_meet=False)
        epoch, first, length = epochs.at.epoch, epochs.at.position, epochs.at.end or epochs.length
        if first >= length:  # this rank has no case, or none left
            epochs.at.next_epoch(is_finished=True)
            return
        epochs.at.has_begun = True
        with closing(self._batches.made(epochs.requests(self._works_ahead), length - first, self._waits)) as batches:
            for position, batch in enumerate(batches, first + 1):
                epochs.at.hand_over(epoch, position, length)
                yield batch
        epochs.at.finish(epoch, length)

    @property
    def _works_ahead(self) -> bool:
        """Whether batches for the next epoch may be made in this one: only if we will see what changes between them."""
        source, prepared = self._prepared.source, self._prepared
        is_known = source.is_stored and prepared.keeps_all and self._order.sampler is None
        may_read_files = self._front_is_users and bool(self._storage.patch_cache(source))
        return is_known and not (self._batches.runs_users_code or may_read_files)

    def _upcoming(self, count: int) -> Iterator[list[Any]]:
        return self._batches.with_history(self._epochs.upcoming(count))

    def preview(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of patches from the next few batches, which is also saved if you give a `path`.

        Each has its label outlined, and names its case and the random steps that fired. The loader does not move on.
        """
        if not self._epochs.at.has_begun:
            self._follow_edits()
        figure = figure_of(self._upcoming(PREVIEWED_PATCHES), self._chain.label_keys)
        if path is not None:
            figure.savefig(path, dpi=100)
        return figure

    def summary(self) -> str:
        """The report of the chain, where the data lives, how long each step took, and the classes of the patches.

        For those it makes the next batches, for about two seconds at most. The loader does not move on.
        """
        chain, batches = self._chain, self._batches
        lines = [*chain_lines(chain, self._prepared), *self._resident, *batches.setup.on_host.values()]
        if self._options.gpu is not None:
            lines += gpu_advice(chain, batches.gpu_fault)
        lines += preparation_lines(chain, self._prepared, self._starting_seconds)
        lines += [*self._waits.lines(batches.threads, chain.stage_names), *startup_lines()]
        if chain.makes_patches:
            lines += class_lines(self._upcoming(COUNTED_PATCHES), chain.label_keys)
        return "\n".join(lines)


def _has_cache_of(source: Source, other: Source) -> bool:
    """Whether the datasets of both cache equally many steps in the same place."""
    first, second = ((len(each.cached_steps), bool(each.cached), each.patch_cache) for each in (source, other))
    return first == second and source.is_opaque == other.is_opaque
