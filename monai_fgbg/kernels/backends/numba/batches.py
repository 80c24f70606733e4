"""For batches of many small patches, where making a `Job` for each would take longer than its voxels."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import kernel
from ...job import CONSTANT
from .jobs import _linear, new_scratch
from .votes import vote


@kernel()
def warp_image(block: Any, matrix: Any, fill: int, out: Any) -> None:
    """Warp a contiguous channel-first `block` by `matrix` into `out`, linearly. Beyond the block is `fill`."""
    _, planes, lines, length = block.shape
    layout = np.array([[lines * length, length, 1], [0, 0, 0], [planes, lines, length], [planes, lines, length]])
    scratch = new_scratch()
    for channel in range(len(out)):
        flat, point_ops = block[channel].reshape(-1), np.empty((0, 3), np.float32)
        _linear(flat, 0, layout, matrix, CONSTANT, np.float32(fill), out[channel], point_ops, scratch, 0, out.shape[1])


@kernel()
def warp_label(block: Any, matrix: Any, fill: int, out: Any) -> None:
    """Warp each channel of a label `block` by `matrix` into `out`, with nnU-Net's vote among the eight neighbors."""
    _, planes, lines, length = block.shape
    for channel in range(len(out)):
        flat = block[channel].reshape(-1)
        vote(flat, 0, (lines * length, length, 1), (planes, lines, length), matrix, None, fill, out[channel])


@kernel(_nrt=False)
def mirror(batch: Any, flips: Any, out: Any) -> None:
    """Write each sample of `batch` into `out`, flipped as its row of three in `flips` says."""
    count, channels, planes, lines, length = batch.shape
    for number in range(count * channels):
        sample, channel = number // channels, number % channels
        for plane in range(planes):
            values = batch[sample, channel, planes - 1 - plane if flips[sample, 0] else plane]
            for line in range(lines):
                given, row = values[lines - 1 - line if flips[sample, 1] else line], out[sample, channel, plane, line]
                if flips[sample, 2]:
                    for at in range(length):
                        row[at] = given[np.uint64(length - 1 - at)]
                else:
                    for at in range(length):
                        row[at] = given[at]
