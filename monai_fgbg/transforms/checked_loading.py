"""MONAI's own loading steps, with the rules for files around their readers. Begin at `checked`."""

from __future__ import annotations

import copy
import io
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import monai.transforms as mt
import numpy as np
from monai.data import ImageReader, ITKReader, MetaTensor, NibabelReader, PydicomReader
from monai.utils import MetaKeys
from nibabel.arrayproxy import ArrayProxy

from .._core.checks import UnsupportedError
from .._core.file_states import state_of
from .._core.interop import loader_of, with_loader
from .._core.steps import keys_of
from ..rules.files import changing_file, damaged_file, uneven_slices
from ..rules.rule import RefusedError
from ..volumes.formats.companions import with_companions
from ..volumes.formats.dicom import itk_positions, pydicom_positions
from ..volumes.formats.gzipped import GZIP_ERRORS, MAX_RATIO, inflate_into

Result = TypeVar("Result")

ATTEMPTS = 5
_GZIPPED = (".gz", ".mgz")
_LOADING = (mt.LoadImage, mt.LoadImaged)
_SHAPING = (mt.EnsureChannelFirst, mt.EnsureChannelFirstd, mt.SqueezeDim, mt.SqueezeDimd)


def checked(step: Any) -> Any:
    """What to call in place of a `step` that runs as it is. Most steps are returned unchanged.

    A loading step then refuses damaged files and uneven DICOM series, and loads again a file that changed meanwhile.
    A NIfTI file of the shape (x, y, z, 1, c) gets the shape (c, x, y, z) where its channels are put first. A `Compose`
    is copied if any step inside it is replaced.
    """
    if isinstance(step, mt.Compose):
        inner = tuple(map(checked, step.transforms))
        if any(new is not old for new, old in zip(inner, step.transforms)):
            (step := copy.copy(step)).transforms = inner
        return step
    return _Checked(step) if isinstance(step, _LOADING) or type(step) in _SHAPING else step


class _Checked(mt.Transform):
    """Runs a loading step, or one that changes the axes, with its checks and corrections."""

    def __init__(self, step: Any) -> None:
        self.step = step

    def __repr__(self) -> str:
        return repr(self.step)  # `Compose` names the step that has failed

    def __call__(self, data: Any) -> Any:
        step = self.step
        if isinstance(step, (mt.SqueezeDim, mt.SqueezeDimd)):
            return _squeezed(step, data)
        if not isinstance(step, _LOADING):
            return _without_time_axes(step, step(data))
        files = Files(step, data)
        loaded = files.while_unchanged(lambda: _with_checked_readers(step, files)(data))
        loader = loader_of(step) if isinstance(step, mt.LoadImaged) else step
        return _without_time_axes(step, loaded) if loader.ensure_channel_first else loaded


class Files:
    """The files that one call of a loading `step` reads for `data`."""

    def __init__(self, step: Any, data: Any) -> None:
        named = {key: data.get(key) for key in keys_of(step)} if isinstance(data, Mapping) else {}
        self._keys = {name: key for key, value in named.items() for name in _paths(value)}
        self._states: dict[str, Any] = {}

    def described(self, path: str) -> str:
        key = self._keys.get(os.path.normpath(path))
        return path if key is None else f"{path} (key {key!r})"

    def watch(self, names: Any) -> None:
        """Call this before the files of these `names` are opened."""
        for path in _paths(names):
            if path not in self._states:
                self._states[path] = _state(path)

    def while_unchanged(self, load: Callable[[], Result]) -> Result:
        """What `load` gives in a run during which no watched file has changed.

        Readers open a file once for its header and again for its voxels.
        """
        for attempt in range(1, ATTEMPTS + 1):
            self._states = {}
            try:
                loaded = load()
                if not self._changed():
                    return loaded
            except Exception as error:
                if not self._changed():
                    if not isinstance(error, (RefusedError, UnsupportedError)):
                        self.verify(list(self._states))  # the cause may be damage in a header
                    raise
            if attempt == ATTEMPTS:
                changing_file([*map(self.described, self._changed() or self._states)], ATTEMPTS)
        raise AssertionError("the rule refuses the last attempt")

    def _changed(self) -> list[str]:
        return [path for path, state in self._states.items() if _state(path) != state]

    def inflate(self, path: str, content: Any) -> int:
        """`inflate_into`, with a refusal of a damaged file."""
        try:
            return inflate_into(path, content)
        except GZIP_ERRORS as error:
            damaged_file(self.described(path), str(error) or type(error).__name__)
            raise

    def verify(self, names: Any) -> None:
        """Readers stop at the last voxel of a gzip file, before the checksum that would show damage."""
        for name in _paths(names):
            for path in with_companions(name):
                if path.lower().endswith(_GZIPPED) and os.path.isfile(path):
                    self.inflate(path, bytearray())


