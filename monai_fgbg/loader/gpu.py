"""Making batches on a GPU beside the network: on one side stream, with a check, and on the host if that fails."""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from .._core.arrays import plain
from .._core.compiled import on_plain_torch
from .._core.names import root_cause
from .._core.warnings import warn
from ..index.compact import CompactIndex
from ..volumes.volume import Volume

HOST = torch.device("cpu")
MAX_AHEAD = 3  # batches. Each takes memory from the network, with its intermediate results.
_TOLERANCE = 1e-3  # of the largest value; also the share of voxels that may round to another neighbor
_HOLD_NONE = (str, int, float, type, types.ModuleType, CompactIndex)

Make = Callable[[Any, torch.device | None], Any]  # from a task to its batch, on the given device


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream of all loaders and threads. Torch keeps freed memory for each stream, so more would strand it."""
    return torch.cuda.Stream(device)


class Made(NamedTuple):
    """A `batch` that is not yet safe to use. If it was made on the GPU, its `tensors` are `ready` after that event."""

    batch: Any
    ready: torch.cuda.Event | None = None
    tensors: tuple[torch.Tensor, ...] = ()


@dataclass
class GpuWorker:
    """Makes the batches of one loader on `device`. Once it has a `fault`, it makes them on the host and sends them."""

    device: torch.device
    send: Callable[[Any], Any]  # a batch of the host to `device`, in plain torch on the caller's stream
    fault: str | None = None

    def mark(self) -> torch.cuda.Event:
        """An event after all that the caller has asked of the GPU so far."""
        event = torch.cuda.Event(blocking=True)  # so that a thread which waits for it sleeps
        event.record(torch.cuda.current_stream(self.device))
        return event

    def make(self, make: Make, task: Any, mark: torch.cuda.Event) -> Made:
        """On a worker thread, after the `mark` that the caller set when it asked for `task`.

        That wait orders what the user's steps hold before our reads. It also lets the memory of used batches come back,
        which would pile up while the host runs ahead of the GPU.
        """
        if self.fault is not None:
            return Made(make(task, HOST))
        try:
            return self._on_gpu(make, task, mark)
        except Exception as error:
            if isinstance(cause := root_cause(error), (torch.cuda.OutOfMemoryError, OSError, Warning)):
                raise
            fault = _raised(cause)
        made = Made(make(task, HOST))  # an error that the host has too is one of the data or the chain
        self._distrust(fault)
        return made

    def _on_gpu(self, make: Make, task: Any, mark: torch.cuda.Event) -> Made:
        mark.synchronize()
        with torch.cuda.stream(stream := side_stream(self.device)):
            batch = make(task, self.device)
        return Made(batch, stream.record_event(), tuple(cuda_tensors(batch)))

    def hand_over(self, made: Made) -> Any:
        """On the caller's thread: the batch, in a state in which the current stream can use it."""
        if made.ready is None:
            return self.send(made.batch)
        torch.cuda.current_stream(self.device).wait_event(made.ready)
        keep_for_this_stream(made.tensors)
        return made.batch

    def check(self, make: Make) -> None:
        """Compare a small seeded batch, which ``make(None, device)`` gives, as it arrives with that of the host."""

        def on_host() -> list[torch.Tensor]:
            with on_plain_torch():  # a loader on a GPU has no other need to load Numba
                return list(tensors_in(make(None, HOST)))

        try:
            expected = on_host()
        except Exception:  # the first batch will name what is wrong with the data or the chain
            return
        try:
            found = [each.cpu() for each in tensors_in(self.hand_over(self._on_gpu(make, None, self.mark())))]
        except Exception as error:
            if isinstance(cause := root_cause(error), (torch.cuda.OutOfMemoryError, Warning)):
                raise
            self._distrust(_raised(cause))
            return
        if not _agree(found, expected) and _agree(on_host(), expected):  # a user's step may draw anew at each call
            self._distrust("a trial batch had other values there than on the host")

    def _distrust(self, fault: str) -> None:
        if self.fault is None:
            self.fault = f"The loader makes its batches on the host and sends them to {self.device}, because {fault}."
            warn(f"{self.fault} That is slower. Please report this, with the output of monai-fgbg selftest.")


def _raised(error: BaseException) -> str:
    return f'making one there failed with {type(error).__name__} "{error!s:.200}"'


def _agree(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    def agree(mine: torch.Tensor, theirs: torch.Tensor) -> bool:
        if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
            return False
        scale = float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        wrong = ~torch.isclose(mine.double(), theirs.double(), 0, _TOLERANCE * scale, equal_nan=True)
        return bool(wrong.sum() <= _TOLERANCE * wrong.numel())

    return len(found) == len(expected) and all(map(agree, found, expected))


def keep_for_this_stream(values: Any) -> None:
    """The memory of `values` belongs to another stream, and must not be used again before the current one is done."""
    for tensor in cuda_tensors(values):
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def cuda_tensors(values: Any) -> Iterator[torch.Tensor]:
    """The tensors in `values` that are on a GPU."""
    return (tensor for tensor in tensors_in(values) if tensor.is_cuda)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """The tensors that `values` holds, without their metadata, in whatever containers and objects they are."""
    waiting, seen = [values], dict[int, Any]()
    while waiting:
        value = waiting.pop()
        if isinstance(value, torch.Tensor):
            yield plain(value)
        elif not (isinstance(value, _HOLD_NONE) or id(value) in seen):
            seen[id(value)] = value
            waiting += _held_by(value)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, Volume):
        return [getattr(value._reader, "tensor", None)]
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, types.FunctionType):  # and not its globals
        return [value.__closure__, value.__defaults__]
    return gc.get_referents(value)
