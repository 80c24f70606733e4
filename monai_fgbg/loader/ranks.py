"""What the ranks of a distributed run must agree on, so that between them they see each case once."""

from __future__ import annotations

import json
import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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


ALONE = RankInfo(0, 1)


def rank_info(shard: bool) -> RankInfo:
    """This process's place among those that share the cases out. Without `shard` or a process group, it is alone."""
    if shard and distributed.is_available() and distributed.is_initialized():
        return RankInfo(distributed.get_rank(), distributed.get_world_size())
    return ALONE


@contextmanager
def gathering() -> Iterator[Callable[[Any], list[Any]]]:
    """Yields a function that sends an object to all ranks, and returns those of all.

    They talk on the CPU. NCCL would send through the current GPU, which is GPU 0 on every rank unless a script sets it.
    """
    group = distributed.new_group(backend="gloo")

    def from_all(value: Any) -> list[Any]:
        gathered: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(gathered, value, group)
        return gathered

    yield from_all
    distributed.destroy_process_group(group)


def longest_part(place: RankInfo, cases: Sequence[Any], length: int, must_meet: bool) -> int | None:
    """None if all ranks have the same `cases`. If each has a part of its own, the greatest `length` of their loaders.

    Anything else raises a ValueError on every rank.
    """
    meeting = _next_meeting(place, "cases")
    told = _gather(place, meeting, [digest([replacing(case, sketch) for case in cases]), length], must_meet)
    if told is None or len({named for named, _ in told}) == 1:
        return None
    # Each machine may have its copy of the data in another folder.
    contents = [digest(replacing(case, _by_content))[:16] for case in cases]
    lists = _gather(place, f"{meeting}/contents", contents, True) or [contents]
    if lists.count(contents) == len(lists):
        return None
    parts = [set(part) for part in lists]
    doubled = sum(map(len, parts)) - len(set().union(*parts))
    if doubled < place.ranks and parts.count(parts[0]) < len(parts):  # partition_dataset evens parts out with doubles
        return int(max(length for _, length in told))
    raise ValueError(
        "The ranks were given lists of cases that overlap but differ, or the same cases in different orders. Give "
        "every rank the same, sorted list, which PatchLoader shares out. If each rank is to go through all of its own "
        "list, pass shard=False."
    )


def agreed_seed(place: RankInfo, settings: Mapping[str, Any], seed: int, must_meet: bool) -> int | None:
    """The seed of rank 0, or a ValueError on every rank if their `settings` differ. None if some rank does not come."""
    if (told := _gather(place, _next_meeting(place, "settings"), [settings, seed], must_meet)) is None:
        return None
    for name in settings:
        values = [theirs.get(name) for theirs, _ in told]
        if values.count(values[0]) < len(values):
            raise ValueError(
                f"The ranks differ in {name} of their PatchLoader ({values!r:.200}), so they would lose cases or "
                "wait for each other. Give them the same options and state, or pass shard=False."
            )
    return int(told[0][1])


def _next_meeting(place: RankInfo, topic: str) -> str:
    """As with a collective, the n-th meeting of one rank on a `topic` is the n-th of each other."""
    return f"monai_fgbg/{topic}/{store_of_ranks().add(f'monai_fgbg/{topic}/count of {place.rank}', 1)}"


def _gather(place: RankInfo, meeting: str, value: Any, must_meet: bool) -> list[Any] | None:
    store, start, has_warned = store_of_ranks(), time.monotonic(), False
    keys = [f"{meeting}/{rank}" for rank in range(place.ranks)]
    store.set(keys[place.rank], json.dumps(value))
    while not store.check(keys):
        waited = time.monotonic() - start
        if waited > store.timeout.total_seconds():
            raise TimeoutError(f"The other ranks have not come to this PatchLoader in {waited:.0f} s. {_ALONE}")
        if waited > PATIENCE_SECONDS and not has_warned:
            action = "is still waiting" if must_meet else "goes on without comparing it with theirs"
            warn(f"The other ranks have not come to this PatchLoader, and rank {place.rank} {action}. {_ALONE}")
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
        files = [entry.path for entry in sorted(os.scandir(str(value)), key=str) if entry.is_file()]
        return name, list(map(_by_content, files[:8]))
    with open(value, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        return name, size, zlib.crc32(file.read(_SAMPLED_BYTES))
