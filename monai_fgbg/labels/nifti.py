"""Writing the NIfTI file that MONAI's `NibabelWriter` would write, a few planes at a time, and whole or not at all."""

from __future__ import annotations

import io
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import nibabel
import numpy as np
from isal.igzip import IGzipFile

_SLAB_VOXELS = 1 << 23  # transposed at once; a thinner slab would use too little of each cache line that it reads
_TILE_VOXELS = 1 << 16  # these stay in the cache


def header_bytes(shape: tuple[int, ...], dtype: np.dtype, affine: np.ndarray) -> bytes:
    """All that comes before the voxels. nibabel raises an error for a shape or a dtype that NIfTI does not have."""
    image = nibabel.Nifti1Image(np.broadcast_to(dtype.type(0), shape), affine)
    image.set_sform(affine, code=1)
    image.set_qform(affine, code=1)
    image.update_header()
    image.header.set_slope_inter(1, 0)
    image.header.write_to(content := io.BytesIO())
    return content.getvalue()


def write_nifti(path: str | os.PathLike[str], header: bytes, voxels: np.ndarray, dtype: np.dtype) -> None:
    """Write `voxels`, which have their channels last, as `dtype`. If that fails, a file at `path` stays as it was."""
    is_exact = voxels.dtype == dtype and np.can_cast(dtype, np.float32)
    with _replacing(path) as file, _compressing(file) if str(path).endswith(".gz") else nullcontext(file) as stream:
        stream.write(header)
        for slab in _in_file_order(voxels.reshape(voxels.shape + (1,) * (3 - voxels.ndim))):
            for start in range(0, len(slab), _TILE_VOXELS):
                tile = slab[start : start + _TILE_VOXELS]
                # MONAI holds all that it writes as float32 for a while, which rounds wider dtypes.
                stored: Any = tile if is_exact else tile.astype(np.float32, copy=False).astype(dtype, copy=False)
                stream.write(stored)


def _in_file_order(voxels: np.ndarray) -> Iterator[np.ndarray]:
    """Flat parts of `voxels` in Fortran order. Each is valid until the next is asked for."""
    if voxels.flags.f_contiguous:
        yield voxels.reshape(-1, order="F")
        return
    width, lines, depth = voxels.shape[:3]
    planes = math.ceil(depth / math.ceil(width * lines * depth / _SLAB_VOXELS))
    slab, step = np.empty((planes, lines, width), voxels.dtype), max(_TILE_VOXELS // (planes * width), 1)
    for channel in np.ndindex(voxels.shape[:2:-1]):
        for start in range(0, depth, planes):
            part = voxels[:, :, start : start + planes][(..., *channel[::-1])]
            for line in range(0, lines, step):
                slab[: part.shape[2], line : line + step] = part[:, line : line + step].copy("K").T
            yield slab[: part.shape[2]].reshape(-1)


def _compressing(file: BinaryIO) -> Any:
    """At its fastest levels, ISA-L packs labels ten times as fast as zlib, and more tightly."""
    return IGzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0)


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is complete. A kill can leave it behind as a hidden file."""
    target = Path(os.path.realpath(os.path.expanduser(path)))  # a link is written through, as by nibabel
    part = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if exists := target.exists():
            target.open("ab").close()  # a file that is protected from writing must not be replaced either
        with open(part, "xb") as file:
            if exists:
                shutil.copymode(target, part)
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name without the bytes
        os.replace(part, target)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        part.unlink(missing_ok=True)
