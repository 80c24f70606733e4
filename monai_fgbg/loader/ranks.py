"""What the ranks of a distributed run must agree on, so that between them they see each case once."""

from __future__ import annotations

import json
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import distributed

from .._core.interop import store_of_ranks
from .._core.warnings import warn
from ..cache.array_digest import replacing, sketch
from ..cache.fingerprint import digest

PATIENCE_SECONDS = 20.0
_SAMPLED_BYTES = 1 << 14
_ALONE = "Every rank must make this loader and go through it. Pass shard=False if only some do."


class RankInfo(NamedTuple):
    """The `rank` of this process among so many `ranks`."""

    rank: int
    ranks: int


def rank_info(shard: bool) -> RankInfo:
    """This process's place among those that share the cases out. Without `shard` or a process group, it is alone."""
    if shard and distributed.is_available() and distributed.is_initialized():
        return RankInfo(distributed.get_rank(), distributed.get_world_size())
    return RankInfo(0, 1)


class Rendezvous(NamedTuple):
    """One check between the ranks. As with a collective, the n-th of one rank meets the n-th of each other."""

    place: RankInfo
    name: str

    @classmethod
    def next(cls, place: RankInfo) -> Rendezvous:
        return cls(place, f"monai_fgbg/{store_of_ranks().add(f'monai_fgbg/meetings of {place.rank}', 1)}")

    def agree(self, cases: Sequence[Any], settings: Mapping[str, Any], seed: int, must_meet: bool) -> int | None:
        """The seed of rank 0, or a ValueError on every rank. None if some rank does not come and we can go on alone."""
        named = digest([replacing(case, sketch) for case in cases])
        own = {"settings": {"the number of cases": len(cases), **settings}, "cases": named, "seed": seed}
        if (told := self._gather("facts", own, must_meet)) is None:
            return None
        same_cases = len({each["cases"] for each in told}) == 1
        if not same_cases and len({each["settings"]["the number of cases"] for each in told}) == 1:
            # Each machine may have its copy of the data in another folder.
            contents = self._gather("contents", digest([replacing(case, _by_content) for case in cases]), True)
            same_cases = len(set(contents or ())) == 1
        if not same_cases:
            raise ValueError(
                "The ranks were given different cases, or the same cases in different orders. PatchLoader shares them "
                "out itself, so give every rank the same, sorted list. If each rank is to have a list of its own, as "
                "from partition_dataset(even_divisible=True), pass shard=False."
            )
        for name in own["settings"]:  # type: ignore[attr-defined]
            values = [each["settings"][name] for each in told]
            if values.count(values[0]) < len(values):
                raise ValueError(
                    f"The ranks differ in {name} of their PatchLoader ({values!r:.200}), so they would lose cases or "
                    "wait for each other. Give them the same options and state, or pass shard=False."
                )
        return int(told[0]["seed"])

    def compare_pass(self, number: int, order: str) -> None:
        """Warn if another rank went through its pass `number` in another `order`. Nobody waits for this."""
        first = store_of_ranks().compare_set(f"{self.name}/pass {number}", "", order).decode()
        if first != order:
            warn(
                f"Rank {self.place.rank} has gone through {order} and another through {first}, so some cases were "
                "missed. A pass that only one rank began counts as an epoch there. Call set_epoch on every rank "
                "before each pass, and load a state on all of them."
            )

    def _gather(self, topic: str, value: Any, must_meet: bool) -> list[Any] | None:
        store, start, has_warned = store_of_ranks(), time.monotonic(), False
        keys = [f"{self.name}/{topic}/{rank}" for rank in range(self.place.ranks)]
        store.set(keys[self.place.rank], json.dumps(value))
        while not store.check(keys):
            waited = time.monotonic() - start
            if waited > store.timeout.total_seconds():
                raise TimeoutError(f"The other ranks have not come to this PatchLoader in {waited:.0f} s. {_ALONE}")
            if waited > PATIENCE_SECONDS and not has_warned:
                action = "is still waiting" if must_meet else "goes on without checking its cases and seed"
                warn(
                    f"The other ranks have not come to this PatchLoader, and rank {self.place.rank} {action}. {_ALONE}"
                )
                has_warned = True
                if not must_meet:
                    return None
            time.sleep(min(0.001 + waited / 10, 0.2))
        return [json.loads(store.get(key)) for key in keys]


def _by_content(value: Any) -> Any:
    """For a path, what stays the same when its file is copied."""
    if not (isinstance(value, (str, os.PathLike)) and os.path.exists(value)):
        return sketch(value)
    name = os.path.basename(os.path.normpath(value))
    if os.path.isdir(value):
        return name, [_by_content(entry.path) for entry in sorted(os.scandir(str(value)), key=str) if entry.is_file()][
            :8
        ]
    with open(value, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        return name, size, zlib.crc32(file.read(_SAMPLED_BYTES))
