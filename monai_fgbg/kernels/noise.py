"""Random fields: those of a NumPy generator, drawn faster, and noise that is a function of the voxel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._core.buffers import new_patch
from .._core.compiled import numba_module
from ..geometry.grid import Shape
from ..geometry.plan import Window

MIXERS = (0x21F0AAAD, 0x735A2D97)  # odd multipliers that spread each bit of a word over all others
_MIN_COMPILED = 1 << 14  # taking the state out of a generator costs as much as so many draws
_HOST = torch.device("cpu")


def _kernels(random: np.random.RandomState, count: int) -> tuple[Any, Any]:
    """The module, if it can stand in for `random`, and the state of that."""
    compiled = numba_module("numba_noise") if count >= _MIN_COMPILED else None
    state: Any = compiled and random.get_state(legacy=False)
    return (compiled, state) if compiled and state["bit_generator"] == "MT19937" else (None, None)


def _restore(random: np.random.RandomState, state: dict[str, Any]) -> None:
    """NumPy reads the words one by one, which takes a quarter of the time from a list."""
    random.set_state(state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}})


def normal(random: np.random.RandomState, mean: float, deviation: float, shape: Shape) -> np.ndarray:
    """``random.normal`` as float32."""
    compiled, state = _kernels(random, math.prod(shape))
    if compiled is None:
        return random.normal(mean, deviation, shape).astype(np.float32)
    noise = new_patch(shape, torch.float32, _HOST).numpy()
    flat = noise.reshape(-1)
    # NumPy draws two at a time and keeps the second, so it gives the odd ones at each end.
    first = state["has_gauss"]
    last = first + (len(flat) - first) // 2 * 2
    flat[:first] = random.normal(mean, deviation, first)
    state |= {"has_gauss": 0, "gauss": 0.0}
    stream = state["state"]
    stream["pos"] = compiled.normal_pairs(stream["key"], stream["pos"], float(mean), float(deviation), flat[first:last])
    _restore(random, state)
    flat[last:] = random.normal(mean, deviation, len(flat) - last)
    return noise


def uniform(random: np.random.RandomState, low: float, high: float, shape: Shape, keep: bool = True) -> np.ndarray:
    """``random.uniform`` as float32. Without `keep`, the generator only moves on."""
    compiled, state = _kernels(random, count := math.prod(shape))
    if compiled is None:
        return random.uniform(low, high, shape).astype(np.float32)
    values, stream = new_patch(shape if keep else (0,), torch.float32, _HOST).numpy(), state["state"]
    stream["pos"] = compiled.uniforms(
        stream["key"], stream["pos"], count, float(low), float(high - low), values.reshape(-1)
    )
    _restore(random, state)
    return values


def counted(window: Window, size: Shape, keys: np.ndarray, mean: float, std: float) -> list[float]:
    """The numbers of normal noise for the `window` of a volume of `size`.

    Two hashes of `keys` and a voxel's place give its radius and its angle in the method of Box and Muller. The place
    is the number of its line, from the first and the steps of a channel and a plane, and its position in that.
    """
    (planes, lines, _), (x, y, z) = (1, *size)[-3:], [0, *(axis.start for axis in window)][-3:]
    return list(map(float, (mean, std, *keys, x * lines + y, planes * lines, lines, z)))


def add_counted(values: Any, numbers: Sequence[float]) -> None:
    """Add the noise with the `numbers` of `counted` to contiguous `values`."""
    (mean, std), (*keys, first_line, channel_step, plane_step, first) = numbers[:2], map(int, numbers[2:])
    compiled = numba_module("numba_noise") if isinstance(values, np.ndarray) else None
    rows = (values if compiled else torch.as_tensor(values)).reshape(-1, values.shape[-1])
    counting: Any = np.arange if compiled else partial(torch.arange, device=rows.device)
    channels, planes, lines, voxels = map(counting, values.shape)
    lines = (first_line + channels[:, None, None] * channel_step + planes[:, None] * plane_step + lines).reshape(-1)
    if compiled:
        compiled.add_counted(rows, lines, first, np.array(keys, np.uint32), np.float32(mean), np.float32(std))
        return
    one, other = (_mixed(lines[:, None] ^ key) for key in keys)
    words = _mixed(first + voxels + one)
    radii = (-2 * (((words >> 8) + 1) * 2.0**-24).log()).sqrt()
    angles = ((_mixed(words ^ other) >> 8) - (2**23 - 0.5)) * (math.pi * 2.0**-24)
    rows += mean + std * radii * angles.sin()


def _mixed(words: torch.Tensor) -> torch.Tensor:
    words = words & 0xFFFFFFFF
    for mixer in MIXERS:
        words = ((words ^ (words >> 16)) * mixer) & 0xFFFFFFFF
    return words ^ (words >> 16)
