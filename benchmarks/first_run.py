"""The first batch and the first prediction of a full-size CT in a new process, with and without compiled kernels."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import monai.transforms as mt
import torch
from monai.data import CacheDataset, MetaTensor

from .cases import Case
from .measure import Row
from .port import WORDS, spleen_chain
from .prediction import image_front
from .preparation import write_ct

_WORKS = "the first batch", "the first prediction, 2 classes"


def first_batch(files: Case, compose: Any, loader: Any) -> None:
    next(iter(loader(CacheDataset([files], compose(spleen_chain()), progress=False), batch_size=1, shuffle=True)))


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


def _milliseconds(work: int, is_ours: bool, files: Case, kernels: str) -> float:
    """From after the imports, in a process of its own."""
    command = [sys.executable, "-m", __name__, json.dumps([work, is_ours, files])]
    done = subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": kernels}, capture_output=True, check=True)
    return float(done.stdout.split()[-1])


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        files = write_ct(Path(folder))
        for number, work in enumerate(_WORKS):
            theirs, cold, warm = (
                _milliseconds(number, each, files, f"{folder}/{number}") for each in (False, True, True)
            )
            yield Row(f"{work}, with no compiled kernel", "MONAI", theirs, cold)
            yield Row(f"{work}, with kernels on disk", "MONAI", theirs, warm)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen, uses_ours, case_files = json.loads(sys.argv[1])
    start = time.perf_counter()
    (first_batch, first_prediction)[chosen](case_files, *WORDS[uses_ours])
    print(1000 * (time.perf_counter() - start))
