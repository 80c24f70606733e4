"""MONAI's smoothing, noise and normalization with a kernel inside. Draws, values and trace stay MONAI's."""

from __future__ import annotations

import copy
import importlib
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.networks.layers import gaussian_1d
from monai.utils import convert_to_tensor

from .._core.arrays import plain
from .._core.buffers import new_patch
from .._core.compiled import has_numba
from .._core.copies import with_metadata_of
from .._core.interop import shape_of

MIN_VOXELS = 1 << 12


def _kernels() -> Any:
    return importlib.import_module("..patches.kernels.numba_filters", __package__) if has_numba() else None


def _voxels(image: Any) -> np.ndarray | None:
    """The values of `image`, if the kernels can work on them."""
    if not (isinstance(image, torch.Tensor) and _kernels()) or getattr(image, "pending_operations", None):
        return None
    values = plain(image)
    suited = values.is_cpu and values.dtype is torch.float32 and not values.requires_grad and values.ndim in (3, 4)
    return np.ascontiguousarray(values.numpy()) if suited and values.numel() >= MIN_VOXELS else None


def _result_for(image: Any) -> tuple[Any, np.ndarray]:
    """A tensor with the metadata that MONAI would give the result, and its memory."""
    result = new_patch(shape_of(image), torch.float32, torch.device("cpu"))
    memory = result.numpy()
    if isinstance(image, MetaTensor) and get_track_meta():
        return with_metadata_of(image, result), memory
    return convert_to_tensor(result, track_meta=get_track_meta()), memory


class RandGaussianSmooth(mt.RandGaussianSmooth):
    def __call__(self, img: Any, randomize: bool = True) -> Any:
        voxels = None if randomize or not self._do_transform else _voxels(img)
        if voxels is None or getattr(img, "spatial_ndim", voxels.ndim - 1) != voxels.ndim - 1:
            return super().__call__(img, randomize)
        sigmas = (self.x, self.y, self.z)[: voxels.ndim - 1]
        weights = [gaussian_1d(torch.as_tensor(sigma), 4.0, self.approx).numpy() for sigma in sigmas]
        result, memory = _result_for(img)
        for channel, out in zip(voxels, memory):
            if channel.ndim == 2:
                _kernels().smooth(channel[None], np.ones(1, np.float32), *weights, out[None])
            else:
                _kernels().smooth(channel, *weights, out)
        return result


class RandGaussianNoise(mt.RandGaussianNoise):
    def randomize(self, img: Any, mean: float | None = None) -> None:
        mean = self.mean if mean is None else mean
        plain_numbers = isinstance(mean, (int, float)) and isinstance(self.std, (int, float)) and self.std >= 0
        state: Any = self.R.get_state(legacy=False)
        if (
            not plain_numbers
            or self.dtype is not np.float32
            or state["bit_generator"] != "MT19937"
            or _voxels(img) is None
        ):
            return super().randomize(img, mean)
        mt.RandomizableTransform.randomize(self, None)
        if not self._do_transform:
            return None
        std = self.R.uniform(0, self.std) if self.sample_std else self.std
        self.noise = new_patch(shape_of(img), torch.float32, torch.device("cpu")).numpy()
        flat = self.noise.reshape(-1)
        # NumPy draws two at a time and keeps the second, so it gives the odd ones at each end.
        first = state["has_gauss"]
        last = first + (len(flat) - first) // 2 * 2
        flat[:first] = self.R.normal(mean, std, first)
        state = self.R.get_state(legacy=False)
        stream = state["state"]
        stream["pos"] = _kernels().normal_pairs(stream["key"], stream["pos"], float(mean), float(std), flat[first:last])
        self.R.set_state(state)
        flat[last:] = self.R.normal(mean, std, len(flat) - last)
        return None


class NormalizeIntensity(mt.NormalizeIntensity):
    def __call__(self, img: Any) -> Any:
        own_statistics = self.subtrahend is None and self.divisor is None and self.dtype in (np.float32, torch.float32)
        if not own_statistics or (voxels := _voxels(img)) is None:
            return super().__call__(img)
        result, memory = _result_for(img)
        groups = len(voxels) if self.channel_wise else 1
        means, deviations, vanished = [], [], []
        for values, out in zip(voxels.reshape(groups, -1), memory.reshape(groups, -1)):
            mean, deviation = _kernels().moments(values, self.nonzero) if not self.nonzero or values.any() else (0, 1)
            mean, deviation = np.float32(mean), np.float32(deviation) or np.float32(1)
            count = _kernels().standardize(values, mean, deviation, self.nonzero, out)
            means.append(float(mean))
            deviations.append(float(deviation))
            vanished.append(
                torch.from_numpy(np.flatnonzero((out == 0) & (values != 0)) if count else np.empty(0, np.int64))
            )
        if hasattr(self, "_push_transform_with_stats"):  # since MONAI 1.6
            return self._push_transform_with_stats(result, means, deviations, vanished)
        return result


_FILTERS: dict[type, tuple[str, Any]] = {
    mt.RandGaussianSmoothd: ("rand_smooth", RandGaussianSmooth),
    mt.RandGaussianNoised: ("rand_gaussian_noise", RandGaussianNoise),
    mt.NormalizeIntensityd: ("normalizer", NormalizeIntensity),
}


def with_kernel(step: Any) -> Any:
    """`step` with our array form inside, or None if there is none for it. A random step must be our own copy."""
    name, kind = _FILTERS.get(type(step), ("", object))
    if not name or type(getattr(step, name)) not in (kind, kind.__base__):
        return None
    step = step if isinstance(step, mt.Randomizable) else copy.deepcopy(step)
    getattr(step, name).__class__ = kind
    return step
