"""A generated scan, for trying things out without data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from monai.data import MetaTensor

AIR, FAT, MUSCLE, ORGAN, LESION, BONE = -1000, -90, 40, 120, 75, 700


def ct_phantom(
    shape: Sequence[int] = (160, 128, 96), seed: int = 0, spacing: Sequence[float] = (1.5, 1.5, 2.0), lesions: int = 6
) -> tuple[MetaTensor, MetaTensor]:
    """A float32 torso in Hounsfield units and its label: an organ as class 1, and small lesions as class 2."""
    random = np.random.default_rng(seed)
    x, y, z = np.ix_(*(np.linspace(-1, 1, length, dtype=np.float32) for length in shape))

    def ellipsoid(center: Iterable[float], radii: Iterable[float]) -> np.ndarray:
        terms = [np.square((axis - float(at)) / float(radius)) for axis, at, radius in zip((x, y, z), center, radii)]
        return terms[0] + terms[1] < 1 - terms[2]

    image = np.full(tuple(shape), AIR, np.float32)
    label = np.zeros(tuple(shape), np.float32)
    image[ellipsoid((0, 0, 0), (0.92, 0.8, 4))] = FAT
    image[ellipsoid((0, 0, 0), (0.82, 0.68, 4))] = MUSCLE
    image[ellipsoid((0, -0.45, 0), (0.1, 0.12, 4))] = BONE
    organ = ellipsoid(random.uniform((-0.5, -0.1, -0.3), (-0.35, 0.1, 0.3)), random.uniform(0.18, 0.3, 3))
    image[organ], label[organ] = ORGAN, 1
    for _ in range(lesions):
        lesion = ellipsoid(random.uniform((0.05, -0.25, -0.7), (0.55, 0.4, 0.7)), [random.uniform(0.03, 0.07)] * 3)
        image[lesion], label[lesion] = LESION, 2
    image += 12 * random.standard_normal(tuple(shape), np.float32)
    affine = np.diag([*spacing, 1.0])
    return MetaTensor(image[None], affine=torch.tensor(affine)), MetaTensor(label[None], affine=torch.tensor(affine))
