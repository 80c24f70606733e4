"""`LoadImaged` of NIfTI files, whose voxels stay as they are stored, and `EnsureChannelFirstd`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.data import MetaTensor, NibabelReader
from monai.data.utils import is_no_channel
from monai.utils import MetaKeys, ensure_tuple, get_equivalent_dtype
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling

from .._core.arrays import numpy_if_on_host, plain
from .._core.checks import UnsupportedError, require
from .._core.copies import with_metadata_of
from .._core.interop import NiftiHeaderReader, loader_of
from .._core.steps import with_missing_keys_allowed
from .._core.threads import map_in_threads
from ..arrays.lazy_array import LazyArray
from ..arrays.samples import Sample
from ..arrays.values import view_of_coded
from ..arrays.volumes import coded_of
from ..arrays.whole import lifted, require_large, require_on_host, settle, stand_in, with_header
from ..kernels.coded import Coded, decoded, encoded
from ..transforms.checked_loading import Files, checked
from ..volumes.formats.gzipped import GZIP_ERRORS, require_plausible
from ..volumes.formats.reader import stamp_of
from .op import Notes, SampleOp
from .registry import FOLDER, KEYS, ReadContext, folds

_FILE_ERRORS = (*GZIP_ERRORS, HeaderDataError, ImageFileError, OSError, OverflowError, ValueError)


@dataclass(frozen=True, kw_only=True)
class Load(SampleOp):
    """The op of `LoadImaged`. It reads each large NIfTI file, and MONAI reads all others."""

    def require_suitable(self, sample: Sample) -> None:
        names = [name for key in self.present(sample) for name in ensure_tuple(sample[key]) if _is_nifti(name)]
        require(names, "its files are not NIfTI")
        try:
            shapes = [nibabel.load(name).shape for name in names]  # type: ignore[attr-defined]
        except _FILE_ERRORS as error:  # the step itself names the cause
            raise UnsupportedError("nibabel does not read its files") from error
        require_large(max(shapes, key=math.prod))

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        files = Files(self.step, sample)
        return files.while_unchanged(partial(_load, self.step, sample, files))


def _is_nifti(name: Any) -> bool:
    return isinstance(name, (str, Path)) and str(name).endswith((".nii", ".nii.gz"))


def _load(step: mt.LoadImaged, sample: Sample, files: Files) -> Sample:
    keys, readings, reasons = list(step.key_iterator(sample)), {}, []
    one = with_missing_keys_allowed(step)
    loaded = {key: value for key, value in sample.items() if key not in keys}
    for key in keys:
        try:
            reader = _header_reader(loader_of(step), sample[key])
            files.watch(sample[key])
            with_header = _with_header(
                one, {name: loaded[name] for name in loaded if name not in keys} | {key: sample[key]}, reader
            )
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


def _with_header(step: mt.LoadImaged, sample: Sample, reader: NiftiHeaderReader) -> Sample:
    try:
        return cast(Sample, step(sample, reader))
    except (*_FILE_ERRORS, KeyError, RuntimeError) as error:  # the step says why when it runs as it is
        raise UnsupportedError(f"MONAI does not read its header ({error!r:.100})") from error


def _header_reader(loader: mt.LoadImage, names: Any) -> NiftiHeaderReader:
    require(all(map(_is_nifti, ensure_tuple(names))), "its files are not NIfTI")
    suitable = [own for own in loader.readers if not loader.auto_select or own.verify_suffix(ensure_tuple(names))]
    reader: Any = suitable[-1]
    require(type(reader) is NibabelReader, f"its reader is a {type(reader).__name__}")
    has_options = reader.as_closest_canonical or reader.squeeze_non_spatial_dims or reader.to_gpu or reader.kwargs
    require(not has_options, "its reader has options other than channel_dim")
    return NiftiHeaderReader(reader.channel_dim)


def _reading(loader: mt.LoadImage, header: MetaTensor, reader: NiftiHeaderReader) -> partial[LazyArray]:
    """What reads the files that `reader` has seen, once it is known that they can be read as one array."""
    proxies = [image.dataobj for image in reader.images]
    first = proxies[0]
    forms = {(own.shape, own.dtype, own.offset, own.slope, own.inter) for own in proxies}
    require(len(forms) == 1 and (len(proxies) == 1 or reader.channel_dim is None), "its files are stored unequally")
    require(len(first.shape) + (len(proxies) > 1) in (3, 4) and header.ndim in (3, 4), "its files are not volumes")
    require(len(proxies) == 1 or len(first.shape) == 3, "its files are not volumes")
    require_large(first.shape)
    require(first.dtype.kind in "iuf" and type(header) is MetaTensor, "its files do not hold real numbers")
    require(header.dtype not in (torch.bfloat16, torch.float16), f"it works on {header.dtype}")
    dtype = np.asarray(numpy_if_on_host(plain(header))).dtype
    require(loader.dtype is None or get_equivalent_dtype(loader.dtype, np.ndarray) == dtype, "torch lacks its dtype")
    return partial(_read, header, proxies, dtype, loader.ensure_channel_first)


def _read(header: MetaTensor, proxies: list[Any], dtype: np.dtype, channel_first: bool, files: Files) -> LazyArray:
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

    coded = encoded(_with_channel_first(voxels, header) if channel_first else voxels, convert)
    return with_header(view_of_coded(coded), header)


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


@dataclass(frozen=True, kw_only=True)
class ChannelFirst(SampleOp):
    """The op of `EnsureChannelFirstd`. Before it, a volume of three axes counts as a picture with many channels."""

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        arrays = {key: require_on_host(lifted(settle(sample, key))) for key in self.present(sample)}
        require(all(array.metadata.has_metadata for array in arrays.values()), "its input has no metadata")
        voxel = {key: torch.zeros((1,) * len(array.view.shape), device="cpu") for key, array in arrays.items()}
        try:
            headers = self.step({key: with_metadata_of(stand_in(array), voxel[key]) for key, array in arrays.items()})
        except ValueError as error:
            raise UnsupportedError("its input does not say where its channels are") from error
        require(all(header.ndim in (3, 4) for header in headers.values()), "its input is not a volume")
        return sample | {key: _with_axis_moved(array, headers[key]) for key, array in arrays.items()}


def _with_axis_moved(array: LazyArray, header: MetaTensor) -> LazyArray:
    coded = coded_of(array.view)
    coded = coded if coded.table is None or len(coded.table) == 1 else Coded(decoded(coded))
    return with_header(view_of_coded(coded._replace(voxels=_with_channel_first(coded.voxels, header))), header)


class WriteExample(mt.MapTransform):
    """For an example: writes each array to a NIfTI file in the `FOLDER` of the case, whose path takes its place."""

    def __call__(self, data: Any) -> Any:
        paths = {key: str(Path(data[FOLDER], f"{key}.nii.gz")) for key in self.keys}
        for key, path in paths.items():
            voxels = np.moveaxis((10 * plain(data[key]).cpu().numpy()).astype(np.int16), 0, -1)
            image: Any = nibabel.Nifti1Image(voxels.squeeze(), data[key].affine.numpy())  # type: ignore[no-untyped-call]
            image.header.set_slope_inter(*((0.5, -3) if key == "image" else (1, 0)))
            image.to_filename(path)
        return data | paths


@folds(
    mt.LoadImaged,
    whole_examples={
        "load": lambda _: mt.Compose([WriteExample(KEYS), mt.LoadImaged(KEYS, ensure_channel_first=True)]),
    },
)
def _read_load(step: mt.LoadImaged, context: ReadContext) -> Load:
    return Load(keys=step.keys, step=step)


@folds(
    mt.EnsureChannelFirstd,
    whole_examples={
        "channel first": lambda _: mt.Compose(
            [mt.EnsureChannelFirstd("image", channel_dim=-1), mt.EnsureChannelFirstd("label", channel_dim=1)]
        )
    },
)
def _read_channel_first(step: mt.EnsureChannelFirstd, context: ReadContext) -> ChannelFirst:
    return ChannelFirst(keys=step.keys, step=step)
