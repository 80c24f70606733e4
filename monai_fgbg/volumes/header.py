"""The MetaTensor without voxels that carries the metadata of a Volume."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.copies import with_metadata_of
from .._core.names import file_name
from .axes import AxisOrder
from .formats.calibration import Axis, placement
from .formats.reader import Opened, errors_naming


def make_header(source: Any, opened: Opened, order: AxisOrder, channel_dim: int | str | None) -> MetaTensor:
    """A MetaTensor without voxels that has the metadata of the `opened` source, with its axes in this `order`."""
    shape = order.shape(opened.reader.shape)
    if isinstance(source, MetaTensor):
        return with_metadata_of(source, no_voxels(len(shape)))
    header = MetaTensor(no_voxels(len(shape)))
    if opened.calibration is not None or opened.last_sizes:
        last = (*[Axis()] * len(shape), *opened.last_sizes)[1 - len(shape) :]
        with errors_naming(file_name(opened.meta) or "the array"):
            opened.meta.update(placement(last if opened.last_sizes else order.spatial(opened.calibration or ())))
    if opened.meta:
        affine = opened.meta.get(MetaKeys.AFFINE, header.affine)
        header.meta = opened.meta
        header.affine = affine
        header.meta.setdefault(MetaKeys.SPATIAL_SHAPE, np.asarray(shape[1:]))
        as_given = channel_dim if isinstance(channel_dim, int) else opened.channel_axis
        channel = order.channel if as_given is None else as_given
        header.meta[MetaKeys.ORIGINAL_CHANNEL_DIM] = float("nan") if order.channel is None else channel
        if hasattr(header, "spatial_ndim"):  # since MONAI 1.6
            header.spatial_ndim = min(header.spatial_ndim, len(shape) - 1)
    return header


def no_voxels(ndim: int) -> torch.Tensor:
    """An empty tensor with `ndim` axes, to carry metadata."""
    return torch.empty((0,) * ndim, device="cpu")
