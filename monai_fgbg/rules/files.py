"""Files that a reader would load without an error, but with wrong voxels or in a wrong place."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .rule import rule

# Positions are often rounded to 0.1 mm. One missing slice moves the others by a third of a gap or more.
MAX_OFFSET_IN_GAPS = 0.25
MAX_SHEAR = 1e-4  # ITK's limit for the cosine between two axes


@rule("damaged-file", can_misjudge=False)
def damaged_file(name: str, fault: object) -> str | None:
    """`fault` is what the check of a compressed file has found, if anything."""
    return f"{name} is damaged ({fault}), so its voxels would be wrong. Copy or download it again." if fault else None


@rule("changing-file", can_misjudge=False)
def changing_file(changed: Sequence[str], attempts: int) -> str | None:
    """The files that `changed` during the last of several `attempts` to load them."""
    if not changed:
        return None
    return (
        f"{changed[0]} changed each of the {attempts} times that it was loaded, so its header and its voxels may not "
        "belong together. Wait until it is written, or have its writer save under another name and then rename it."
    )


@rule("uneven-slices")
def uneven_slices(name: str, positions: np.ndarray) -> str | None:
    """`positions` has a row of millimeters for each slice of a DICOM series, in the order in which they are stacked."""
    if len(positions) < 3:
        return None
    even = np.linspace(positions[0], positions[-1], len(positions))
    offset = np.linalg.norm(positions - even, axis=1).max()
    if not offset > max(MAX_OFFSET_IN_GAPS * np.linalg.norm(even[1] - even[0]), 0.01):
        return None
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    return (
        f"The slices of the DICOM series {name} are not evenly spaced in the order in which they are read: their gaps "
        f"are {gaps.min():.3g} to {gaps.max():.3g} mm. An affine has one gap, so they would lie up to {offset:.3g} mm "
        "from their places. Restore missing slices, keep one series in a folder, or resample it to even gaps, as "
        "dcm2niix does."
    )


@rule("sheared-affine", can_misjudge=False)
def sheared_affine(name: str, affine: np.ndarray, has_qform: bool) -> str | None:
    """For a NIfTI file that SimpleITK is to read. It takes the qform, if there is one, in place of a sheared sform."""
    with np.errstate(all="ignore"):
        axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    shear = np.abs(axes @ axes.T - np.eye(3)).max()
    if has_qform or not shear > MAX_SHEAR:
        return None
    return (
        f"The affine of {name} is sheared (by {shear:.2g}), so SimpleITK, with which nnU-Net loads it, will not read "
        'it. Resample it to axes at right angles, or set "overwrite_image_reader_writer": "NibabelIO" in dataset.json.'
    )


@rule("missing-source", can_misjudge=False)
def missing_source(name: str, missing: Sequence[str]) -> str | None:
    """The sources that the virtual HDF5 dataset `name` is `missing`."""
    if not missing:
        return None
    more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    return (
        f"{name} is a virtual dataset whose source {missing[0]}{more} cannot be found or read, so HDF5 would give its "
        "fill value for those voxels. Put the source back, or name its folder in HDF5_VDS_PREFIX."
    )


@rule("partial-set")
def partial_set(name: str, fault: str | None) -> str | None:
    """`fault` says why the files of the OME-TIFF set that `name` belongs to cannot be put together."""
    return f"{name} is part of an OME-TIFF set, but only its own planes would be read: {fault}." if fault else None
