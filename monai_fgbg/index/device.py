"""Scans of tensors that stay on their device. Only the index crosses to the host, in few transfers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._core.arrays import to_numpy
from .blocks import pack_words
from .class_runs import ClassRuns
from .masks import LabelRule
from .runs import find_runs
from .segments import BITS_PER_RUN, ROW_BITS, ROW_BYTES, Piece

MaskWalk = Callable[[Callable[..., Any]], list[Any]]  # calls work(flat_start, foreground, background) on each block


def fgbg_positions(walk: MaskWalk) -> tuple[np.ndarray, np.ndarray]:
    """The flat positions of foreground and background on the host, from a `walk` over masks on a device."""

    def find(start: int, *masks: torch.Tensor) -> list[torch.Tensor]:
        found = [mask.reshape(-1).nonzero()[:, 0] for mask in masks]
        return [positions.add_(start) for positions in found] if start else found

    foreground, background = map(on_host, zip(*walk(find)))
    return foreground, background


def on_host(parts: Sequence[torch.Tensor]) -> np.ndarray:
    """`parts` joined as int64. Torch's threads touch the new pages first, which a transfer would do one at a time."""
    joined = torch.zeros(sum(map(len, parts)), dtype=torch.int64, device="cpu")
    for place, part in zip(joined.split([len(part) for part in parts]), parts):
        place.copy_(part)
    return joined.numpy()


def fgbg_pieces(walk: MaskWalk) -> list[list[Piece]]:
    """The pieces of foreground and background for each block of a `walk` over masks on a device."""
    return walk(lambda start, *masks: mask_pieces(start, masks))


def mask_pieces(start: int, masks: Sequence[torch.Tensor]) -> list[Piece]:
    """Encode masks of one shape. The bits of rows that are empty or full never leave the device."""
    voxels = masks[0].numel()
    rows = -(-voxels // ROW_BITS)
    padded = masks[0].new_zeros((len(masks), rows * ROW_BITS))
    for target, mask in zip(padded, masks):
        target[:voxels].view(mask.shape).copy_(mask)
    words = padded.view(torch.int64).view(-1, ROW_BYTES)
    # Half a row at a time, each byte of a sum counts up to 128 booleans and cannot carry into the next.
    counts = words.view(-1, 2, ROW_BYTES // 2).sum(2).view(torch.uint8).sum(1, dtype=torch.int16)
    bits = to_numpy(pack_words(words[counts % ROW_BITS != 0]))

    pieces, used = [], 0
    for own in to_numpy(counts).reshape(len(masks), rows):
        kept = own.nonzero()[0]
        mixed = own[kept] != ROW_BITS
        own_bits = bits[used : used + np.count_nonzero(mixed)]
        pieces.append(Piece(start + kept * ROW_BITS, own[kept], mixed, own_bits))
        used += len(own_bits)
    return pieces


def class_keys(values: torch.Tensor, valid: Any, count: int, rule: LabelRule) -> tuple[torch.Tensor, np.ndarray]:
    """The flat class numbers of `values`, narrow and with `count` for none; and the values that are no class."""
    if not values.is_floating_point():
        values = values.long()  # torch would wrap `count` into a narrow dtype
    elif values.itemsize < 4:
        values = values.float()
    known = values == values.clamp(0, count - 1).floor()
    stray = ~known
    if valid is not None:
        known, stray = known & valid, stray & valid
    if rule.ignored:
        heeded = ~rule.is_ignored(values)
        known, stray = known & heeded, stray & heeded
    keys = torch.where(known, values, count).to(torch.uint8 if count < 256 else torch.int32)
    return keys.reshape(-1), np.unique(to_numpy(values[stray]))


def class_positions(start: int, keys: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    """The positions of each class, from one stable sort."""
    ordered, positions = keys.sort(stable=True)
    return (positions.add_(start) if start else positions).split(_sizes(ordered, count))[:count]


def device_class_runs(start: int, keys: torch.Tensor, count: int) -> ClassRuns:
    """The `ClassRuns` of the block at `start`, from the `class_keys` of its voxels, which stay on their device."""
    starts, lengths, numbers = find_runs(keys)
    sizes = _sizes(numbers.sort().values, count)
    noisy = [number for number in range(count) if sizes[number] * BITS_PER_RUN > len(keys)]
    pieces = dict(zip(noisy, mask_pieces(start, [keys == number for number in noisy]))) if noisy else {}
    listed = ~torch.isin(numbers, numbers.new_tensor([*noisy, count]))
    numbers, starts, lengths = to_numpy(torch.stack([numbers.int(), starts.int(), lengths.int()])[:, listed])
    return ClassRuns(start, numbers.astype(np.min_scalar_type(count)), starts.astype(np.int64) + start, lengths, pieces)


def _sizes(ordered: torch.Tensor, count: int) -> list[int]:
    """How often each key from 0 to `count` occurs."""
    keys = torch.arange(count + 1, dtype=ordered.dtype, device=ordered.device)
    return np.diff(to_numpy(torch.searchsorted(ordered, keys, right=True)), prepend=0).tolist()
