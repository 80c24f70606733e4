"""What a loader takes over from a script: the cases, chain and cache of its dataset, and `DataLoader`'s keywords."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from monai.data import CacheDataset, Dataset, PersistentDataset
from monai.transforms import RandomizableTrait, Transform
from torch.utils import data as torch_data

from .._core.warnings import warn
from ..cache.patch_cache import PatchCacheDataset
from ..compiler.staged import joined, steps_in
from ..runtime.introspection import is_users_code
from ..transforms.compose import is_cacheable, leaves

_KNOWN = CacheDataset, PersistentDataset, PatchCacheDataset, Dataset, torch_data.Subset
# A subclass that overrides one of these may give anything.
_METHODS = (
    "__getitem__",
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

    cases: Sequence[Any]
    chain: Any
    dataset: Any = None
    is_opaque: bool = False  # `cases` is a dataset whose items may differ at each fetch
    kept: Collection[int] | None = None  # the positions of the cases that may be kept once prepared, if not all
    cached: Mapping[int, Any] = field(default_factory=dict)  # by position, what `cached_steps` have made of a case
    cached_steps: Sequence[Any] = ()
    patch_cache: Mapping[str, Any] = field(default_factory=dict)  # arguments for a PatchCacheDataset
    runs_whole_chain: bool = False  # at each fetch, so that the dataset would follow a change to any step
    contents: Sequence[object] = ()  # objects of which some are replaced when the dataset gets other cases

    @property
    def is_random(self) -> bool:
        """Whether a step says that it is random."""
        return any(isinstance(leaf, RandomizableTrait) for step in steps_in(self.chain) for leaf in leaves(step))

    @property
    def names(self) -> Sequence[Any]:
        """What stands for each case in messages and between ranks. Asking an opaque dataset would load it."""
        return range(len(self.cases)) if self.is_opaque else self.cases

    def has_cases_of(self, other: Source) -> bool:
        sizes, others = ((len(each.cases), len(each.contents)) for each in (self, other))
        return sizes == others and all(map(operator.is_, self.contents, other.contents))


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
    if not isinstance(given, torch_data.Dataset):
        if chain is None and isinstance(given, Sequence):
            raise TypeError("A list of cases needs a chain, which may be []. A dataset of MONAI brings its own.")
        if isinstance(given, Sequence) or hasattr(given, "__array__"):
            return Source(given, chain)
    if (found := _unpacked(given)) is None:
        return Source(given, [] if chain is None else chain, given, is_opaque=True, kept=())
    if chain is None:
        return replace(found, dataset=given)
    if all(is_cacheable(step) and not is_users_code(step) for step in steps_in(found.chain)):
        return Source(given, chain, given, contents=found.contents)
    return replace(found, dataset=given, chain=joined(found.chain, chain))


def warn_of_opaque(source: Source) -> None:
    """Warn that the dataset of `source` makes its items in a way of its own, which the loader cannot speed up."""
    warn(
        f"PatchLoader cannot see how {type(source.dataset).__name__} makes its items, so it fetches each anew, on one "
        "thread and at that dataset's own speed, and its seed does not reach them. Give it the cases and their chain, "
        "or MONAI's Dataset, CacheDataset or PersistentDataset. If the items never change, give it list(dataset).",
        stacklevel=3,
    )


def _unpacked(dataset: Any) -> Source | None:
    """None for a dataset that may do more than run its chain on its cases."""
    base = next((kind for kind in _KNOWN if isinstance(dataset, kind)), None)
    if base is None or any(getattr(type(dataset), name, None) is not getattr(base, name, None) for name in _METHODS):
        return None
    if base is torch_data.Subset:
        whole = _unpacked(dataset.dataset)
        return whole and _subset(whole, [range(len(whole.cases))[at] for at in dataset.indices])
    if isinstance(dataset.data, torch_data.Dataset):
        inner = _unpacked(dataset.data)
        return inner and replace(inner, chain=joined(inner.chain, dataset.transform))
    source = Source(dataset.data, dataset.transform, contents=_contents(dataset.data))
    if base is CacheDataset:
        return _with_cache(source, dataset)
    if base is PatchCacheDataset:
        return replace(source, patch_cache=dataset._arguments())
    if base is PersistentDataset and dataset.cache_dir is not None:
        return replace(source, patch_cache={"cache_dir": dataset.cache_dir / CACHE_SUBFOLDER})
    return replace(source, runs_whole_chain=True)


def _contents(cases: Any) -> list[object]:
    if not isinstance(cases, (list, tuple)):  # it may make a new object each time that it is asked for a case
        return [cases]
    return [value for case in cases for value in (case.values() if isinstance(case, Mapping) else [case])]


def _with_cache(source: Source, dataset: CacheDataset) -> Source:
    if dataset.hash_as_key:
        by_key = {key: slot for slot, key in enumerate(dataset._hash_keys)}
        keys = enumerate(map(dataset.hash_func, dataset.data))
        slots = {at: by_key[key] for at, key in keys if key in by_key}
    else:
        slots = {at: at for at in range(dataset.cache_num)}
    source = replace(source, kept=slots.keys(), contents=[*source.contents, dataset._cache])
    if dataset.runtime_cache not in (False, None):  # it is filled only as the dataset itself is read
        return source
    steps = list(dataset.transform.transforms)
    ends = (
        at for at, step in enumerate(steps) if isinstance(step, RandomizableTrait) or not isinstance(step, Transform)
    )
    cached = {at: dataset._cache[slot] for at, slot in slots.items()}
    return replace(source, cached=cached, cached_steps=steps[: next(ends, len(steps))])


def _subset(whole: Source, positions: Sequence[int]) -> Source:
    cases = [whole.cases[at] for at in positions]
    return replace(
        whole,
        cases=cases,
        kept=None if whole.kept is None else {new for new, at in enumerate(positions) if at in whole.kept},
        cached={new: whole.cached[at] for new, at in enumerate(positions) if at in whole.cached},
        contents=[*whole.contents, *(cases if isinstance(whole.cases, (list, tuple)) else ())],
    )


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
