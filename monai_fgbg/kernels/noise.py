"""Random fields: those of a NumPy generator, drawn faster, and noise that is a function of the voxel."""

from __future__ import annotations

import math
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
    random.set_state(state)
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
    random.set_state(state)
    return values


def add_counted(values: torch.Tensor, window: Window, size: Shape, keys: np.ndarray, mean: float, std: float) -> None:
    """Add normal noise to `values`, which are the `window` of a volume of `size`.

    Two hashes of `keys` and a voxel's place give its radius and its angle in the method of Box and Muller.
    """
    numbers = np.arange(len(values))
    for axis, length in zip(window[:-1], size):
        numbers = (numbers[:, None] * length + np.arange(axis.start, axis.stop)).ravel()
    rows = values.view(len(numbers), -1)
    if values.is_cpu and (compiled := numba_module("numba_noise")) is not None:
        compiled.add_counted(rows.numpy(), numbers, window[-1].start, keys, np.float32(mean), np.float32(std))
        return
    one, other = (_mixed(torch.as_tensor(numbers, device=values.device)[:, None] ^ key) for key in keys.tolist())
    words = _mixed(torch.arange(window[-1].start, window[-1].stop, device=values.device) + one)
    radii = (-2 * (((words >> 8) + 1) * 2.0**-24).log()).sqrt()
    angles = ((_mixed(words ^ other) >> 8) - (2**23 - 0.5)) * (math.pi * 2.0**-24)
    rows += mean + std * radii * angles.sin()


def _mixed(words: torch.Tensor) -> torch.Tensor:
    words = words & 0xFFFFFFFF
    for mixer in MIXERS:
        words = ((words ^ (words >> 16)) * mixer) & 0xFFFFFFFF
    return words ^ (words >> 16)
