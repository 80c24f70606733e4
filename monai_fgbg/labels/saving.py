"""The work of MONAI's `SaveImage` for NIfTI. The step itself names the file, orders its axes and resamples."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import ImageWriter, NibabelWriter
from monai.data.utils import to_affine_nd
from monai.utils import get_equivalent_dtype
from nibabel.spatialimages import HeaderDataError

from .._core.arrays import Array, to_numpy
from .._core.checks import UnsupportedError, require
from .._core.interop import count_saved_image
from .nifti import header_bytes, write_nifti


def save_image(
    step: mt.SaveImage,
    image: Array,
    meta_data: dict[Any, Any] | None = None,
    *,
    dtype: Any = None,
) -> Array:
    """Write the file that ``step(image, meta_data)`` would write, and return `image`.

    Labels may come in a small dtype. `dtype` is then the one that MONAI would have held them in, which the file gets if
    the step has no ``output_dtype``. What is left to MONAI raises an `UnsupportedError`.
    """
    require(step.writers[:1] == (NibabelWriter,), "its writer is not nibabel's")
    require(step.write_kwargs.keys() <= {"verbose"}, "it has options for writing")
    require(isinstance(image, (np.ndarray, torch.Tensor)), "its input is not an array or a tensor")
    require(not getattr(image, "pending_operations", None), "its input has pending operations")
    require(0 not in image.shape, "its input is empty")
    planner = copy.copy(step)
    planner.writers = (_Plan,)
    if step.init_kwargs.get("output_dtype") is None:
        planner.init_kwargs = step.init_kwargs | {"output_dtype": dtype}
    try:
        planner(image, meta_data)
    except RuntimeError as error:
        raise UnsupportedError("nibabel's writer does not take its input") from error
    plan: Any = planner.writer_obj
    require(plan.path.endswith((".nii", ".nii.gz")), "its file is not a .nii or a .nii.gz")
    voxels, stored = to_numpy(plan.data_obj), np.dtype(get_equivalent_dtype(plan.output_dtype, np.ndarray))
    require(voxels.dtype.kind in "biuf" and stored.kind in "iuf" and stored.isnative, "its dtype is a rare one")
    try:
        header = header_bytes(voxels.shape, stored, to_affine_nd(3, to_numpy(plan.affine)))
    except (HeaderDataError, ValueError) as error:
        raise UnsupportedError(f"nibabel does not take its input: {error}") from error
    ImageWriter.write(plan, plan.path, verbose=step.write_kwargs.get("verbose", False))  # it only logs
    write_nifti(plan.path, header, voxels, stored)
    count_saved_image(step)
    return image


class _Plan(NibabelWriter):
    """A writer that only notes what it is to write where. Unless it must resample, it touches no voxel."""

    def set_metadata(self, meta_dict: Mapping[Any, Any] | None, resample: bool = True, **options: Any) -> None:
        original_affine, affine, original_shape = self.get_meta_info(meta_dict)
        if resample and not _is_on_original_grid(self.data_obj.shape, original_affine, affine, original_shape):
            super().set_metadata(meta_dict, resample, **options)
            return
        self.affine = np.eye(4) if affine is None else torch.as_tensor(affine, dtype=torch.float64)
        own_dtype: Any = self.data_obj.dtype
        self.output_dtype = own_dtype if self.output_dtype is None else self.output_dtype

    def write(self, filename: Any, verbose: bool = False, **_: Any) -> None:
        self.path = os.fspath(filename)


def _is_on_original_grid(shape: tuple[int, ...], original_affine: Any, affine: Any, original_shape: Any) -> bool:
    if original_affine is None or affine is None or original_shape is None:
        return False
    first, second, size = (to_numpy(torch.as_tensor(each)) for each in (original_affine, affine, original_shape))
    has_shape = size.ndim == 1 and tuple(size.tolist()) == tuple(shape[: len(size)])
    return has_shape and first.shape == second.shape and np.allclose(first, second, rtol=0, atol=1e-4)
