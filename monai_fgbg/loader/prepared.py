"""The front of a chain, run for each case and kept in memory or in the patch cache, or not kept at all."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from monai.data import MetaTensor
from monai.transforms import Compose, LoadImage, LoadImaged, MapTransform
from monai.utils import TraceKeys
from torch.utils.data import Subset

from .._core.arrays import Array
from .._core.copies import replicate, with_metadata_of
from .._core.interop import map_leaves
from .._core.steps import keys_of
from .._core.warnings import warn_once
from ..cache.fingerprint import digest
from ..cache.patch_cache import PatchCacheDataset
from ..cache.preparation import prepare_all
from ..compiler.front import Deferring, Protected
from ..compiler.frontend.copies import is_ours
from ..compiler.staged import StagedChain
from ..rules.rule import RefusedError
from ..runtime.introspection import is_users_code
from ..runtime.per_thread import PerThread, threads_for
from ..runtime.trace_ids import id_table, retrace, retraced, traceable_parts
from ..transforms.compose import leaves
from ..transforms.to_volume import ToVolumed
from ..volumes.volume import Volume
from .datasets import Source
from .gpu import cuda_tensors
from .memory import MemoryBudget, buffers_of
from .ranks import RankInfo, gathering
from .stamps import Same, UncheckableError, stamp_of

_NO_ROOM = "do not fit into memory; a cache_dir would keep them on disk"
_CHEAP = "are prepared sooner than their arrays are checked for changes; a CacheDataset would keep them unchecked"


class Front:
    """Runs these `steps`, the cached front of a chain or the end of it, on any thread."""

    def __init__(self, steps: Compose) -> None:
        self._steps, self.copies = steps, PerThread(steps)
        self._user_ids = [id(part) for part in traceable_parts(steps)]
        self.loads_nothing = not any(isinstance(step, (LoadImage, LoadImaged, ToVolumed)) for step in leaves(steps))
        self.read_keys = None if is_users_code(steps) else {key for step in leaves(steps) for key in keys_of(step)}

    def __call__(self, case: Any) -> Any:
        """The result may share arrays with `case`, which stays as it is."""
        with self.copies.borrow() as chain:
            return retraced(chain(_out_of_reach(case, self._steps)), id_table(chain, self._user_ids))


class _Held(NamedTuple):
    """A prepared `sample`, and the `stamp` of its case.

    Beside a patch cache, it has only the volumes on a GPU, and the id of the `entry` that they were read from.
    """

    stamp: object
    sample: Any
    entry: str | None = None


class PreparedCases:
    """The cases of a loader after the cached front of its `chain`. As text, it says where they are kept.

    One that is kept is prepared when it is first opened, and again if it has changed when a later pass first opens it.
    """

    def __init__(self, source: Source, chain: StagedChain, budget: MemoryBudget, disk: Mapping[str, Any]) -> None:
        self._front, self._budget = Front(chain.front()), budget
        remainder = chain.front_after(_as_stages_of(chain, source.cached_steps)) if source.cached and not disk else None
        self._remainder = None if remainder is None else Front(remainder)
        self._disk = PatchCacheDataset(source.cases, chain.whole, **disk) if disk else None
        self._held: dict[int, _Held] = {}
        self._dropped: dict[int, str] = {}  # why each of these is not kept after all
        self.are_new = False  # whether any was prepared since this was last cleared
        self.begin_pass(source, ())

    def begin_pass(self, source: Source, kept: Collection[int]) -> None:
        """Take the cases from `source`, keep those at the positions `kept`, and check each again before it is used."""
        self.source, self._kept, self._checked = source, kept, set[int]()
        self._cached = source.cached if self._remainder is not None else {}
        self._is_stored = source.is_stored
        self._held = {position: held for position, held in self._held.items() if position in kept}
        if self._disk is not None:
            self._disk.data = source.cases

    @property
    def held(self) -> list[int]:
        """The positions of the cases that are kept at present."""
        return sorted(self._kept if self._disk is not None else self._held)

    @property
    def bytes_on_gpus(self) -> int:
        return sum(tensor.nbytes for held in self._held.values() for tensor in cuda_tensors(held.sample))

    @property
    def keeps_all(self) -> bool:
        return len(self._kept) == len(self.source.cases) and not self._dropped

    @property
    def keeps_none(self) -> bool:
        return len(self._dropped) >= len(self._kept) and not self._cached

    @property
    def uses_cache_of_dataset(self) -> bool:
        return bool(self._cached)

    def open(self, position: int, only_read: Container[Hashable]) -> tuple[Any, Any]:
        """A sample that steps may change, except for the arrays that are `only_read`, and a handle on its place."""
        if self._disk is None or position not in self._kept:
            return self._from_memory(position, only_read), None
        if self._is_stored and not self.is_unchanged(position):
            if position in self._held:
                self._disk._front.cases.forget_folders()
            self._hold(position, self._stamp(position, self._case(position)), {})
        sample, entry = self._disk._fetch(position, lambda *opened: opened)
        if (held := self._held.get(position)) is not None and held.entry != entry.header["id"]:
            self._held[position] = held = _Held(held.stamp, {}, entry.header["id"])
            self.are_new = True
        return ({**sample, **held.sample} if held and held.sample else sample), entry

    def open_each(self, positions: Sequence[int], only_read: Container[Hashable]) -> Iterator[tuple[Any, Any]]:
        """`open` for the cases of one batch, which a dataset may fetch together."""
        if not (self.source.is_opaque and self._disk is None and hasattr(self.source.cases, "__getitems__")):
            yield from (self.open(position, only_read) for position in positions)
            return
        cases = self.source.cases.__getitems__(list(positions))
        if not (isinstance(cases, (list, tuple)) and len(cases) == len(positions)):
            raise TypeError("__getitems__ must give a list with an item for each index, or else keep DataLoader.")
        yield from ((_for_steps(self._front(case), only_read), None) for case in cases)

    def is_at_fault(self, handle: Any, error: BaseException) -> bool:
        """Whether `error` came from the place of `handle`, so that opening the case again may help."""
        return handle is not None and self._disk is not None and self._disk._front.is_at_fault(handle, error)

    def remove_entry(self, position: int) -> None:
        """Delete what the patch cache, if there is one, holds of that case."""
        if self._disk is not None:
            self._disk._front.remove(self.source.cases[position])

    def replace(self, position: int, volumes: Mapping[Hashable, Volume]) -> None:
        """Serve `volumes` from now on, in place of the equal ones of that case."""
        if (held := self._held.get(position)) is not None:
            self._held[position] = held._replace(sample={**held.sample, **volumes})

    def is_unchanged(self, position: int) -> bool:
        """Whether the case at `position` is kept, and is as it was when it was prepared."""
        if position in self._checked:
            return True
        if position not in self._held or self._held[position].stamp != self._stamp(position, self._case(position)):
            return False
        self._checked.add(position)
        return True

    def _case(self, position: int) -> Any:
        return self._cached[position] if position in self._cached else self.source.cases[position]

    def _front_for(self, position: int) -> Front:
        return self._remainder if self._remainder is not None and position in self._cached else self._front

    def _is_thorough(self, position: int) -> bool:
        """Whether `DataLoader` would see every edit to the case."""
        source = self.source
        is_cached = source.kept is not None and position in source.kept
        return not (source.dataset is None or is_cached or position in self._cached or self._disk is not None)

    def _stamp(self, position: int, case: Any) -> object:
        """It is a text that says why, for a case that cannot be checked."""
        front = self._front_for(position)
        if position in self._cached and front.loads_nothing:
            return Same(case)
        try:
            return stamp_of(case, front.read_keys, self._is_thorough(position))
        except UncheckableError as error:
            return f"hold {error}, whose changes cannot be seen; a CacheDataset would keep them unchecked"

    def _hold(self, position: int, stamp: object, sample: Any) -> None:
        self._held[position], self.are_new = _Held(stamp, sample), True
        if self._is_stored:  # or else the next fetch may give another case
            self._checked.add(position)

    def _from_memory(self, position: int, only_read: Container[Hashable]) -> Any:
        if position in self._checked:
            return _for_steps(self._held[position].sample, only_read)
        if position in self._kept and position not in self._dropped:
            return _for_steps(self._renewed(position), only_read)
        if self._dropped.get(position, _CHEAP) != _CHEAP:
            self._warn_of_dropped(self._dropped[position])
        sample = self._front_for(position)(case := self._case(position))
        return sample if _holds_only_names(case) else _for_steps(sample, only_read)

    def _renewed(self, position: int) -> Any:
        """The prepared case, which is prepared now unless an unchanged one is kept."""
        case, began = self._case(position), time.thread_time()
        stamp = self._stamp(position, case)  # before the case is read, so that a change during that is seen later
        checking, held = time.thread_time() - began, self._held.get(position)
        if held is not None and held.stamp == stamp:
            self._checked.update([position] * self._is_stored)
            return held.sample
        if self.source.is_cached_slowly and position in self._cached:
            self._apply_rules(position)
        began = time.perf_counter()
        sample = self._front_for(position)(case)
        is_cheap = self._is_thorough(position) and time.perf_counter() - began < checking
        self._keep(position, case, _CHEAP if is_cheap else stamp, sample)
        return sample

    def _apply_rules(self, position: int) -> None:
        """Prepare a case that a plain `Compose` has cached once more, since the rules must see each step's input."""
        with suppress(OSError, RuntimeError):  # its files may be gone by now; a refusal is a ValueError
            self._front(self.source.cases[position])

    def _keep(self, position: int, case: Any, stamp: object, sample: Any) -> None:
        if not isinstance(stamp, str) and self._budget.admits(position, case, sample):
            self._hold(position, stamp, sample)
        else:
            self._held.pop(position, None)
            self._dropped[position] = stamp if isinstance(stamp, str) else _NO_ROOM

    def _warn_of_dropped(self, reason: str) -> None:
        warn_once(self, reason, f"Some cases are prepared again for each batch that takes them. They {reason}.")

    def prepare(self, threads: int, progress: bool, place: RankInfo) -> None:
        """Prepare the cases that are kept, as far as they fit. Ranks that share a `place` share this work."""
        kept = sorted(self._kept)
        if self._disk is not None:
            self._disk.data = _some_of(self.source.cases, kept)
            self._disk.prepare(threads, progress)
            self._disk.data, self.are_new = self.source.cases, True
            return
        threads, is_full = threads_for(self._front.copies, threads), False

        def build(number: int, wait: bool) -> bool:
            nonlocal is_full
            position = kept[number]
            if number % ranks == rank and position not in self._held and position not in self._dropped:
                if is_full:
                    self._dropped[position] = _NO_ROOM
                else:
                    self._renewed(position)
                    is_full = is_full or self._dropped.get(position) == _NO_ROOM
            return True

        names, (rank, ranks) = _some_of(self.source.names, kept), place
        failure: Exception | None = None
        try:
            prepare_all(build, names, threads, "Preparing" if progress else None)
        except (RuntimeError, RefusedError) as error:
            failure = error
        if ranks > 1 and (failure := self._exchange(kept, failure, place)) is None:
            rank, ranks = 0, 1
            prepare_all(build, names, threads, None)
        if failure is not None:
            raise failure
        for reason in set(self._dropped.values()) - {_CHEAP}:
            self._warn_of_dropped(reason)

    def _exchange(self, kept: Sequence[int], failure: Exception | None, place: RankInfo) -> Exception | None:
        """Failures go first, so that no rank waits for one that has given up.

        Cases on a GPU are not sent, since they would arrive on the GPU of the sender.
        """
        with gathering() as from_all:
            if (failure := next(filter(None, [failure, *from_all(failure)]), None)) is not None:
                return failure
            for first in range(0, len(kept), place.ranks):
                positions = kept[first : first + place.ranks]
                held = self._held.get(positions[place.rank]) if place.rank < len(positions) else None
                sent = None if held is None or [*cuda_tensors(held.sample)] else held.sample
                for position, sample in zip(positions, from_all(sent)):
                    if sample is not None and position not in self._held:
                        retrace(sample, lambda _: TraceKeys.NONE)  # the ids of another process mean nothing here
                        self._keep(position, case := self._case(position), self._stamp(position, case), sample)
        return None

    def __str__(self) -> str:
        count, sentences = len(self.source.cases), []
        if self._disk is not None and self._kept:
            sentences.append(f"{len(self._kept):,} cases are in the patch cache at {self._disk.cache_dir}.")
        elif self._held:
            size = sum(buffers_of([held.sample for held in [*self._held.values()]]).values()) / 1e6
            shared = ", shared with the cache of the dataset" if self._cached else ""
            sentences.append(f"{len(self._held):,} cases are in memory ({size:,.1f} MB{shared}).")
        waiting = 0 if self._disk is not None else len(self._kept) - len(self._held) - len(self._dropped)
        if waiting > 0:
            sentences.append(f"{waiting:,} cases are prepared when they are first needed.")
        anew = "cases are prepared for each batch and then dropped"
        sentences += [f"{n:,} {anew}. They {why}." for why, n in Counter([*self._dropped.values()]).items()]
        if unkept := count - len(self._kept):
            advice = "" if self._cached.keys() - self._kept else " A cache_dir would keep them on disk."
            sentences.append(f"{unkept:,} {anew}.{advice}")
        return "\n".join(sentences)


