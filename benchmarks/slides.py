"""Patches from a tiled JPEG slide with a coarse tissue mask, beside MONAI's WSIReader. Each runs in its own process."""

from __future__ import annotations

import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import monai.transforms as mt
import numpy as np
import tifffile
import torch
from monai.data import DataLoader, PatchWSIDataset
from scipy import ndimage

import monai_fgbg as ours
from monai_fgbg._core.compiling import compile_at_first_use

from .measure import Row, skipped

TILE = PATCH = 256
MASK_SCALE, BATCH, BATCHES, ROUNDS = 32, 32, 40, 5


def write_slide(folder: Path, side: int) -> None:
    """Its tiles are 64 textures in turn. Each has its own bytes in the file, so a reader cannot tell."""
    random = np.random.default_rng(0)
    textures = ndimage.gaussian_filter(random.normal(size=(64, TILE, TILE, 3)), (0, 1.5, 1.5, 0.7))
    textures = (textures * 250 + (190, 140, 180)).clip(0, 255).astype(np.uint8)
    tiles = [bytes(imagecodecs.jpeg8_encode(texture, 80, subsampling="420")) for texture in textures]
    tifffile.imwrite(
        folder / "slide.tif",
        itertools.islice(itertools.cycle(tiles), (-(-side // TILE)) ** 2),
        shape=(side, side, 3),
        dtype=np.uint8,
        tile=(TILE, TILE),
        compression="jpeg",
        photometric="ycbcr",
        subsampling=(2, 2),
        resolution=(40_000, 40_000),
        resolutionunit="centimeter",
        bigtiff=True,
        metadata=None,
    )
    tissue = ndimage.zoom(random.normal(size=(12, 12)), side // MASK_SCALE / 12) > 0.3
    np.save(folder / "mask.npy", tissue.astype(np.uint8))


def our_batches(folder: Path, workers: int) -> Any:
    chain = [
        ours.ToVolumed(["image", "mask"], dtype=None),
        ours.FgBgToIndicesd("mask", compact=True, reference_key="image"),
        mt.DeleteItemsd("mask"),
        ours.RandCropByPosNegLabeld(
            "image",
            "mask",
            PATCH,
            neg=0,
            num_samples=BATCH,
            fg_indices_key="mask_fg_indices",
            bg_indices_key="mask_bg_indices",
        ),
    ]
    case = {"image": folder / "slide.tif", "mask": folder / "mask.npy"}
    return ours.PatchLoader([case], chain, steps=BATCHES + 1, num_threads=workers, progress=False)


def their_batches(folder: Path, workers: int, backend: str) -> Any:
    """As in MONAI's pathology tutorial: a list of places, which is drawn here before the clock starts."""
    random, tissue = np.random.default_rng(0), np.argwhere(np.load(folder / "mask.npy"))
    cells = random.choice(tissue, BATCH * (BATCHES + 1))
    places = (cells * MASK_SCALE + random.integers(MASK_SCALE, size=cells.shape) - PATCH // 2).clip(0)
    places = np.minimum(places, (tissue.max(axis=0) + 1) * MASK_SCALE - PATCH)
    items = [{"image": str(folder / "slide.tif"), "location": place} for place in places.tolist()]
    dataset = PatchWSIDataset(items, PATCH, 0, include_label=False, center_location=False, reader=backend)
    return DataLoader(dataset, batch_size=BATCH, num_workers=0 if workers == 1 else workers)


def _measure(make: Callable[[], Any]) -> None:
    """Print milliseconds per patch after the first batch, and the peak memory of this process."""
    batches = iter(make())
    assert next(batches)["image"].shape == (BATCH, 3, PATCH, PATCH)
    start = time.perf_counter()
    patches = sum(len(batch["image"]) for batch in batches)
    taken = 1000 * (time.perf_counter() - start) / patches
    print(json.dumps([taken, _megabytes("VmHWM")]))


def _megabytes(name: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6


def _medians(*runs: tuple[Path, str, int]) -> list[list[float]]:
    def once(run: tuple[Path, str, int]) -> list[float]:
        command = [sys.executable, "-W", "ignore", "-m", __name__, *map(str, run)]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    return np.median([[once(run) for run in runs] for _ in range(ROUNDS)], axis=0).tolist()


def run() -> Iterator[Row]:
    backends = [name for name in ("cucim", "openslide") if importlib.util.find_spec(name)]
    if not backends:
        skipped("WSIReader", "neither cucim nor openslide is installed")
    with tempfile.TemporaryDirectory() as large_name, tempfile.TemporaryDirectory() as small_name:
        large, small = Path(large_name), Path(small_name)
        write_slide(large, 50_000)
        write_slide(small, 5_000)
        for workers in sorted({1, torch.get_num_threads()}):
            work = f"a 256x256 patch of a 50,000x50,000 slide, {workers} core{'s' * (workers > 1)}"
            readers = [(large, reader, workers) for reader in ("ours", *backends)]
            mine, *others, on_small = _medians(*readers, (small, "ours", workers))
            for backend, theirs in zip(backends, others):
                yield Row(work, f"`WSIReader`, {backend}", theirs[0], mine[0])
                if workers == 1:
                    yield Row("peak memory of that process", f"`WSIReader`, {backend}", theirs[1], mine[1], "MB")
            yield Row(work, "ours at 5,000x5,000", on_small[0], mine[0])
        yield Row(
            "peak memory of that process", "only importing MONAI", _medians((small, "none", 1))[0][1], mine[1], "MB"
        )


if __name__ == "__main__":
    place, reader, count = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    torch.set_num_threads(count)
    compile_at_first_use()
    if reader == "none":
        print(json.dumps([0, _megabytes("VmHWM")]))
    else:
        _measure(lambda: our_batches(place, count) if reader == "ours" else their_batches(place, count, reader))
