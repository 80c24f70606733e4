"""The first batch and the first prediction of a full-size CT in a new process, with and without compiled kernels."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import monai.transforms as mt
import torch
from monai.data import CacheDataset, MetaTensor

from monai_fgbg._core.compiling import compile_at_first_use

from .cases import Case
from .measure import Row
from .port import WORDS, spleen_chain
from .prediction import image_front
from .preparation import write_ct

ROUNDS = 3


def first_batch(files: Case, compose: Any, loader: Any, *augmentations: Any) -> None:
    dataset = CacheDataset([files], compose([*spleen_chain(), *augmentations]), progress=False)
    next(iter(loader(dataset, batch_size=1, shuffle=True)))


def first_rotated_batch(files: Case, compose: Any, loader: Any) -> None:
    rotation = mt.RandAffined(["image", "label"], prob=1, rotate_range=(0.3,) * 3, mode=("bilinear", "nearest"))
    first_batch(files, compose, loader, rotation)


def first_prediction(files: Case, compose: Any, loader: Any) -> None:
    case = (front := compose(image_front()))(files)
    image = case["image"].as_tensor()
    steps = [
        mt.Activationsd("pred", softmax=True),
        mt.Invertd("pred", front, "image", nearest_interp=False),
        mt.AsDiscreted("pred", argmax=True),
        mt.SaveImaged("pred", output_dir=Path(files["image"]).parent, resample=False, print_log=False),
    ]
    compose(steps)(case | {"pred": MetaTensor(torch.cat([0.8 - image, image - 0.8]))})


_WORKS: dict[str, Callable[..., None]] = {
    "the first batch": first_batch,
    "the first batch, rotated": first_rotated_batch,
    "the first prediction, 2 classes": first_prediction,
}


def _milliseconds(work: str, files: Case, kernels: str, is_ours: bool, compiles_all: bool = False) -> float:
    """From after the imports, in a process of its own."""
    command = [sys.executable, "-m", __name__, json.dumps([work, files, is_ours, compiles_all])]
    done = subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": kernels}, capture_output=True, check=True)
    return float(done.stdout.split()[-1])


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        files, compiled = write_ct(Path(folder)), f"{folder}/compiled"
        for work in _WORKS:
            time_it, rounds = partial(_milliseconds, work, files), []
            time_it(compiled, is_ours=True, compiles_all=True)
            for _ in range(ROUNDS):
                empty = tempfile.mkdtemp(dir=folder)
                rounds.append(
                    [time_it(empty, False), time_it(empty, True), time_it(empty, True), time_it(compiled, True)]
                )
            theirs, *ours = map(statistics.median, zip(*rounds))
            for state, milliseconds in zip(("cold", "second run", "warm"), ours):
                yield Row(f"{work}, {state}", "MONAI", theirs, milliseconds)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen, case_files, uses_ours, compiles = json.loads(sys.argv[1])
    if compiles:
        compile_at_first_use()
    start = time.perf_counter()
    _WORKS[chosen](case_files, *WORDS[uses_ours])
    print(1000 * (time.perf_counter() - start))