def _as_stages_of(chain: StagedChain, done: Sequence[Any]) -> Sequence[Any]:
    """The steps that a dataset has `done`. Those that `accelerate` adds are new objects whenever it compiles."""
    stages = chain.front().transforms[: len(done)]
    return stages if len(stages) == len(done) and all(map(_do_the_same, done, stages)) else done


def _do_the_same(step: Any, stage: Any) -> bool:
    if step is stage or type(step) is type(stage) is Protected:
        return True
    return is_ours(step) and digest(step) == digest(stage)


def _some_of(cases: Any, positions: Sequence[int]) -> Any:
    return cases if len(positions) == len(cases) else Subset(cases, positions)


def _holds_only_names(case: Any) -> bool:
    values = case.values() if isinstance(case, Mapping) else [case]
    return all(isinstance(value, (str, os.PathLike, int, float)) for value in values)


def _for_steps(sample: Any, only_read: Container[Hashable]) -> Any:
    """A copy of `sample` that steps may change, but for the voxels at the keys that are `only_read`."""
    if not isinstance(sample, dict):
        return replicate(sample, 1)[0]
    return {
        key: value if type(value) is Volume else _sharing_values(value) if key in only_read else replicate(value, 1)[0]
        for key, value in sample.items()
    }


def _out_of_reach(case: Any, front: Compose) -> Any:
    """`case` with copies of what `front` might change in place. Our own steps change nothing."""
    steps = [step for step in leaves(front) if not is_ours(step) or _may_run_on_arrays(step, front)]
    if not isinstance(case, Mapping):
        return _own(case) if steps else case
    keys = [case if is_users_code(step) or not isinstance(step, MapTransform) else step.keys for step in steps]
    exposed = set(itertools.chain(*keys))
    return {key: _own(value) if key in exposed else value for key, value in case.items()}


def _may_run_on_arrays(step: Any, front: Compose) -> bool:
    earlier = itertools.takewhile(lambda other: other is not step, leaves(front))
    return isinstance(step, Deferring) and not any(isinstance(other, Protected) for other in earlier)


def _own(value: Any) -> Any:
    """Other objects, such as open files, may refuse to be copied."""
    return map_leaves(lambda leaf: replicate(leaf, 1)[0] if isinstance(leaf, Array) else leaf, value)


def _sharing_values(value: Any) -> Any:
    """MONAI's steps add to the trace of their input even when they do not apply."""
    return with_metadata_of(value, value.as_tensor()) if isinstance(value, MetaTensor) else value