def _paths(names: Any) -> list[str]:
    given = names if isinstance(names, (list, tuple)) else [names]
    return [os.path.normpath(os.path.expanduser(name)) for name in given if isinstance(name, (str, os.PathLike))]


def _state(path: str) -> list[Any]:
    """It differs after a file, its companion or a file in that folder was written or replaced."""
    with suppress(OSError, ValueError):  # the reader will say what is wrong with the name
        names = sorted(entry.path for entry in os.scandir(path)) if os.path.isdir(path) else with_companions(path)
        return list(map(state_of, filter(os.path.isfile, names)))
    return []


def _with_checked_readers(step: Any, files: Files) -> Any:
    if isinstance(step, mt.LoadImaged):
        return with_loader(step, _with_checked_readers(loader_of(step), files))
    loader = copy.copy(step)
    loader.readers = [_CheckedReader(reader, files) for reader in step.readers]
    return loader


class _CheckedReader(ImageReader):
    """It refuses in `get_data`, since `LoadImage` may answer an error of `read` by trying its next reader."""

    def __init__(self, reader: Any, files: Files) -> None:
        self._reader, self._files = reader, files
        self._names: Any = ()

    def __repr__(self) -> str:
        return repr(self._reader)

    def verify_suffix(self, filename: Any) -> bool:
        return self._reader.verify_suffix(filename)

    def read(self, data: Any, **options: Any) -> Any:
        self._names = data
        self._files.watch(data)
        return self._reader.read(data, **options)

    def get_data(self, img: Any) -> Any:
        reader, names = self._reader, _paths(self._names)
        images = img if len(names) > 1 and isinstance(img, list) else [img]
        for name, image in zip(names, images if len(images) == len(names) else [None] * len(names)):
            if not (isinstance(reader, NibabelReader) and self._inflate_voxels(image)):
                self._files.verify(name)
            if os.path.isdir(name) and isinstance(reader, (PydicomReader, ITKReader)):
                at = itk_positions(reader, name, image) if isinstance(reader, ITKReader) else pydicom_positions(image)
                uneven_slices(self._files.described(name), at)
        return reader.get_data(img)

    def _inflate_voxels(self, image: Any) -> bool:
        """Have nibabel's `image` take its voxels from memory, so that the check costs no second pass over its file."""
        proxy: Any = getattr(image, "dataobj", None)
        if not (isinstance(proxy, ArrayProxy) and isinstance(path := proxy.file_like, str)):
            return False
        size = proxy.offset + math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
        if not (path.lower().endswith(_GZIPPED) and 0 < size <= MAX_RATIO * os.path.getsize(path)):
            return False
        content = io.BytesIO(bytes(size))
        with content.getbuffer() as memory:
            length = self._files.inflate(path, memory)
        content.truncate(length)
        content.name = path  # for nibabel's errors
        proxy.file_like = content
        return True


def _has_time_axis(value: Any, ndim: int) -> bool:
    """Whether `value` has `ndim` axes, and is from a NIfTI file whose channels follow a time axis of length 1."""
    if not (isinstance(value, MetaTensor) and value.ndim == ndim and np.shape(dim := value.meta.get("dim", 0)) == (8,)):
        return False
    return (int(dim[0]), int(dim[4])) == (5, 1) and value.meta.get(MetaKeys.ORIGINAL_CHANNEL_DIM) in (-1, 4)


def _without_time_axes(step: Any, data: Any) -> Any:
    """`data`, whose channels `step` has put first."""

    def corrected(value: Any) -> Any:
        if type(value) is tuple and len(value) == 2:  # with image_only=False
            return corrected(value[0]), value[1]
        if not (_has_time_axis(value, 5) and value.shape[-1] == 1):
            return value
        value = value[..., 0]
        if hasattr(value, "spatial_ndim"):  # since MONAI 1.6
            value.spatial_ndim = 3
        return value

    if not isinstance(step, mt.MapTransform):
        return corrected(data)
    return data | {key: corrected(data[key]) for key in keys_of(step) if key in data} if type(data) is dict else data


def _squeezed(step: Any, data: Any) -> Any:
    """A chain that was written for MONAI may drop the time axis itself, so that is put back for it."""
    dim = step.converter.dim if isinstance(step, mt.SqueezeDimd) else step.dim

    def restored(value: Any) -> Any:
        is_meant = dim in (-1, 4) and _has_time_axis(value, 4) and value.shape[-1] > 1
        return value[..., None] if is_meant else value

    if isinstance(data, Mapping):
        return step({key: restored(value) if key in keys_of(step) else value for key, value in data.items()})
    return step(restored(data))
