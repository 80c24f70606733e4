"""The commonest scans as Numba kernels. Each reads a block once and holds no GIL, so it scales with the threads."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._core.compiled import flat_view, kernel
from ...scans import ROW_BITS, ROW_BYTES, BitRows

_GATHER_BITS = np.uint64(0x8040201008040201)  # as a factor, it moves the bit of byte i to bit 63 - i


def fgbg_rows(start: int, label: np.ndarray, image: np.ndarray | None, threshold: Any) -> tuple[BitRows, BitRows, bool]:
    """The foreground and background of one channel of a block, and whether the label holds NaN."""
    inputs = _in_runs(label) if image is None else _in_runs(label, image)
    count = -(-label.size // ROW_BITS)
    bits, counts = np.empty((2, count, ROW_BYTES), np.uint8), np.empty((2, count), np.int16)
    second = inputs[0] if image is None else inputs[1]
    shape = inputs[0].shape
    limit = second.dtype.type(0) if image is None else threshold
    masks = np.zeros((2, ROW_BITS), np.uint8)
    has_nan = _fgbg(
        *flat_view(inputs[0]),
        *flat_view(second),
        shape,
        image is not None,
        limit,
        bits,
        counts,
        masks,
        masks.view(np.uint64),
    )
    starts = np.arange(start, start + label.size, ROW_BITS)
    return BitRows(starts, bits[0], counts[0]), BitRows(starts, bits[1], counts[1]), has_nan


def row_sums(weights: np.ndarray) -> tuple[np.ndarray, bool]:
    """The float64 sum of each row of up to three axes, and whether any weight is negative."""
    weights = weights[(None,) * (3 - weights.ndim)]
    sums = np.empty(weights.shape[:2])
    return sums.ravel(), _row_sums(*flat_view(weights), weights.shape, sums)


def _in_runs(*arrays: np.ndarray) -> list[np.ndarray]:
    """`arrays` with three axes, the last as long as the layout of all allows."""
    padded = [array[(None,) * (3 - array.ndim)] for array in arrays]
    if all(array[0].flags.c_contiguous for array in padded):
        return [array.reshape(1, len(array), -1) for array in padded]
    return padded


@kernel(_nrt=False)
def _fgbg(
    label: Any, label_origin: int, label_steps: Any, image: Any, image_origin: int, image_steps: Any,
    shape: Any, has_image: bool, threshold: Any, bits: Any, counts: Any, masks: Any, words: Any,
) -> bool:  # fmt: skip
    has_nan, filled, row = False, np.int64(0), np.int64(0)
    for plane in range(shape[0]):
        for line in range(shape[1]):
            labels = label[label_origin + plane * label_steps[0] + line * label_steps[1] :]
            voxels = image[image_origin + plane * image_steps[0] + line * image_steps[1] :]
            done = 0
            while done < shape[2]:
                length = min(shape[2] - done, ROW_BITS - filled)
                foreground, background = masks[0, filled:], masks[1, filled:]
                some_labels, some_voxels = labels[done:], voxels[done:]
                for at in range(length):
                    value = some_labels[at]
                    has_nan |= value != value
                    foreground[at] = value != 0
                    background[at] = (value == 0) & ((some_voxels[at] > threshold) | (not has_image))
                done, filled = done + length, filled + length  # type: ignore[assignment]
                if filled == ROW_BITS:
                    _pack_row(words, bits, counts, row)
                    filled, row = 0, row + 1  # type: ignore[assignment]
    if filled:
        for at in range(filled, ROW_BITS):
            masks[0, at] = masks[1, at] = 0
        _pack_row(words, bits, counts, row)
    return has_nan


@kernel(_nrt=False)
def _pack_row(words: Any, bits: Any, counts: Any, row: int) -> None:
    for mask in range(2):
        own, packed, count = words[mask], bits[mask, row], np.uint64(0)
        for at in range(ROW_BYTES):
            packed[at] = (own[at] * _GATHER_BITS) >> np.uint64(56)
            count += (own[at] * np.uint64(0x0101010101010101)) >> np.uint64(56)
        counts[mask, row] = count


@kernel(fastmath={"reassoc"})
def _row_sums(weights: Any, origin: int, steps: Any, shape: Any, sums: Any) -> bool:
    negative = False
    for plane in range(shape[0]):
        for line in range(shape[1]):
            values, total = weights[origin + plane * steps[0] + line * steps[1] :], 0.0
            for at in range(shape[2]):
                total += np.float64(values[at])
                negative |= values[at] < 0
            sums[plane, line] = total
    return negative
