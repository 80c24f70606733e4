"""The preprocessed cases: read in place, or kept in memory or on the GPU while a budget lasts."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.transfers import uploaded
from ..loader.memory import available_bytes


class PreprocessedCase(NamedTuple):
    """One preprocessed case.

    The arrays are channel-first with three spatial axes, and slicing one reads only that box.
    """

    image: Any
    labels: Sequence[Any]  # the label, and in a cascade that of the stage before, which has no channel axis
    shape: tuple[int, ...]
    classes: Mapping[Hashable, np.ndarray]  # some voxels of each class or region that occurs


class KeptCases:
    """The cases that the training and the validation loader keep, in at most so many bytes on the host and the GPU.

    Other programs take memory too, such as the other folds. So the host keeps a case only if `reserve` stays free.
    """

    def __init__(self, on_host: float, on_gpu: float, reserve: float = 0) -> None:
        self._budgets, self._reserve, self._lock = {"host": on_host, "gpu": on_gpu}, reserve, threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.cases, self._left = dict[str, PreprocessedCase](), dict(self._budgets)

    def take(self, place: str, size: int) -> bool:
        """Whether `size` more bytes fit on the "host" or the "gpu". If so, they are counted."""
        with self._lock:
            fits = size <= self._left[place] and (place == "gpu" or available_bytes() - size >= self._reserve)
            self._left[place] -= size * fits
        return fits


class Cases:
    """The cases of a `dataset` of nnU-Net. Each is kept when it is first drawn, so that training starts at once."""

    def __init__(self, dataset: Any, store: KeptCases, gpu: torch.device | None) -> None:
        self._dataset, self.store, self._gpu = dataset, store, gpu
        self.names = np.array(dataset.identifiers)
        self._keys = [f"{getattr(dataset, 'source_folder', '')}/{name}" for name in self.names]
        self._locks = [threading.Lock() for _ in self.names]

    def unkept(self) -> Cases:
        """The same cases, of which only the boxes are read."""
        return Cases(self._dataset, KeptCases(0, 0), None)

    def get(self, at: int, device: torch.device) -> PreprocessedCase:
        """For a patch on `device`. On a GPU, call this on the side stream, which then orders all use of the case."""
        kept, key = self.store.cases, self._keys[at]
        if (case := kept.get(key)) is None:
            with self._locks[at]:
                return kept.get(key) or self._keep(key, self._opened(at), device == self._gpu)
        # A case on the GPU is of no use to a loader that works on the host.
        return self._opened(at) if isinstance(case.image, torch.Tensor) and device != self._gpu else case

    def _opened(self, at: int) -> PreprocessedCase:
        try:
            image, label, earlier, properties = self._dataset.load_case(str(self.names[at]))
        except Exception as error:
            raise RuntimeError(
                f"The case {self.names[at]} in {self._dataset.source_folder} cannot be read: {error}"
            ) from error
        classes = {name: np.asarray(own)[:, 1:] for name, own in properties["class_locations"].items() if len(own)}
        return PreprocessedCase(
            image, [label] if earlier is None else [label, earlier], tuple(image.shape[1:]), classes
        )

    def _keep(self, key: str, case: PreprocessedCase, is_for_gpu: bool) -> PreprocessedCase:
        arrays = [case.image, *case.labels]
        size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        listed = sum(4 * own.size for own in case.classes.values())
        on_gpu = is_for_gpu and self.store.take("gpu", size)
        if not (on_gpu or self.store.take("host", size + listed)):
            return case
        arrays = [np.array(array[...]) for array in arrays]
        if on_gpu and self._gpu is not None:
            arrays = [uploaded([array], self._gpu)[0] for array in arrays]
        classes = {name: own.astype(np.int32) for name, own in case.classes.items()}
        return self.store.cases.setdefault(key, PreprocessedCase(arrays[0], arrays[1:], case.shape, classes))
