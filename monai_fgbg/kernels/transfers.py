"""Copies to and from a GPU for which nobody waits. One from or to pageable memory would stall the stream."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._core.arrays import numpy_dtype, torch_dtype

_ALIGNMENT = 16


def is_on_host(array: Any) -> bool:
    """Whether `array` is a NumPy array or a tensor on the CPU."""
    return isinstance(array, np.ndarray) or bool(array.is_cpu)


def _dtype_on_device(array: Any) -> torch.dtype:
    is_uint16 = isinstance(array, np.ndarray) and array.dtype.char == "H"
    return torch.uint16 if is_uint16 else torch_dtype(array.dtype)


def uploaded(arrays: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    """Contiguous copies of host `arrays` on `device`, made with one transfer."""
    dtypes = list(map(_dtype_on_device, arrays))
    sizes = [
        (own.size if isinstance(own, np.ndarray) else own.numel()) * to.itemsize for own, to in zip(arrays, dtypes)
    ]
    *starts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    staging = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    memory = staging.numpy()
    for array, dtype, start, size in zip(arrays, dtypes, starts, sizes):
        if isinstance(array, np.ndarray):
            np.copyto(np.ndarray(array.shape, numpy_dtype(dtype), memory, start), array, casting="unsafe")
        else:
            staging[start : start + size].view(dtype).view(array.shape).copy_(array)
    moved = staging.to(device, non_blocking=True)
    typed = {dtype: moved.view(dtype) for dtype in set(dtypes)}
    return [
        typed[dtype].narrow(0, start // dtype.itemsize, size // dtype.itemsize).view(array.shape)
        for array, dtype, start, size in zip(arrays, dtypes, starts, sizes)
    ]


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._host.copy_(tensor, non_blocking=True)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def has_arrived(self) -> bool:
        return self._done is None or bool(self._done.query())

    def result(self) -> torch.Tensor:
        if not self.has_arrived():
            assert self._done is not None
            self._done.synchronize()
        return self._host


class FetchedOnUse(Sequence[Any]):
    """A list in a trace whose entries are on a GPU. Only whoever reads it waits for that device."""

    def __init__(self, device: torch.device, fetch: Callable[[], list[Any]]) -> None:
        self._device, self._fetch = device, fetch
        self._entries: list[Any] | None = None

    def _listed(self) -> list[Any]:
        if self._entries is None:
            torch.cuda.synchronize(self._device)  # the reader may be on another stream
            self._entries = self._fetch()
        return self._entries

    def __getitem__(self, at: Any) -> Any:
        return self._listed()[at]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def __eq__(self, other: object) -> bool:
        return self._listed() == other

    def __repr__(self) -> str:
        return repr(self._listed())

    def __deepcopy__(self, memo: Any) -> FetchedOnUse:
        return self

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (self._listed(),)
