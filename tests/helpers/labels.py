"""Label maps for the tests of components, clean-up and metrics."""

import numpy as np

METRICS = ["DiceMetric", "HausdorffDistanceMetric", "SurfaceDistanceMetric", "SurfaceDiceMetric"]


def label_map(shape, seed, classes=4):
    """Blocks, hollow boxes and noise as uint8, in shares that depend on the seed. Some classes may be absent."""
    random = np.random.default_rng(seed)
    side = random.choice([1, 3, 20])
    coarse = random.integers(0, classes, [-(-length // side) for length in shape], np.uint8)
    coarse *= random.random(coarse.shape) < random.choice([0.1, 0.5, 1])
    label = coarse[np.ix_(*(np.arange(length) // side for length in shape))]
    for _ in range(random.integers(4)):
        starts = [random.integers(max(length - 2, 1)) for length in shape]
        box = label[tuple(slice(start, start + random.integers(3, 9)) for start in starts)]
        inner = box[(slice(1, -1),) * len(shape)]
        content = inner.copy()
        box[:] = random.integers(classes)
        inner[:] = content
    noisy = random.random(shape) < random.choice([0, 0.03, 0.2])
    return np.where(noisy, random.integers(0, classes, shape, np.uint8), label)


def one_hot(label, classes=4):
    return np.stack([label == number for number in range(classes)])


def metric_of(module, name, classes=4, **options):
    """Our metric or MONAI's, by default without the background. Surface Dice gets thresholds for so many `classes`."""
    thresholds = [[1.5] * (classes - 1)] if name == "SurfaceDiceMetric" else []
    return getattr(module, name)(*thresholds, **{"include_background": False} | options)
