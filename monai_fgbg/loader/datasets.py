"""What a loader takes over from a script: the cases, chain and cache of its dataset, and `DataLoader`'s keywords."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from monai.data import CacheDataset, Dataset, PersistentDataset
from monai.transforms import RandomizableTrait, Transform
from torch.utils import data as torch_data

from .._core.warnings import warn
from ..cache.patch_cache import PatchCacheDataset
from ..compiler.staged import as_written, joined, steps_in
from ..transforms.compose import is_cacheable, leaves, runs_in_order

_KNOWN = CacheDataset, PersistentDataset, PatchCacheDataset, Dataset, torch_data.Subset
# A subclass that overrides one of these may give anything.
_METHODS = (
    "__getitem__",
    "__getitems__",
    "__len__",
    "_transform",
    "_load_cache_item",
    "_cachecheck",
    "_pre_transform",
    "_post_transform",
)
CACHE_SUBFOLDER = "monai_fgbg"


@dataclass(frozen=True)
class Source:
    """The `cases` of a loader and their `chain`, with what the `dataset` that they came from says about them."""

    cases: Any
    chain: Any
    dataset: Any = None  # None for a list of cases
    is_opaque: bool = False  # `cases` is a dataset that makes its items in a way of its own
    kept: Collection[int] | None = None  # the positions of the cases that may be kept once prepared, if not all
    cached_steps: Sequence[Any] = ()  # the first steps, which the dataset runs only once for those cases
    cached: Mapping[int, Any] = field(default_factory=dict)  # by position, what it has made of a case with them
    is_cached_slowly: bool = False  # by a chain that is not accelerated
    patch_cache: Mapping[str, Any] = field(default_factory=dict)  # arguments for a PatchCacheDataset

    @property
    def is_random(self) -> bool:
        """Whether a step says that it is random."""
        return _is_random(self.chain) or _is_random(self.cases)

    @property
    def is_stored(self) -> bool:
        """Whether `cases` only holds its items. Any other sequence may give another one each time that it is asked."""
        return _is_stored(self.cases)

    @property
    def names(self) -> Sequence[Any]:
        """What stands for each case in messages and between ranks. Asking for a case might load it."""
        return _names_in(self.cases)


def source_of(given: Any, chain: Any) -> Source:
    """The `Source` of a loader. `given` is a list of cases or a dataset. A `chain` comes after that of the dataset."""
    if isinstance(given, torch_data.IterableDataset):
        raise TypeError(
            f"{type(given).__name__} is an IterableDataset, and PatchLoader must pick cases by their position. Give it "
            "a list of cases and their chain, or keep MONAI's DataLoader and give that dataset accelerate(chain)."
        )
    if not hasattr(given, "__len__") or isinstance(given, (str, Mapping)) or not len(given):
        raise ValueError("cases must be a dataset, or a list with a dictionary for each case; it must not be empty.")
    if isinstance(chain, int):
        raise TypeError(f"The second argument of PatchLoader is the chain, so write batch_size={chain}.")
    if chain is None and isinstance(given, Sequence) and not isinstance(given, torch_data.Dataset):
        raise TypeError("A list of cases needs a chain, which may be []. A dataset of MONAI brings its own.")
    if (found := _unpacked(given)) is None:
        return Source(given, [] if chain is None else chain, given, is_opaque=True, kept=())
    if found.chain is None and chain is not None:
        return replace(found, chain=chain)
    return replace(found, dataset=given, chain=_followed_by(found.chain, chain))


def warn_of_opaque(source: Source) -> None:
    """Warn that the dataset of `source` makes its items in a way of its own, which the loader cannot speed up."""
    warn(
        f"PatchLoader cannot see how {type(source.dataset).__name__} makes its items, so it fetches each anew, on one "
        "thread and at that dataset's own speed, and its seed does not reach them. Give it the cases and their chain, "
        "or MONAI's Dataset, CacheDataset or PersistentDataset. If the items never change, give it list(dataset).",
        stacklevel=3,
    )


def _unpacked(dataset: Any) -> Source | None:
    """None for a dataset that may do more than run its chain on its cases. A bare sequence has the chain None."""
    if not issubclass(type(dataset), torch_data.Dataset):
        is_bare = isinstance(dataset, Sequence) or hasattr(dataset, "__array__")
        return Source(dataset, None) if is_bare and not hasattr(dataset, "__getitems__") else None
    base = next((kind for kind in _KNOWN if isinstance(dataset, kind)), None)
    if base is None or not _inherits(dataset, base, _METHODS):
        return None
    if base is torch_data.Subset:
        whole = _unpacked(dataset.dataset)
        return whole and _subset(whole, [range(len(whole.cases))[at] for at in dataset.indices])
    inner = _unpacked(dataset.data) if isinstance(dataset.data, torch_data.Dataset) else Source(dataset.data, None)
    if inner is None:
        return None
    source = replace(inner, chain=_followed_by(inner.chain, dataset.transform))
    if base is CacheDataset:
        return _with_cache(source, inner, dataset)
    if base is PatchCacheDataset:
        arguments = dataset._arguments()
    elif base is PersistentDataset and dataset.cache_dir is not None:
        arguments = {"cache_dir": dataset.cache_dir / CACHE_SUBFOLDER}
    else:
        return source
    steps = [leaf for step in steps_in(source.chain) for leaf in leaves(step)]
    return Source(source.cases, source.chain, cached_steps=steps, patch_cache=arguments)


def _inherits(value: object, base: type, methods: Sequence[str]) -> bool:
    return all(getattr(type(value), name, None) is getattr(base, name, None) for name in methods)


def _is_stored(cases: object) -> bool:
    if isinstance(cases, (np.ndarray, torch.Tensor)):
        return True
    return any(_inherits(cases, kind, ["__getitem__"]) for kind in (list, tuple))


def _followed_by(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return first if first is not None else [] if second is None else second
    return joined(first, second)


def _with_cache(source: Source, inner: Source, dataset: CacheDataset) -> Source | None:
    """`source` with the cache of `dataset`, whose data is `inner`."""
    if not dataset.cache_num and inner.patch_cache:
        return source
    steps = list(dataset.transform.transforms)
    ends = (
        at for at, step in enumerate(steps) if isinstance(step, RandomizableTrait) or not isinstance(step, Transform)
    )
    earlier = [] if inner.chain is None else [leaf for step in steps_in(inner.chain) for leaf in leaves(step)]
    done = [*earlier, *steps[: next(ends, len(steps))]]
    if not dataset.cache_num:
        return replace(source, kept=(), cached_steps=inner.cached_steps if inner.cached else done)
    if not all(map(is_cacheable, earlier)) or (inner.cached and dataset.cache_num < len(dataset)):
        return None  # it holds one outcome of a random step, or its cases start from two caches
    if dataset.hash_as_key:
        by_key = {key: slot for slot, key in enumerate(dataset._hash_keys)}
        keys = enumerate(map(dataset.hash_func, dataset.data))
        slots = {at: by_key[key] for at, key in keys if key in by_key}
    else:
        slots = {at: at for at in range(dataset.cache_num)}
    is_filled = dataset.runtime_cache in (False, None)  # or else only as the dataset itself is read
    return Source(
        source.cases,
        source.chain,
        kept=slots.keys(),
        cached_steps=done,
        cached={at: dataset._cache[slot] for at, slot in slots.items()} if is_filled else {},
        is_cached_slowly=is_filled and as_written(dataset.transform) is dataset.transform,
    )


def _subset(whole: Source, positions: Sequence[int]) -> Source:
    return replace(
        whole,
        cases=[whole.cases[at] for at in positions] if whole.is_stored else torch_data.Subset(whole.cases, positions),
        kept=None if whole.kept is None else {new for new, at in enumerate(positions) if at in whole.kept},
        cached={new: whole.cached[at] for new, at in enumerate(positions) if at in whole.cached},
    )


def _is_random(value: Any) -> bool:
    """For a chain, or for a dataset with the chains and the datasets that it holds."""
    if isinstance(value, torch_data.Dataset):
        return any(map(_is_random, [part for part in vars(value).values() if _may_hold_steps(part)]))
    if runs_in_order(value := as_written(value)):
        value = value.transforms
    if isinstance(value, (list, tuple)):
        return _may_hold_steps(value) and any(map(_is_random, value))
    return isinstance(value, RandomizableTrait)


def _may_hold_steps(value: object) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return callable(first) or isinstance(first, torch_data.Dataset)


def _names_in(cases: Any) -> Sequence[Any]:
    """For a dataset that we cannot see into, they come from the first list that it holds with an item for each case."""
    if _is_stored(cases):
        return cases  # type: ignore[no-any-return]
    if isinstance(cases, torch_data.Subset):
        names = _names_in(cases.dataset)
        return [names[at] for at in cases.indices]
    if isinstance(cases, torch_data.ConcatDataset):
        return [name for part in cases.datasets for name in _names_in(part)]
    for part in getattr(cases, "__dict__", {}).values():
        has_items = isinstance(part, (torch_data.Subset, Dataset)) or (
            _is_stored(part) and getattr(part, "ndim", None) != 0
        )
        if has_items and len(part) >= len(cases):
            return _names_in(part)
    return range(len(cases))


# They are about worker processes and their queues, where a PatchLoader has threads that keep one batch ahead each.
_WITHOUT_EFFECT = frozenset(
    {
        *("persistent_workers", "prefetch_factor", "timeout", "multiprocessing_context", "worker_init_fn"),
        *("in_order", "pin_memory_device", "buffer_size", "buffer_timeout", "use_thread_workers"),
    }
)
_REFUSED = {  # each with its default, and what to write for any other value
    "batch_sampler": (None, "Pass a sampler, with batch_size and drop_last."),
    "repeats": (1, "Pass steps for a longer epoch; a new batch costs little more than a repeated one."),
}


def require_acceptable(keywords: Mapping[str, object]) -> None:
    """Raise a TypeError with the way out for a keyword that is unknown, or whose effect would be lost."""
    for name, value in keywords.items():
        if name in _REFUSED and value != _REFUSED[name][0]:
            raise TypeError(f"PatchLoader does not take {name}. {_REFUSED[name][1]}")
        if name not in _REFUSED and name not in _WITHOUT_EFFECT:
            raise TypeError(f"PatchLoader got an unexpected keyword argument {name!r}.")
