"""Which cases a loader keeps once they are prepared, and where."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..compiler.staged import StagedChain
from .datasets import Source
from .gpu_cache import move_to_device
from .prepared import Front, InMemory, OnDisk, PartlyKept, Prepared
from .ranks import RankInfo
from .trial import watching_for_draws


class Storage(NamedTuple):
    """The options of a loader that say where prepared cases are kept. Where one is None, the dataset decides."""

    cache_rate: float | None
    cache_dir: str | os.PathLike[str] | None
    gpu_memory: float | None
    progress: bool

    def patch_cache(self, source: Source) -> Mapping[str, Any]:
        """The arguments of the `PatchCacheDataset` that is to hold the cases; none if they are kept in memory."""
        return source.patch_cache if self.cache_dir is None else {"cache_dir": self.cache_dir}

    def kept(self, source: Source) -> Sequence[int]:
        """The positions of the cases that are kept. As in `CacheDataset`, a `cache_rate` takes the first ones."""
        if source.is_opaque and self.cache_dir is None:
            return ()
        if self.cache_rate is not None:
            return range(int(len(source.cases) * self.cache_rate))
        return range(len(source.cases)) if source.kept is None or self.cache_dir is not None else sorted(source.kept)

    def prepare(
        self, source: Source, chain: StagedChain, threads: int, place: RankInfo, gpu: torch.device | None
    ) -> tuple[Prepared, list[str]]:
        """The prepared cases, and a line for each GPU that holds some."""
        steps, rest = chain.front(), chain.rest
        remainder, kept = chain.front_after(source.cached_steps), self.kept(source)
        cached = source.cached if remainder is not None else {}
        front = Front(source.cases, steps, cached, steps if remainder is None else remainder)
        progress = self.progress and not place.rank
        prepared: Prepared | None = None
        with watching_for_draws(steps):
            if kept and (arguments := self.patch_cache(source)):
                prepared = OnDisk(source.cases, kept, chain.whole, arguments, threads, progress)
            elif kept:  # what another rank sent would be a second copy of what the dataset has cached
                prepared = InMemory(front, kept, threads, progress, *(RankInfo(0, 1) if source.cached else place))
        if prepared is None or len(kept) < len(source.cases):
            prepared = PartlyKept(front, kept, prepared)
        if gpu is None or source.is_opaque:
            return prepared, []
        lines = move_to_device(prepared, kept, next(iter(rest.transforms), None), gpu, self.gpu_memory)
        torch.cuda.synchronize(gpu)  # the side stream reads them, whichever stream or thread has written them
        return prepared, lines
