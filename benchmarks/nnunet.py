"""Training batches beside nnU-Net's own loader, on the same cores. As a program, it trains with each loader."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch

from monai_fgbg.nnunet import get_dataloaders

from .cases import real_file
from .measure import Row, skipped
from .nnunet_data import Scan, folders, preprocess, trainer_of

CT, HIPPOCAMPUS = 1, 2


def _scan(image: Path, label: Path, enlarged: int = 1) -> Scan:
    from scipy.ndimage import zoom

    files: list[Any] = [nibabel.load(path) for path in (image, label)]
    voxels = [zoom(np.asarray(file.dataobj, np.float32), enlarged, order=order) for file, order in zip(files, (1, 0))]
    return voxels[0][None], voxels[1].astype(np.uint8), np.diag([*np.divide(files[0].header.get_zooms(), enlarged), 1])


@contextlib.contextmanager
def datasets(data: Path, with_ct: bool) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(folders(Path(root)))
        scans = [
            _scan(path, data / "hippocampus/labels" / path.name) for path in sorted(data.glob("hippocampus/images/*"))
        ]
        about = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "anterior": 1, "posterior": 2}}
        # The planner would shrink its batches for so few cases. These are what it gives the whole Decathlon set.
        preprocess(HIPPOCAMPUS, scans, about, {"3d_fullres": {"batch_size": 9}, "2d": {"batch_size": 366}})
        if with_ct:
            scan = _scan(data / "abdomen_ct/image.nii.gz", data / "abdomen_ct/label.nii.gz", enlarged=2)
            about = {"channel_names": {"0": "CT"}, "labels": {"background": 0} | {f"c{n}": n for n in range(1, 118)}}
            preprocess(CT, [scan] * 2, about, {"3d_fullres": {"patch_size": [128] * 3, "batch_size": 2}})
        yield


def _milliseconds(loaders: Any, seconds: float) -> float:
    """The mean, after what was made ahead. The validation loader is stopped, so that it takes no core."""
    training, validation = loaders
    getattr(validation, "_finish", lambda: None)()
    for _ in range(8):
        next(training)
    count, start = 0, time.perf_counter()
    while (taken := time.perf_counter() - start) < seconds or count < 40:
        count += bool(next(training))
    (getattr(training, "_finish", None) or training.close)()
    return 1000 * taken / count


def run() -> Iterator[Row]:
    if importlib.util.find_spec("nnunetv2") is None:
        skipped("nnU-Net", "nnunetv2 is not installed")
    elif (data := real_file("")) is not None:
        with datasets(data, with_ct=True):
            for work, number, configuration in (
                ("2x128^3 of the CT", CT, "3d_fullres"),
                ("9 patches of the hippocampus, 3D", HIPPOCAMPUS, "3d_fullres"),
                ("366 patches of the hippocampus, 2D", HIPPOCAMPUS, "2d"),
            ):
                with contextlib.redirect_stdout(io.StringIO()):
                    trainer = trainer_of(number, configuration)
                    theirs = _milliseconds(trainer.get_dataloaders(), 10)
                    mine = [_milliseconds(get_dataloaders(trainer, memory=memory), 5) for memory in (0, None)]
                for place, own in zip(("from .b2nd", "in memory"), mine):
                    yield Row(f"{work}, {place}", f"nnU-Net, {os.cpu_count()} workers", theirs, own)


def _dice_and_seconds(ours: bool, seed: int, configuration: str, epochs: int, steps: int) -> tuple[float, float]:
    torch.manual_seed(seed)
    trainer = trainer_of(HIPPOCAMPUS, configuration, "nnUNetTrainerAdam", 0)  # with SGD, so few steps learn nothing
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = epochs, steps, 1
    if ours:
        trainer.get_dataloaders = partial(get_dataloaders, trainer, seed=seed)
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        trainer.run_training()
        seconds = time.perf_counter() - start
        trainer.perform_actual_validation()
    summary = json.loads(Path(trainer.output_folder, "validation/summary.json").read_text())
    return summary["foreground_mean"]["Dice"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on the hippocampus with each loader, and compare the Dice.")
    parser.add_argument("--configuration", default="3d_fullres")
    for name, default in (("seeds", 3), ("epochs", 5), ("steps", 30), ("batch-size", 2), ("width", 8)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if (data := real_file("")) is None:
        return
    os.environ.setdefault("nnUNet_def_n_proc", "1")  # each process of its validation takes seconds to start
    with datasets(data, with_ct=False):
        (path,) = Path(os.environ["nnUNet_preprocessed"]).glob("*/nnUNetPlans.json")  # noqa: SIM112
        plans = json.loads(path.read_text())
        (own := plans["configurations"][arguments.configuration])["batch_size"] = arguments.batch_size
        layers = own["architecture"]["arch_kwargs"]  # narrower than planned, so that a CPU trains it in a minute
        layers["features_per_stage"] = [arguments.width << at for at in range(layers["n_stages"])]
        path.write_text(json.dumps(plans))
        for name, ours in (("ours", True), ("nnU-Net", False)):
            given = arguments.configuration, arguments.epochs, arguments.steps
            scores, seconds = zip(*(_dice_and_seconds(ours, seed, *given) for seed in range(arguments.seeds)))
            print(
                f"{name}: Dice {', '.join(f'{own:.3f}' for own in scores)}; {statistics.mean(seconds):.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
