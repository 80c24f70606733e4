"""Four patches from each kind of file, beside the way that the format's own library gives them."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import blosc2
import h5py
import nibabel
import numpy as np
import tifffile
import torch

import monai_fgbg as ours
from monai_fgbg.cli.phantom import ct_phantom

from .cases import PATCH
from .measure import Job, Row, race


def run() -> Iterator[Row]:
    voxels, random = ct_phantom((512, 512, 200))[0].numpy()[0].astype(np.int16), np.random.default_rng(0)

    def windows() -> list[tuple[slice, ...]]:
        starts = random.integers(np.subtract(voxels.shape, PATCH), size=(4, 3))
        return [tuple(map(slice, start, start + PATCH)) for start in starts]

    def sliced(array: Any, *channel: int) -> list[torch.Tensor]:
        return [torch.from_numpy(np.asarray(array[(*channel, *window)], np.float32)) for window in windows()]

    def cut(volume: ours.Volume) -> Any:
        return ours.CropByROI()(volume, windows())

    with tempfile.TemporaryDirectory() as name:
        paths = {kind: str(Path(name, f"a{kind}")) for kind in (".nii.gz", ".tif", ".h5", ".b2nd")}
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), paths[".nii.gz"])
        tifffile.imwrite(paths[".tif"], voxels, tile=(64, 64), compression="zlib")
        with h5py.File(paths[".h5"], "w") as file:
            file.create_dataset("a", data=voxels, chunks=(32, 32, 32), compression="lzf")
        cparams = {"codec": blosc2.Codec.LZ4HC, "clevel": 5}
        blosc2.asarray(
            voxels[None], urlpath=paths[".b2nd"], chunks=(1, 64, 64, 64), blocks=(1, 16, 32, 32), cparams=cparams
        )
        with h5py.File(paths[".h5"]) as file:
            image: Any = nibabel.load(paths[".nii.gz"], keep_file_open=True)
            mapped = blosc2.open(paths[".b2nd"], "r", mmap_mode="r", dparams={"nthreads": 1})
            peers: dict[str, tuple[str, Job]] = {
                ".nii.gz": (
                    "nibabel, kept open with indexed_gzip",
                    lambda: [np.asarray(image.dataobj[..., w[2]])[w[:2]].astype(np.float32) for w in windows()],
                ),
                ".tif": (
                    "`tifffile.imread` with `selection`",
                    lambda: [tifffile.imread(paths[".tif"], selection=w).astype(np.float32) for w in windows()],
                ),
                ".h5": ("h5py, kept open", partial(sliced, file["a"])),
                ".b2nd": ("Blosc2, mapped as by nnU-Net", partial(sliced, mapped, 0)),
            }
            for kind, peer in peers.items():
                yield from race(
                    f"4 patches from {kind}, phantom", partial(cut, ours.Volume(paths[kind])), peer, rounds=5
                )
