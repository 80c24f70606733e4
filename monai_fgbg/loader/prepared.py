"""The front of a chain, run for each case and kept in memory or in the patch cache, or not kept at all."""

from __future__ import annotations

import itertools
import os
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, Protocol

from monai.data import MetaTensor
from monai.transforms import Compose, MapTransform
from monai.utils import TraceKeys
from torch import distributed
from torch.utils.data import Subset

from .._core.arrays import Array
from .._core.copies import replicate, with_metadata_of
from ..cache.patch_cache import PatchCacheDataset
from ..cache.preparation import prepare_all
from ..compiler.front import Deferring, Protected
from ..compiler.frontend.copies import is_ours
from ..rules.rule import RefusedError
from ..runtime.introspection import is_users_code
from ..runtime.per_thread import PerThread, threads_for
from ..runtime.trace_ids import id_table, retrace, retraced, traceable_parts
from ..transforms.compose import leaves
from ..volumes.volume import Volume
from .gpu import cuda_tensors
from .memory import MemoryWatch, buffers_of


class Prepared(Protocol):
    """The cases of a loader after the cached front of its chain. As text, it says where they are kept."""

    def open(self, position: int, only_read: Container[Hashable]) -> tuple[Any, Any]:
        """A sample that steps may change, except for the arrays that are `only_read`, and a handle on its place."""

    def is_at_fault(self, handle: Any, error: BaseException) -> bool:
        """Whether `error` came from the place of `handle`, so that opening the case again may help."""

    def replace(self, position: int, volumes: Mapping[Hashable, Volume]) -> None:
        """Serve `volumes` from now on, in place of the equal ones of that case."""


class Front:
    """Runs the cached `front` of a chain on `cases`, on any thread.

    For the positions in `cached`, a dataset has done the first steps already, and only the `remainder` is run.
    """

    def __init__(self, cases: Sequence[Any], front: Compose, cached: Mapping[int, Any], remainder: Compose) -> None:
        self.cases, self.cached, self.chains = cases, cached, PerThread(front)
        self._whole, self._remainder = (
            (chain, copies, [id(part) for part in traceable_parts(chain)])
            for chain, copies in ((front, self.chains), (remainder, PerThread(remainder)))
        )

    def run(self, position: int) -> tuple[Any, Any]:
        """The case at `position` as it was given, and prepared. The two may share arrays."""
        is_cached = position in self.cached
        case = self.cached[position] if is_cached else self.cases[position]
        steps, copies, user_ids = self._remainder if is_cached else self._whole
        with copies.borrow() as chain:
            return case, retraced(chain(_out_of_reach(case, steps)), id_table(chain, user_ids))


