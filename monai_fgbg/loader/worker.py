"""From prepared cases to one batch. Each thread has a `BatchMaker`, with copies of the steps that are not folded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from monai.transforms import Compose, apply_transform
from monai.transforms.lazy.functional import apply_pending_transforms

from .._core.buffers import BufferPool, new_patch, own_pool
from .._core.interop import TakesLists
from .._core.limits import require_loadable
from .._core.names import failed_step, root_cause
from .._core.startup import charge, clocks
from .._core.steps import keys_of, step_name
from .._core.warnings import warn
from ..arrays.lazy_array import LazyArray
from ..arrays.renderer import device_of
from ..arrays.samples import Data, map_samples, materialize, samples_in
from ..arrays.views import origin_of
from ..cache.patch_cache import ATTEMPTS
from ..kernels.operations import DeferredCheck, deferred_checks
from ..rules.rule import RefusedError, running_chain
from ..runtime.fused import Fused
from ..runtime.generators import Reseeder, SharedGenerator
from ..runtime.history import HISTORY, Historian
from ..runtime.program import Transform
from ..runtime.trace_ids import Retraced
from ..transforms.checked_loading import checked
from ..transforms.cropper import Cropperd
from ..volumes.volume import Volume
from .balance import Balance
from .case_names import described, origin_of_patches
from .collate import PatchCollate
from .devices import on_device
from .gpu import HOST, cuda_tensors, keep_for_this_stream
from .gpu_cache import on_the_host
from .prepared import PreparedCases

BatchRequest = tuple[Sequence[int], Sequence[int]]  # a seed, and the cases
Aim = tuple[int, int] | None
MAKING_PATCHES, _TRIAL_PATCHES = "making the patches", 2

_SPEC = attrgetter("view.channels", "view.size", "view.dtype", "metadata.has_metadata")


class _NeedsTheHost(Exception):
    """A step that is not folded has failed on tensors of a GPU."""


class Batch(NamedTuple):
    """The collated `values` of a batch, the `seconds` that each stage took, and the `checks` that wait for a GPU."""

    values: object
    seconds: Mapping[str, float]  # that each step took
    checks: Sequence[tuple[DeferredCheck, str]]  # each with the cases that it is about


@dataclass(frozen=True)
class Setup:
    """What the batch makers of all threads share."""

    rest: Compose
    prepared: PreparedCases
    balance: Balance | None
    device: torch.device | None
    collate: PatchCollate
    collate_fn: Callable[[list[Data]], object] | None  # in place of `collate`, which then only lends its memory
    scratch: BufferPool
    metadata: Collection[Hashable]
    on_host: dict[int, str]  # the stages that failed on the GPU, each with a line that says so
    allowed: frozenset[str]  # the names of rules
    leaves_gpu: bool = False  # the loader is for a GPU, and these batches are made on the host in its place
    is_trial: bool = False  # only the first patches of a case are made, and no case changes its place
    keeps_history: bool = False  # each sample notes its case and the steps that fired


@dataclass
class _Piece:
    """The data of one case on its way through the chain."""

    case: int
    aim: Aim
    data: Data


class BatchMaker:
    """Makes batches on one thread: it seeds its generator, opens the cases, runs the stages and collates."""

    def __init__(self, setup: Setup, opaque: Compose) -> None:
        self._historian = Historian() if setup.keeps_history else None
        self._setup, self._reseeder, rest = setup, Reseeder(opaque, self._historian), setup.rest
        self._generator_source, own = SharedGenerator(self._reseeder.random), iter(opaque.transforms)
        self._stages = [stage if isinstance(stage, Fused) else next(own) for stage in rest.transforms]
        self._runners = {
            id(stage): [
                (group.name, runner)
                for group, runner in zip(stage.groups, stage.runners(self._generator_source, self._historian))
            ]
            for stage in self._stages
            if isinstance(stage, Fused)
        }
        self._on_gpu = setup.device not in (None, HOST)
        self._is_case_by_case = rest.lazy is not False or rest.map_items != 1 or rest.unpack_items
        self._only_read = _only_read(setup)
        self._last = {key: stage for stage in self._stages if isinstance(stage, Fused) for key in stage.array_keys}
        self._seconds: dict[str, float] = {}
        self._on_host: dict[int, str] = {}

    @property
    def _names(self) -> Sequence[object]:
        return self._setup.prepared.source.names

    def make(self, entropy: Sequence[int], cases: Sequence[int]) -> Batch:
        """Made again from the same seed if a step needs the host, or an entry of the patch cache was damaged."""
        own_pool.set(self._setup.scratch)
        self._on_host, attempts_left = dict(self._setup.on_host), ATTEMPTS
        while True:
            handles: list[object] = []
            try:
                with running_chain(self._setup.allowed):
                    batch = self._make(entropy, cases, handles)
                break
            except _NeedsTheHost:
                continue
            except Exception as error:
                attempts_left -= 1
                if not (
                    attempts_left and any(self._setup.prepared.is_at_fault(each, root_cause(error)) for each in handles)
                ):
                    raise
        for at, line in self._on_host.items():
            if at not in self._setup.on_host and self._setup.on_host.setdefault(at, line) is line:
                warn(
                    f"{line} That is slower; write it in torch, for tensors on any device, or move it before the crop."
                )
        return batch

    def _make(self, entropy: Sequence[int], cases: Sequence[int], handles: list[object]) -> Batch:
        self._reseeder.seed(entropy)
        deferred_checks.set(checks := list[DeferredCheck]())
        self._seconds, balance, pieces = {}, self._setup.balance, []
        draws = [
            draw
            for case in cases
            for draw in (balance.draws(self._reseeder.random, case) if balance else [(case, None)])
        ]
        at_work = [cases[0]]  # an error names the case in that list
        with self._timed("reading or preparing the case", at_work):
            opened = self._setup.prepared.open_each([case for case, _ in draws], self._only_read)
            for case, aim in draws:
                at_work[0] = case
                sample, handle = next(opened)
                handles.append(handle)
                if self._on_gpu or self._setup.leaves_gpu:
                    keep_for_this_stream(sample)
                if self._setup.leaves_gpu:
                    sample = on_the_host(self._setup.prepared, case, sample, for_good=not self._setup.is_trial)
                if self._historian and isinstance(sample, dict):
                    sample = sample | {HISTORY: (origin_of_patches(self._names, case, sample),)}
                pieces.append(_Piece(case, aim, sample))

        filled: dict[Hashable, torch.Tensor] = {}
        for together in [[piece] for piece in pieces] if self._is_case_by_case else [pieces]:
            for stage in self._stages:
                if isinstance(stage, Fused):
                    self._draw(stage, together)
                    if stage is not self._stages[-1]:
                        self._make_patches(stage, together, None if self._is_case_by_case else filled)
                else:
                    self._run(stage, together)
        if self._stages and isinstance(last := self._stages[-1], Fused):
            self._make_patches(last, pieces, filled)
        with self._timed("collation", cases):
            values = on_device(self._collated(pieces, filled), self._setup.device, self._setup.metadata)
        return Batch(values, self._seconds, [(check, described(self._names, cases)) for check in checks])

    def _run(self, stage: Transform, pieces: Sequence[_Piece]) -> None:
        rest, at = self._setup.rest, self._stages.index(stage)
        depth = 0 if isinstance(stage, Retraced) else rest.map_items  # MONAI 1.5 would make a list of a tuple
        options: Any = {"unpack_items": rest.unpack_items, "lazy": rest.lazy, "overrides": rest.overrides}
        run: Callable[[Any], Data] = partial(apply_transform, checked(stage), map_items=depth, **options)
        if self._historian:
            noting = partial(self._historian.as_it_is, stage, run)
            takes_lists = not depth or (TakesLists is not object and isinstance(stage, TakesLists))
            run = noting if takes_lists else partial(map_samples, noting)
        for piece in pieces:
            given = on_device(piece.data, HOST) if at in self._on_host else piece.data
            try:
                with self._timed(step_name(stage), [piece.case]):
                    piece.data = run(given)
                    if stage is self._stages[-1]:
                        piece.data = self._without_pending(piece.data)
            except RuntimeError as error:
                cause = root_cause(error)
                if at in self._on_host or isinstance(cause, torch.cuda.OutOfMemoryError) or not [*cuda_tensors(given)]:
                    raise
                self._on_host[at] = (
                    f'{step_name(stage)} runs on the host, because on the GPU it failed with "{cause!s:.200}".'
                )
                raise _NeedsTheHost from error

    def _without_pending(self, data: Data) -> Data:
        return apply_pending_transforms(data, None, self._setup.rest.overrides) if self._is_case_by_case else data

    def _draw(self, stage: Fused, pieces: Sequence[_Piece]) -> None:
        source, at_work = self._generator_source, [pieces[0].case]  # an error names the case in that list
        for number, (name, runner) in enumerate(self._runners[id(stage)]):
            with self._timed(name, at_work):
                for piece in pieces if number == 0 else ():
                    at_work[0] = piece.case
                    piece.data = stage.entered(
                        self._without_pending(piece.data) if self._is_case_by_case else piece.data
                    )
                for piece in pieces:
                    at_work[0], source.aim, piece.aim = piece.case, piece.aim, None
                    piece.data = runner.run(piece.data)
                source.aim = None

    def _make_patches(
        self, stage: Fused, pieces: Sequence[_Piece], filled: dict[Hashable, torch.Tensor] | None
    ) -> None:
        with self._timed(MAKING_PATCHES, [piece.case for piece in pieces]):
            for piece in pieces if self._setup.is_trial else ():
                piece.data = _listed(piece.data)[:_TRIAL_PATCHES] if isinstance(piece.data, list) else piece.data
            samples = samples_in(stage.left([piece.data for piece in pieces]))
            # The default collation needs no tensor for each patch, which would cost more than a small one's voxels.
            is_collated = stage is self._stages[-1] and self._setup.collate_fn is None
            unwrapped: set[Hashable] = set()

            def memory(key: Hashable, patches: Sequence[LazyArray]) -> Sequence[torch.Tensor | None]:
                is_copied_later = self._last.get(key, stage) is not stage
                if filled is None or is_copied_later or (batch := self._batch_for(stage, patches)) is None:
                    return self._memory_for_each(stage, patches)
                filled[key] = batch
                if is_collated and len(patches) == len(samples) and self._setup.collate._takes_as_cut(key):
                    unwrapped.add(key)
                return batch.unbind()

            materialize(samples, memory=memory, unwrapped=unwrapped)

    def _batch_for(self, stage: Fused, patches: Sequence[LazyArray]) -> torch.Tensor | None:
        """The memory of a batch with a row for each of `patches`, if they are alike and may be made on its device."""
        specs, devices = set(map(_SPEC, patches)), set(self._devices_of(stage, patches))
        if len(specs) > 1 or len(devices) > 1 or self._stages.index(stage) + 1 in self._on_host:
            return None
        (channels, size, dtype, _), device = specs.pop(), devices.pop()
        require_loadable((channels, *size), "a patch")
        return self._setup.collate._empty((len(patches), channels, *size), dtype, device)

    def _memory_for_each(self, stage: Fused, patches: Sequence[LazyArray]) -> Sequence[torch.Tensor | None]:
        if not (self._stages.index(stage) + 1 in self._on_host or (self._on_gpu and stage.crops)):
            return [None] * len(patches)
        return [new_patch(own.view.shape, own.dtype, at) for own, at in zip(patches, self._devices_of(stage, patches))]

    def _devices_of(self, stage: Fused, patches: Sequence[LazyArray]) -> list[torch.device]:
        if self._stages.index(stage) + 1 in self._on_host:
            return [HOST] * len(patches)
        if self._on_gpu and self._setup.device is not None:
            return [self._setup.device] * len(patches)
        return [
            own.view.source._device if type(own.view.source) is Volume else device_of(origin_of(own.view))
            for own in patches
        ]

    def _collated(self, pieces: Sequence[_Piece], filled: Mapping[Hashable, torch.Tensor]) -> object:
        setup = self._setup
        cases, samples = list[int](), list[Data]()
        for piece in pieces:
            samples += _listed(piece.data)
            cases += [piece.case] * (len(samples) - len(cases))
        if setup.collate_fn is None:
            return setup.collate._batch(samples, filled, lambda at: f"case {described(self._names, [cases[at]])}")
        if setup.balance is None:
            return setup.collate_fn([piece.data for piece in pieces])
        count = setup.balance.count  # the patches that stand for one case may come from several
        return setup.collate_fn([samples[first : first + count] for first in range(0, len(samples), count)])

    @contextmanager
    def _timed(self, name: str, cases: Sequence[int]) -> Iterator[None]:
        """Time a step, and have its error name it and the case."""
        began = clocks()
        try:
            yield
        except Exception as error:
            cause, which = root_cause(error), described(self._names, cases)
            kind = RefusedError if isinstance(cause, RefusedError) else RuntimeError
            raise kind(f"{failed_step(error) or name} failed on case {which}: {cause}") from error
        charge(self._seconds, name, began)


def _listed(data: Data) -> list[Data]:
    if not isinstance(data, list):
        return [data]
    return data if list not in set(map(type, data)) else [sample for item in data for sample in _listed(item)]


@dataclass(frozen=True)
class _AllBut:
    """Contains every key but the `excluded`."""

    excluded: frozenset[Hashable]

    def __contains__(self, key: object) -> bool:
        return key not in self.excluded


def _only_read(setup: Setup) -> Container[Hashable]:
    """The keys of a prepared case that need no copy. Of those that no step can touch, our collation makes one."""
    stages, taken = setup.rest.transforms, _taken_by_first_stage(setup.rest)
    if setup.collate_fn is not None or not all(isinstance(stage, Fused) for stage in stages):
        return taken
    touched = {*setup.collate._list_keys, *(key for stage in stages for key in keys_of(stage))}
    return _AllBut(frozenset(touched.difference(taken)))


def _taken_by_first_stage(rest: Compose) -> tuple[Hashable, ...]:
    """The keys that it crops or takes out."""
    first = next(iter(rest.transforms), None)
    if isinstance(first, Cropperd):  # its patches are copied before any step can write to them
        return (*first.keys, *first._consumed_keys())
    if not isinstance(first, Fused):
        return ()
    return (*(first.crops[0].keys if first.groups[0].crop_at == 0 else ()), *first.index_keys)
