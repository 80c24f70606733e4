"""The preprocessed cases: read in place, or kept in memory or on the GPU while a budget lasts."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.transfers import uploaded
from ..loader.moving import keep_for


class Case(NamedTuple):
    """The arrays are channel-first with three spatial axes, and slicing one reads only that box."""

    image: Any
    labels: Sequence[Any]  # the label, and in a cascade that of the stage before, which has no channel axis
    shape: tuple[int, ...]
    classes: Mapping[Hashable, np.ndarray]  # some voxels of each class or region that occurs


class Budget:
    """Bytes that the training and the validation loader share."""

    def __init__(self, on_host: float, on_gpu: float) -> None:
        self._left, self._lock = {"host": on_host, "gpu": on_gpu}, threading.Lock()

    def take(self, place: str, size: int) -> bool:
        with self._lock:
            fits = size <= self._left[place]
            self._left[place] -= size * fits
        return fits


class Cases:
    """Those of a `dataset` of nnU-Net. Each is kept when it is first drawn, so that training starts at once."""

    def __init__(self, dataset: Any, budget: Budget, gpu: torch.device | None) -> None:
        self._dataset, self._budget, self._gpu = dataset, budget, gpu
        self.names = np.array(dataset.identifiers)
        self._kept: dict[int, Case] = {}
        self._locks = [threading.Lock() for _ in self.names]

    def __getitem__(self, at: int) -> Case:
        if at not in self._kept:
            with self._locks[at]:
                if at not in self._kept and not self._keep(at, case := self._opened(at)):
                    return case
        if isinstance((case := self._kept[at]).image, torch.Tensor):
            keep_for([case.image, case.labels], torch.cuda.current_stream(self._gpu))
        return case

    def _opened(self, at: int) -> Case:
        try:
            image, label, earlier, properties = self._dataset.load_case(str(self.names[at]))
        except Exception as error:
            raise RuntimeError(
                f"The case {self.names[at]} in {self._dataset.source_folder} cannot be read: {error}"
            ) from error
        classes = {name: np.asarray(own)[:, 1:] for name, own in properties["class_locations"].items() if len(own)}
        return Case(image, [label] if earlier is None else [label, earlier], tuple(image.shape[1:]), classes)

    def _keep(self, at: int, case: Case) -> bool:
        arrays = [case.image, *case.labels]
        size = sum(int(np.prod(array.shape)) * array.dtype.itemsize for array in arrays)
        listed = sum(4 * own.size for own in case.classes.values())
        on_gpu = self._gpu is not None and self._budget.take("gpu", size)
        if not (on_gpu or self._budget.take("host", size + listed)):
            return False
        arrays = [np.array(array[...]) for array in arrays]
        if on_gpu and self._gpu is not None:
            arrays = [uploaded([array], self._gpu)[0] for array in arrays]
            torch.cuda.current_stream(self._gpu).record_event().synchronize()  # the other threads have other streams
        classes = {name: own.astype(np.int32) for name, own in case.classes.items()}
        self._kept[at] = Case(arrays[0], arrays[1:], case.shape, classes)
        return True