class InMemory:
    """The cases at `positions`. Under `ranks` processes, each prepares its share and receives the others."""

    def __init__(
        self, front: Front, positions: Sequence[int], threads: int, progress: bool, rank: int, ranks: int
    ) -> None:
        self._samples: dict[int, Any] = {}
        self._shared = sum(position in front.cached for position in positions)
        cases, chains = _some_of(front.cases, positions), front.chains
        watch = MemoryWatch(len(cases), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

        def build(number: int, wait: bool) -> bool:
            if (number % ranks == rank) is own_turn and watch.refusal is None:
                case, self._samples[number] = front.run(positions[number])
                watch.add(case, self._samples[number])
            return True

        failure: Exception | None = None
        own_turn = True
        try:
            prepare_all(build, cases, threads_for(chains, threads), "Preparing" if progress else None)
        except (RuntimeError, RefusedError) as error:
            failure = error
        failure = watch.refusal or failure
        if ranks > 1:
            failure = self._exchange(len(cases), failure, rank, ranks)
        if failure is None and len(self._samples) < len(cases):
            own_turn = False
            prepare_all(build, cases, threads_for(chains, threads), "Preparing" if progress else None)
        if (failure := failure or watch.refusal) is not None:
            raise failure

    def _exchange(self, count: int, failure: Exception | None, rank: int, ranks: int) -> Exception | None:
        """Failures go first, so that no rank waits for one that has given up.

        Cases on a GPU are not sent, since they would arrive on the GPU of the sender.
        """
        gathered: list[Any] = [None] * ranks
        distributed.all_gather_object(gathered, (failure, any(True for _ in cuda_tensors(self._samples))))
        failures, on_gpus = zip(*gathered)
        if (failure := failure or next(filter(None, failures), None)) is not None or any(on_gpus):
            return failure
        for first in range(0, count, ranks):
            distributed.all_gather_object(gathered, self._samples.get(first + rank))
            received = {first + other: gathered[other] for other in range(min(ranks, count - first)) if other != rank}
            retrace(received, lambda _: TraceKeys.NONE)  # the ids of another process mean nothing here
            self._samples.update(received)
        return None

    def open(self, position: int, only_read: Container[Hashable]) -> tuple[Any, Any]:
        return _for_steps(self._samples[position], only_read), None

    def is_at_fault(self, handle: Any, error: BaseException) -> bool:
        return False

    def __str__(self) -> str:
        shared = ", shared with the cache of the dataset" if self._shared else ""
        return f"in memory ({sum(buffers_of(self._samples).values()) / 1e6:,.1f} MB{shared})"

    def replace(self, position: int, volumes: Mapping[Hashable, Volume]) -> None:
        self._samples[position] = {**self._samples[position], **volumes}


class OnDisk:
    """The `cases` at `positions`, in the patch cache that `arguments` describe."""

    def __init__(
        self,
        cases: Sequence[Any],
        positions: Sequence[int],
        chain: Compose,
        arguments: Mapping[str, Any],
        threads: int,
        progress: bool,
    ) -> None:
        self._dataset = PatchCacheDataset(_some_of(cases, positions), chain, **arguments)
        self._dataset.prepare(threads, progress)
        self._on_device: dict[int, Any] = {}

    def open(self, position: int, only_read: Container[Hashable]) -> tuple[Any, Any]:
        sample, entry = self._dataset._fetch(position, lambda *opened: opened)
        return ({**sample, **self._on_device[position]} if position in self._on_device else sample), entry

    def is_at_fault(self, handle: Any, error: BaseException) -> bool:
        return self._dataset._front.is_at_fault(handle, error)

    def __str__(self) -> str:
        return f"in the patch cache at {self._dataset.cache_dir}"

    def replace(self, position: int, volumes: Mapping[Hashable, Volume]) -> None:
        self._on_device[position] = self._on_device.get(position, {}) | dict(volumes)


class PartlyKept:
    """The cases at `positions` are `kept`. Any other is prepared whenever it is opened, and is not held on to."""

    def __init__(self, front: Front, positions: Sequence[int], kept: Prepared | None) -> None:
        self._front, self._kept = front, kept
        self._numbers = {position: number for number, position in enumerate(positions)}

    def open(self, position: int, only_read: Container[Hashable]) -> tuple[Any, Any]:
        if self._kept is not None and position in self._numbers:
            return self._kept.open(self._numbers[position], only_read)
        case, sample = self._front.run(position)
        return (sample if _holds_only_names(case) else _for_steps(sample, only_read)), None

    def is_at_fault(self, handle: Any, error: BaseException) -> bool:
        return handle is not None and self._kept is not None and self._kept.is_at_fault(handle, error)

    def __str__(self) -> str:
        but = "" if self._kept is None else f", but for {len(self._numbers):,} that are {self._kept}"
        return f"prepared for each batch and then dropped{but}"

    def replace(self, position: int, volumes: Mapping[Hashable, Volume]) -> None:
        if self._kept is not None and position in self._numbers:
            self._kept.replace(self._numbers[position], volumes)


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
    if type(value) is dict:
        return {key: _own(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_own, value))
    return replicate(value, 1)[0] if isinstance(value, Array) else value


def _sharing_values(value: Any) -> Any:
    """MONAI's steps add to the trace of their input even when they do not apply."""
    return with_metadata_of(value, value.as_tensor()) if isinstance(value, MetaTensor) else value
