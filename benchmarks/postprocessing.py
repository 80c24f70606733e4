"""From a network's scores to labels on the grid of a full-size CT, and the argmax of a validation."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from scipy.ndimage import uniform_filter

import monai_fgbg as ours

from .cases import KEYS
from .measure import Row, costs, resident_megabytes
from .preparation import MODES, SPACING, write_ct


def scores_for(label: np.ndarray, classes: int, signal: float = 8) -> torch.Tensor:
    """Logits like those of a trained network: high inside each structure, soft at its border, and with noise."""
    scores = 0.3 * np.random.default_rng(0).standard_normal((classes, *label.shape), "f4")
    for number in np.unique(label := np.minimum(label, classes - 1)).astype(int):
        scores[number] += signal * uniform_filter((label == number).astype("f4"), 3)
    return torch.from_numpy(scores)


def _compared(work: str, steps: list[Any], data: Any) -> Iterator[Row]:
    mine, theirs = partial(ours.accelerate(steps), data), partial(mt.Compose(steps), data)
    yield from costs(work, mine, "MONAI", theirs)


def run() -> Iterator[Row]:
    front = mt.Compose(
        [
            mt.LoadImaged(KEYS, ensure_channel_first=True),
            mt.Orientationd(KEYS, "RAS"),
            mt.Spacingd(KEYS, SPACING, mode=MODES),
        ]
    )
    with tempfile.TemporaryDirectory() as scratch:
        case = front(write_ct(Path(scratch)))
    label = case["label"][0].numpy()

    def predicted(classes: int, signal: float = 8) -> Any:
        return case | {"pred": MetaTensor(scores_for(label, classes, signal))}

    softmax, argmax = mt.Activationsd("pred", softmax=True), mt.AsDiscreted("pred", argmax=True)
    linear, nearest = (mt.Invertd("pred", front, "image", nearest_interp=own) for own in (False, True))
    yield from _compared("invert and argmax, 14 classes", [linear, argmax], predicted(14))
    yield from _compared("invert and argmax, 2 classes", [linear, argmax], predicted(2))
    yield from _compared("invert and argmax, 14 classes of pure noise", [linear, argmax], predicted(14, 0))
    yield from _compared("softmax, invert and argmax, 14 classes", [softmax, linear, argmax], predicted(14))
    yield from _compared("argmax and invert with nearest_interp, 14 classes", [argmax, nearest], predicted(14))
    yield from _compared("softmax and invert, 2 classes", [softmax, linear], predicted(2))
    for classes in (2, 14):
        one_hot = mt.AsDiscrete(argmax=True, to_onehot=classes)
        yield from _compared(f"argmax and one-hot, {classes} classes", [one_hot], predicted(classes)["pred"])

    fast = ours.accelerate([linear, argmax])
    data = predicted(14)
    differing = fast(data)["pred"] != argmax(linear(data))["pred"]
    print(f"Of {differing.numel():,} labels, {int(differing.sum()):,} differ from MONAI's.")
    # MONAI would need 40 GB for this, so the peer is the size of the scores themselves.
    data = predicted(100)
    size, peak = data["pred"].nbytes / 1e6, resident_megabytes(partial(fast, data))
    yield Row("invert and argmax, 100 classes, peak memory", "the scores", size, peak, "MB")
