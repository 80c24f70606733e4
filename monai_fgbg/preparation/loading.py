"""`LoadImaged` of NIfTI files into scans, and `EnsureChannelFirstd`. A step that is not folded must be `checked`."""

from __future__ import annotations

import copy
import math
from functools import partial
from pathlib import Path
from typing import Any

import monai.transforms as mt
import numpy as np
from monai.data import MetaTensor, NibabelReader
from monai.data.utils import is_no_channel
from monai.utils import MetaKeys, ensure_tuple, get_equivalent_dtype
from nibabel.volumeutils import apply_read_scaling

from .._core.checks import UnsupportedError, require
from .._core.compiled import has_numba
from .._core.interop import NiftiHeaderReader, loader_of
from .._core.threads import map_in_threads
from ..transforms.checked_loading import Files, checked
from ..volumes.formats.gzipped import require_plausible
from ..volumes.formats.reader import stamp_of
from . import scan as scans
from .scan import Sample, Scan, coded, scan_of, supported

__all__ = ["checked", "ensure_channel_first", "load"]


def load(step: mt.LoadImaged, sample: Sample) -> Sample:
    """`sample` with a `Scan` for each large NIfTI file. MONAI reads all others."""
    files = Files(step, sample)
    return files.while_unchanged(partial(_load, step, sample, files))


def _load(step: mt.LoadImaged, sample: Sample, files: Files) -> Sample:
    keys, readings, reasons = list(step.key_iterator(sample)), {}, []
    one = copy.copy(step)
    one.allow_missing_keys = True
    loaded = {key: value for key, value in sample.items() if key not in keys}
    for key in keys:
        try:
            reader = _header_reader(loader_of(step), sample[key])
            files.watch(sample[key])
            with_header = one({**{name: loaded[name] for name in loaded if name not in keys}, key: sample[key]}, reader)
            readings[key] = _reading(loader_of(step), with_header[key], reader)
            loaded |= with_header
        except UnsupportedError as error:
            reasons.append(error)
    if reasons and not readings:
        raise reasons[0]
    loaded |= zip(readings, map_in_threads(lambda read: read(files), list(readings.values())))
    for key in [key for key in keys if key not in readings]:
        loaded |= checked(one)({**{name: loaded[name] for name in loaded if name not in keys}, key: sample[key]})
    return {key: loaded[key] for key in (*sample, *loaded)}


def _header_reader(loader: mt.LoadImage, names: Any) -> NiftiHeaderReader:
    is_nifti = all(str(name).endswith((".nii", ".nii.gz")) for name in ensure_tuple(names))
    require(is_nifti, "its files are not NIfTI")
    suitable = [own for own in loader.readers if not loader.auto_select or own.verify_suffix(ensure_tuple(names))]
    reader: Any = suitable[-1]
    require(type(reader) is NibabelReader, f"its reader is a {type(reader).__name__}")
    has_options = reader.as_closest_canonical or reader.squeeze_non_spatial_dims or reader.to_gpu or reader.kwargs
    require(not has_options, "its reader has options other than channel_dim")
    return NiftiHeaderReader(reader.channel_dim)


def _reading(loader: mt.LoadImage, header: MetaTensor, reader: NiftiHeaderReader) -> partial[Scan]:
    """What reads the files that `reader` has seen, once it is known that they can be read as one array."""
    proxies = [image.dataobj for image in reader.images]
    first = proxies[0]
    forms = {(own.shape, own.dtype, own.offset, own.slope, own.inter) for own in proxies}
    require(len(forms) == 1 and (len(proxies) == 1 or reader.channel_dim is None), "its files are stored unequally")
    require(len(first.shape) + (len(proxies) > 1) in (3, 4) and header.ndim in (3, 4), "its files are not volumes")
    require(len(proxies) == 1 or len(first.shape) == 3, "its files are not volumes")
    require(math.prod(first.shape) >= scans.SMALLEST, "its input is small")
    require(has_numba(), "Numba is not installed")
    require(first.dtype.kind in "iuf" and type(header) is MetaTensor, "its files do not hold real numbers")
    dtype = supported(header).dtype
    require(loader.dtype is None or get_equivalent_dtype(loader.dtype, np.ndarray) == dtype, "torch lacks its dtype")
    return partial(_read, header, proxies, dtype, loader.ensure_channel_first)


def _read(header: MetaTensor, proxies: list[Any], dtype: np.dtype, channel_first: bool, files: Files) -> Scan:
    first = proxies[0]
    for proxy in proxies:
        require_plausible(proxy.file_like, stamp_of(Path(proxy.file_like).stat()), proxy.shape, proxy.dtype)
    contents = np.empty((len(proxies), first.offset + math.prod(first.shape) * first.dtype.itemsize), np.uint8)
    map_in_threads(lambda at: _read_into(Path(proxies[at].file_like), contents[at], files), range(len(proxies)))
    voxels = contents[:, first.offset :].view(first.dtype).reshape(-1, *first.shape[::-1])
    voxels = np.moveaxis(voxels.T, -1, 0) if len(proxies) > 1 else voxels[0].T

    def convert(stored: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # a table also has values that no voxel has
            scaled = apply_read_scaling(stored, np.float64(first.slope), np.float64(first.inter))
            return np.require(scaled.astype(dtype, copy=False), requirements="A")

    return Scan(header, *coded(_with_channel_first(voxels, header) if channel_first else voxels, convert))


def _read_into(path: Path, content: np.ndarray, files: Files) -> None:
    if path.suffix == ".gz":
        length = files.inflate(str(path), content)
    else:
        with path.open("rb") as file:
            length = file.readinto(content.data)
    require(length >= len(content), "a file is not as long as its header says")


def _with_channel_first(voxels: np.ndarray, header: MetaTensor) -> np.ndarray:
    axis: Any = header.meta.get(MetaKeys.ORIGINAL_CHANNEL_DIM)
    require(axis is not None, "its input does not say where its channels are")
    return voxels[None] if is_no_channel(axis) else np.moveaxis(voxels, int(axis), 0)


def ensure_channel_first(step: mt.EnsureChannelFirstd, sample: Sample) -> Sample:
    """`sample` with the channel axis of each scan moved to the front, or added there."""
    given = {key: scan_of(sample[key]) for key in step.key_iterator(sample)}
    headers: Any = step({key: scan.stand_in((1,) * scan.voxels.ndim) for key, scan in given.items()})
    for key, scan in given.items():
        require(scan.table is None or len(scan.table) == 1, "an earlier step has taken another axis for the channels")
        require(headers[key].ndim in (3, 4), "its input is not a volume")
        given[key] = Scan(headers[key], _with_channel_first(scan.voxels, headers[key]), scan.table)
    return sample | given
