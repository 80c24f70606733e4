"""MONAI's pos/neg draw alternates ``rand()`` and ``randint()``, so NumPy cannot batch it. This reads ahead instead."""

from __future__ import annotations

from typing import Any

import numpy as np

_WORTH_READING_AHEAD = 200
_CHUNK = 1 << 14


def alternating_draws(
    random: np.random.RandomState, share: float, sizes: tuple[int, int], count: int
) -> tuple[Any, Any]:
    """`count` times, the group 0 with probability `share` or else 1, and then a rank below the size of that group."""
    if count > _CHUNK:
        chunks = [
            alternating_draws(random, share, sizes, min(_CHUNK, count - done)) for done in range(0, count, _CHUNK)
        ]
        return np.concatenate([groups for groups, _ in chunks]), np.concatenate([ranks for _, ranks in chunks])
    if count >= _WORTH_READING_AHEAD and min(sizes) > 1 and max(sizes) <= 2**32:
        state: Any = random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            groups, ranks, used = _replay(random.randint(2**32, size=5 * count, dtype=np.uint32), share, sizes, count)
            random.set_state(state)
            random.randint(2**32, size=used, dtype=np.uint32)
            more_groups, more_ranks = _one_by_one(random, share, sizes, count - len(ranks))
            return np.append(groups, np.array(more_groups, int)), np.append(ranks, np.array(more_ranks, np.int64))
    return _one_by_one(random, share, sizes, count)


def _one_by_one(random: np.random.RandomState, share: float, sizes: tuple[int, int], count: int) -> tuple[Any, Any]:
    groups, ranks = [], []
    fraction, below = random.random_sample, random.randint
    for _ in range(count):
        group = 0 if fraction() < share else 1
        groups.append(group)
        ranks.append(below(sizes[group], dtype=np.int64))  # the default has 32 bits on Windows
    return groups, ranks


def _replay(words: np.ndarray, share: float, sizes: tuple[int, int], count: int) -> tuple[Any, Any, int]:
    """The groups and ranks of up to `count` draws from the generator's 32-bit `words`, and how many words they use.

    NumPy keeps the stream of `RandomState` frozen: a fraction is 53 bits of two words, and an integer is the first
    word after them that, masked to the bits of its range, is within it.
    """
    total = len(words)
    masks = np.array([(1 << (size - 1).bit_length()) - 1 for size in sizes], np.uint32)
    # For a draw that would begin at each word: its group, and the word that gives its rank.
    groups = ((words[:-2] >> 5) * 2.0**-27 + (words[1:-1] >> 6) * 2.0**-53 >= share).astype(int)
    accepted = [np.where(words & mask <= size - 1, np.arange(total), total) for mask, size in zip(masks, sizes)]
    first, second = (np.minimum.accumulate(places[::-1])[::-1][2:] for places in accepted)
    ends = np.where(groups, second, first)

    starts, start, end_of = [], 0, ends.data
    for _ in range(count):
        if start >= total - 2 or (end := end_of[start]) == total:
            break
        starts.append(start)
        start = end + 1
    begun = np.array(starts, int)
    return groups[begun], (words[ends[begun]] & masks[groups[begun]]).astype(np.int64), start
