"""Which cases a loader keeps once they are prepared, and where."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..compiler.staged import StagedChain
from ..runtime.hidden_draws import watching_generators
from .datasets import Source
from .memory import MemoryBudget
from .prepared import PreparedCases
from .ranks import ALONE, RankInfo, gathering
from .users_steps import ending_before_random_step, ending_before_users_step, users_steps_to_keep

# Of the free memory. A script that asked for no cache may need much of it for itself.
_UNASKED_SHARE, _ASKED_SHARE = 0.5, 0.9


class Storage(NamedTuple):
    """The options of a loader that say where prepared cases are kept. Where one is None, the dataset decides."""

    cache_rate: float | None
    cache_dir: str | os.PathLike[str] | None
    progress: bool

    def patch_cache(self, source: Source) -> Mapping[str, Any]:
        """The arguments of the `PatchCacheDataset` that is to hold the cases; none if they are kept in memory."""
        return source.patch_cache if self.cache_dir is None else {"cache_dir": self.cache_dir}

    def kept(self, source: Source) -> Collection[int]:
        """The positions of the cases that are kept. As in `CacheDataset`, a `cache_rate` takes the first ones."""
        if source.is_opaque and self.cache_dir is None:
            return ()
        if self.cache_rate is not None:
            return range(int(len(source.cases) * self.cache_rate))
        return range(len(source.cases)) if source.kept is None or self.cache_dir is not None else source.kept

    def prepare(
        self, source: Source, chain: StagedChain, threads: int, place: RankInfo, is_for_training: bool
    ) -> tuple[StagedChain, PreparedCases]:
        """`chain` with a front whose result may be kept, and the cases after that front.

        A dataset that is not for training, and has asked for no cache, has each case prepared when it is first needed.
        """
        kept, disk = self.kept(source), self.patch_cache(source)
        takes_users_steps = source.dataset is None or self.cache_dir is not None
        suspects = users_steps_to_keep(chain, source)
        if suspects and takes_users_steps:
            chain = ending_before_random_step(chain, suspects, source.cases[0])
        elif suspects:
            chain = ending_before_users_step(chain, suspects[0], is_slow=bool(kept))
        is_asked = bool(takes_users_steps or disk or source.kept is not None or self.cache_rate is not None)
        # What another rank sent would be a second copy of what the dataset has cached.
        sharing = place if source.is_stored and not source.cached and not disk else ALONE
        while True:
            prepared = PreparedCases(source, chain, MemoryBudget(_ASKED_SHARE if is_asked else _UNASKED_SHARE), disk)
            prepared.begin_pass(source, kept)
            if not (kept and (is_asked or is_for_training)):
                return chain, prepared
            with watching_generators() as drawn:
                prepared.prepare(threads, self.progress and not place.rank, sharing)
            suspects = users_steps_to_keep(chain, source)
            if not (suspects and _on_any_rank(bool(drawn), sharing)):
                return chain, prepared
            # A step may be random for only some cases. Or else another thread has drawn, and no trial finds one.
            for position in sorted(kept):
                if (shorter := ending_before_random_step(chain, suspects, source.cases[position])) is not chain:
                    prepared.remove_entry(position)  # so that the next run prepares it, and finds the step too
                    chain = shorter
                    break
            else:
                return chain, prepared


def _on_any_rank(is_so: bool, place: RankInfo) -> bool:
    if place.ranks == 1:
        return is_so
    with gathering() as from_all:
        return any(from_all(is_so))
