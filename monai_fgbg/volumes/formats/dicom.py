"""Where the slices of a DICOM series lie, in the order in which a reader of MONAI stacks them."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from monai.data import ITKReader

_UNKNOWN = np.empty((0, 3))


def pydicom_positions(series: Any) -> np.ndarray:
    """For the datasets that a `PydicomReader` has read from one folder. It is empty if they state no positions."""
    numbered = [each for each in series if hasattr(each, "InstanceNumber")] if isinstance(series, list) else []
    slices = sorted(numbered, key=lambda each: each.InstanceNumber)
    positions = [getattr(each, "ImagePositionPatient", None) or () for each in slices]
    return np.array(positions, float) if {len(position) for position in positions} == {3} else _UNKNOWN


def itk_positions(reader: ITKReader, folder: str, image: Any) -> np.ndarray:
    """For the `image` that `reader` has read from `folder`. It is empty if ITK has found all gaps equal."""
    # With `series_meta`, the reader has replaced the dictionary in which ITK notes unequal gaps.
    if not (reader.series_meta or image.GetMetaDataDictionary().HasKey("ITK_non_uniform_sampling_deviation")):
        return _UNKNOWN
    itk = importlib.import_module("itk")
    finder, header, positions = itk.GDCMSeriesFileNames.New(), itk.GDCMImageIO.New(), []
    finder.SetUseSeriesDetails(True)
    finder.AddSeriesRestriction("0008|0021")  # the date, by which `reader` also tells series apart
    finder.SetDirectory(folder)
    for name in finder.GetFileNames(reader.series_name or finder.GetSeriesUIDs()[0]):
        header.SetFileName(name)
        header.ReadImageInformation()
        positions.append([header.GetOrigin(axis) for axis in range(3)])
    return np.array(positions)
