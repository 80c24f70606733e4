"""The keywords of torch's and MONAI's loaders that `PatchLoader` has no parameter for."""

from __future__ import annotations

from collections.abc import Mapping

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
