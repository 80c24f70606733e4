"""From prepared cases to one batch. Each thread has a `BatchMaker`, with a copy of the chain."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from monai.transforms import Compose, apply_transform

from .._core.buffers import BufferPool, new_patch
from .._core.naming import failed_step, file_name, root_cause
from ..cache.patch_cache import ATTEMPTS
from ..chains.box_paths import boxes_in
from ..chains.fused import Draft, Fused
from ..chains.per_thread import PerThread
from ..chains.reseeding import Reseeder
from ..chains.rules import kind_of
from ..chains.splitting import step_name
from ..patches.rendering import device_of
from ..patches.views import View
from .balance import Balance
from .collate import PatchCollate
from .moving import on_device
from .prepared import Prepared


class Batch(NamedTuple):
    values: Any
    seconds: Mapping[str, float]  # that each step took
    ready: Any  # a CUDA event, or None


class Piece(NamedTuple):
    """The data of one case on its way through the chain."""

    case: int
    data: Any


class BatchMaker:
    def __init__(
        self,
        rest: Compose,
        cases: Sequence[Any],
        prepared: Prepared,
        balance: Balance | None,
        device: torch.device | None,
        pool: BufferPool,
        collate_fn: Callable[[list[Any]], Any],
    ) -> None:
        self._rest, self._cases, self._prepared, self._balance, self._device = rest, cases, prepared, balance, device
        self._reseeder = Reseeder(rest)
        self._on_cuda = device is not None and device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if self._on_cuda else None
        listed = [key for boxes in boxes_in(rest) for key in boxes.names]  # also if a step drops the cropper's note
        ours = collate_fn if type(collate_fn) is PatchCollate else None
        self._collate_fn = None if ours else collate_fn
        self._collate = (ours or PatchCollate())._for_loader(pool, self._on_cuda, listed)
        # A lazy chain carries pending operations from step to step, so it runs as a whole.
        self._stages = (
            list(rest.transforms) if rest.lazy is False and rest.map_items == 1 and not rest.unpack_items else [rest]
        )
        # The steps that have a rule write to no input, so the keys that a crop copies after them need no copy before.
        first = next((step for step in rest.transforms if kind_of(step) is None), None)
        self._only_read = (*first.keys, *first._consumed_keys()) if isinstance(first, Fused) and first.cropper else ()
        self._last_copy = {key: stage for stage in self._stages if isinstance(stage, Fused) for key in stage.keys}

    def make(self, entropy: Sequence[int], cases: Sequence[int]) -> Batch:
        """Made again from the same seed if an entry of the patch cache was damaged or removed meanwhile."""
        for attempts_left in reversed(range(ATTEMPTS)):
            handles: list[Any] = []
            try:
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    return self._make(entropy, cases, handles)
            except Exception as error:
                if not (attempts_left and any(self._prepared.is_at_fault(each, root_cause(error)) for each in handles)):
                    raise
        raise AssertionError("unreachable")

    def _make(self, entropy: Sequence[int], cases: Sequence[int], handles: list[Any]) -> Batch:
        self._reseeder.seed(entropy)
        seconds = Counter[str]()
        aims: list[Any] = [(case, None, None) for case in cases]
        if self._balance is not None:
            aims = [draw for case in cases for draw in self._balance.draws(self._reseeder.random, case)]
        pieces = []
        for case, _, _ in aims:
            with self._step("reading the prepared case", [case], seconds):
                sample, handle = self._prepared.open(case, self._only_read)
            pieces.append(Piece(case, sample))
            handles.append(handle)

        filled: dict[Hashable, torch.Tensor] = {}
        for number, stage in enumerate(self._stages):
            if isinstance(stage, Fused):
                pieces = self._run_fused(stage, pieces, aims if self._balance and not number else None, filled, seconds)
                continue
            for at, (case, data) in enumerate(pieces):
                with self._step(step_name(stage), [case], seconds):
                    pieces[at] = Piece(
                        case, apply_transform(stage, data, lazy=self._rest.lazy, overrides=self._rest.overrides)
                    )
        with self._step("collation", cases, seconds):
            values = on_device(self._collated(pieces, filled), self._device)
        return Batch(values, seconds, self._stream.record_event() if self._stream else None)

    def _run_fused(
        self, stage: Fused, pieces: list[Piece], aims: Any, filled: dict[Hashable, torch.Tensor], seconds: Any
    ) -> list[Piece]:
        """All cases are drawn first and then cut together, into the batch itself where no later stage copies them."""
        name = ", ".join(map(step_name, stage.steps))
        drafts = []
        for at, (case, data) in enumerate(pieces):
            with self._step(name, [case], seconds):
                if aims and self._balance:
                    self._balance.aim(stage, *aims[at][1:])
                drafts += [Piece(case, stage.draft(sample)) for sample in _listed(data)]
        keyed = [
            item for _, draft in drafts if isinstance(draft, Draft) for views in draft.patches for item in views.items()
        ]
        with self._step(name, [case for case, _ in pieces], seconds):
            rows = {
                key: self._rows(key, [view for own, view in keyed if own == key], stage, filled) for key in dict(keyed)
            }
            voxels = iter(stage.voxels([view for _, view in keyed], [next(rows[key]) for key, _ in keyed]))
        results = []
        for case, draft in drafts:
            with self._step(name, [case], seconds):
                results.append(Piece(case, stage.finish(draft, voxels) if isinstance(draft, Draft) else draft))
        return results

    def _rows(
        self, key: Hashable, views: list[View], stage: Fused, filled: dict[Hashable, torch.Tensor]
    ) -> Iterator[Any]:
        """Where the patches of `key` go; None leaves that to the stage."""
        devices = [self._device if self._on_cuda else device_of(view.source) for view in views]
        forms = {(view.shape, view.dtype, device) for view, device in zip(views, devices)}
        if len(forms) == 1 and self._last_copy[key] is stage:
            shape, dtype, device = forms.pop()
            filled[key] = self._collate._empty((len(views), *shape), dtype, device)  # type: ignore[arg-type]
            return iter(filled[key].unbind())
        on_cuda = self._on_cuda and stage.cropper is not None
        return (new_patch(view.shape, view.dtype, device) if on_cuda else None for view, device in zip(views, devices))  # type: ignore[arg-type]

    def _collated(self, pieces: list[Piece], filled: dict[Hashable, torch.Tensor]) -> Any:
        if self._collate_fn is None:
            samples = [(case, sample) for case, data in pieces for sample in _listed(data)]
            return self._collate._batch(
                [sample for _, sample in samples], filled, lambda at: f"case {self._named(samples[at][0])}"
            )
        results = [data for _, data in pieces]
        if self._balance is not None:  # the patches that stand for one case may come from several
            patches, count = [*itertools.chain(*results)], self._balance._count
            results = [patches[first : first + count] for first in range(0, len(patches), count)]
        return self._collate_fn(results)

    def _named(self, case: int) -> str:
        return f"{case} ({_described(self._cases[case])})"

    @contextmanager
    def _step(self, name: str, cases: Sequence[int], seconds: Any) -> Iterator[None]:
        """Time a step, and have its error name it and the case."""
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            which = " or ".join(map(self._named, dict.fromkeys(cases)))
            raise RuntimeError(f"{failed_step(error) or name} failed on case {which}: {root_cause(error)}") from error
        seconds[name] += time.perf_counter() - start


def _listed(data: Any) -> list[Any]:
    return data if isinstance(data, list) else [data]


def _described(case: Any) -> str:
    values = list(case.values()) if isinstance(case, Mapping) else [case]
    names = [str(value) for value in values if isinstance(value, (str, os.PathLike, list))]
    return f"{', '.join(names) or file_name(*values) or 'in memory':.300}"


class Makers:
    """Lends each thread a `BatchMaker` with a copy of the chain."""

    def __init__(self, chains: PerThread, new_maker: Callable[[Compose], BatchMaker]) -> None:
        self._chains, self._new_maker = chains, new_maker
        self._by_chain: dict[int, BatchMaker] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Makers, (self._chains, self._new_maker)

    def make(self, task: tuple[Sequence[int], Sequence[int]]) -> Batch:
        with self._chains.borrow() as rest:
            if id(rest) not in self._by_chain:
                self._by_chain[id(rest)] = self._new_maker(rest)
            return self._by_chain[id(rest)].make(*task)
