"""Four patches from each kind of file, beside the way that the format's own library gives them."""

from __future__ import annotations

import importlib.util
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
from monai_fgbg.volumes.formats import tiles

from .cases import PATCH, real_file
from .measure import Job, Row, metadata, race, skipped

CROP = ours.CropByROI()
CALLS_TO_FILL_A_CACHE = 200


def run() -> Iterator[Row]:
    with metadata(False):  # which the peers do not give
        yield from _generated_files()
        if (folder := real_file("formats")) is not None:
            yield from _real_files(folder)


def _generated_files() -> Iterator[Row]:
    voxels, random = ct_phantom((512, 512, 200))[0].numpy()[0].astype(np.int16), np.random.default_rng(0)

    def windows() -> list[tuple[slice, ...]]:
        starts = random.integers(np.subtract(voxels.shape, PATCH), size=(4, 3))
        return [tuple(map(slice, start, start + PATCH)) for start in starts]

    def sliced(array: Any, *channel: int) -> list[torch.Tensor]:
        return [torch.from_numpy(np.asarray(array[(*channel, *window)], np.float32)) for window in windows()]

    def cut(volume: ours.Volume) -> Any:
        return CROP(volume, windows())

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
            threaded = partial(sliced, blosc2.open(paths[".b2nd"], "r", mmap_mode="r"), 0)
            for kind, peer in peers.items():
                others = [("Blosc2, on its own threads", threaded)] if kind == ".b2nd" else []
                mine = partial(cut, ours.Volume(paths[kind]))
                yield from race(f"4 patches from {kind}, phantom", mine, peer, *others, rounds=5)


def _real_files(folder: Path) -> Iterator[Row]:
    """These are small, so the cache of decoded tiles that each side has by default holds much of them."""
    random = np.random.default_rng(0)

    def places(shape: tuple[int, ...], size: tuple[int, ...]) -> list[tuple[slice, ...]]:
        return [
            tuple(map(slice, at, at + size)) for at in random.integers(np.subtract(shape, size), size=(4, len(size)))
        ]

    def cut(volume: ours.Volume, size: tuple[int, ...]) -> Any:
        return CROP(volume, places(volume.shape[1:], size))

    def from_slide(slide: Any) -> list[np.ndarray]:
        boxes = places(slide.dimensions, (256, 256))
        return [np.asarray(slide.read_region((x.start, y.start), 0, (256, 256)).convert("RGB")) for x, y in boxes]

    def afresh(slide: Any) -> list[np.ndarray]:
        slide.set_cache(openslide.OpenSlideCache(1 << 25))  # of the default size
        return from_slide(slide)

    with h5py.File(path := folder / "sample_ovule.h5") as file:
        raw, size = file["raw"], (16, 64, 64)
        mine = partial(cut, ours.Volume(path, dataset="raw", dtype=None), size)
        yield from race(
            "4 patches of the ovule, .h5",
            mine,
            ("h5py, kept open", lambda: [torch.from_numpy(raw[at]) for at in places(raw.shape, size)]),
        )
    if importlib.util.find_spec("openslide") is None:
        skipped("the real slides", "openslide is not installed")
        return
    openslide = importlib.import_module("openslide")
    for name, codec in (("cmu-1-small-region", "JPEG"), ("tcga-cr-7395-01a-01-ts1", "JPEG 2000")):
        path = folder / f"{name}.svs"
        volume, slide = ours.Volume(path, dtype=None), openslide.OpenSlide(path)
        mine, theirs = partial(cut, volume, (256, 256)), partial(from_slide, slide)
        for _ in range(CALLS_TO_FILL_A_CACHE):
            mine(), theirs()
        yield from race(f"4 patches of a real {codec} slide, seen before", mine, ("OpenSlide", theirs))
        yield from race(
            f"4 patches of a real {codec} slide, unseen",
            partial(_with_no_tiles, mine),
            ("OpenSlide", partial(afresh, slide)),
        )


def _with_no_tiles(job: Job) -> Any:
    tiles._cache_for.cache_clear()
    return job()
