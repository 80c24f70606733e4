"""The steps that damage the one-hot label of the stage before. They work on the host, in the box around each class."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .patches import Amount, Patches, Random

Operator = tuple[bool, ...]  # for each of its passes, whether that erodes
OPERATORS: dict[str, Operator] = {
    "binary_dilation_torch": (False,),
    "binary_erosion_torch": (True,),
    "binary_closing_torch": (False, True),
    "binary_opening_torch": (True, False),
}


@dataclass(frozen=True)
class Classes:
    """Chooses each sample with the chance `prob`, and then each of its `channels` with the chance `channel_prob`."""

    channels: tuple[int, ...]
    channel_prob: float
    prob: float = 1.0

    def chosen(self, patches: Patches, random: Random) -> Iterator[tuple[np.ndarray, int, list[int]]]:
        """The image, the channel and the other channels, in a random order."""
        for at in np.flatnonzero(random.random(len(patches.images)) < self.prob):
            for channel in random.permutation(self.channels)[random.random(len(self.channels)) < self.channel_prob]:
                yield patches.images[at].numpy(), channel, [own for own in self.channels if own != channel]


def _box_around(mask: np.ndarray, margin: int) -> tuple[slice, ...] | None:
    axes = range(mask.ndim)
    lines = [np.flatnonzero(mask.any(tuple(other for other in axes if other != axis))) for axis in axes]
    return tuple(slice(max(own[0] - margin, 0), own[-1] + 1 + margin) for own in lines) if len(lines[0]) else None


@dataclass(frozen=True, kw_only=True)
class Morphology(Classes):
    """Applies one of `operators` to a class, with a ball of one of `radii`. What it gains, the others lose."""

    operators: Sequence[Operator]
    radii: Amount

    def __call__(self, patches: Patches, random: Random) -> Patches:
        for chosen in self.chosen(patches, random):
            operator = self.operators[int(random.integers(len(self.operators)))]
            self.apply(*chosen, operator, self.radii.draw(random).item())
        return patches

    def apply(self, image: np.ndarray, channel: int, others: list[int], operator: Operator, radius: float) -> None:
        shapes = importlib.import_module("skimage.morphology")
        ball, mask = (shapes.disk if image.ndim == 3 else shapes.ball)(radius, dtype=bool), image[channel] != 0
        if (box := _box_around(mask, len(ball))) is None:
            return
        result = mask[box]
        for erodes in operator:
            result = ~_dilated(~result, ball) if erodes else _dilated(result, ball)
        gained = np.nonzero(result & ~mask[box])
        for other in others:
            image[other][box][gained] = 0
        image[channel][box] = result


def _dilated(mask: np.ndarray, ball: np.ndarray) -> np.ndarray:
    """Each line of the `ball` is one run. So lines are dilated once for each run, and then joined as packed bits."""
    padded = np.pad(mask, [((length - 1) // 2, length // 2) for length in ball.shape])
    runs: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for line in np.ndindex(ball.shape[:-1]):
        runs.setdefault(tuple(np.flatnonzero(ball[line])), []).append(line)
    length, done = mask.shape[-1], set[int]()
    grown, out = np.zeros((*padded.shape[:-1], length), bool), np.zeros_like(np.packbits(mask, -1))
    for run in sorted(filter(None, runs), key=len):  # each contains the one before
        for shift in set(run) - done:
            grown |= padded[..., shift : shift + length]
        done, packed = set(run), np.packbits(grown, -1)
        for line in runs[run]:
            out |= packed[tuple(slice(first, first + count) for first, count in zip(line, mask.shape))]
    return np.unpackbits(out, -1, length).view(bool)


@dataclass(frozen=True, kw_only=True)
class ComponentRemoval(Classes):
    """Removes a connected component of less than `largest_share` of the patch, or gives it to another class."""

    largest_share: float
    other_prob: float

    def __call__(self, patches: Patches, random: Random) -> Patches:
        for image, channel, others in self.chosen(patches, random):
            if (box := _box_around(mask := image[channel] != 0, 0)) is None:
                continue
            labels = importlib.import_module("skimage.measure").label(mask[box])
            small = np.flatnonzero(np.bincount(labels[mask[box]])[1:] < mask.size * self.largest_share)
            if len(small):
                component = labels == 1 + random.choice(small)
                image[channel][box][component] = 0
                if others and random.random() < self.other_prob:
                    image[random.choice(others)][box][component] = 1
        return patches
