"""From samples that hold patches to samples that hold tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Hashable, Sequence
from operator import itemgetter
from typing import Any

import torch

from ..volumes.volume import Volume
from .lazy_array import LazyArray, finished, lazy_array_of, untouched_voxels, with_one_record
from .renderer import render

Sample = dict[Hashable, Any]
Data = Sample | list["Data"]  # a cropper makes a list of each sample
Memory = Callable[[Hashable, Sequence[LazyArray]], Sequence[torch.Tensor | None]]  # where the patches of a key go


def map_samples(change: Callable[[Sample], Data], data: Data) -> Data:
    """`data` with a `change` of each sample, however deep that lies in lists."""
    if not isinstance(data, (list, tuple)):
        return change(data)
    return [change(item) if type(item) is dict else map_samples(change, item) for item in data]


def samples_in(data: Data) -> list[Sample]:
    """The samples of `data`, however deep they lie in lists."""
    if not isinstance(data, (list, tuple)):
        return [data]
    return [sample for item in data for sample in ([item] if type(item) is dict else samples_in(item))]


def materialize(
    samples: Sequence[Sample],
    keys: Collection[Hashable] | None = None,
    memory: Memory | None = None,
    unwrapped: Container[Hashable] = (),
) -> None:
    """Put a tensor in the place of each patch of `samples`, or of each at `keys`. All are rendered together.

    The patches at the `unwrapped` keys are rendered into their `memory`, and stay in the samples as they are.
    """
    columns: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        for key, value in sample.items():
            if type(value) is LazyArray and (keys is None or key in keys):
                columns.setdefault(key, []).append(sample)
    places, views, outs = [], [], []
    for key, column in columns.items():
        patches = list(map(itemgetter(key), column))
        for sample, patch, out in zip(column, patches, memory(key, patches) if memory else [None] * len(column)):
            if out is None and (voxels := untouched_voxels(patch)) is not None:
                sample[key] = finished(patch, voxels)
            else:
                places.append((sample, key))
                views.append(patch.view)
                outs.append(out)
    for (sample, key), voxels in zip(places, render(views, outs) if views else ()):
        if key not in unwrapped:
            sample[key] = finished(sample[key], voxels)


def loaded(volume: Volume) -> torch.Tensor:
    """All of `volume` in memory, with its deferred steps carried out."""
    if volume.ndim not in (3, 4):
        return volume.load()
    patch = lazy_array_of(volume)
    if patch.view.linear is not None or (patch.view.is_moved and not patch.records):
        patch = with_one_record(patch, keeps_markers=True)
    return finished(patch, render([patch.view])[0])
