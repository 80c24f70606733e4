"""The CPU time of preprocessing, batches and the export, beside nnU-Net's. As a program, it trains with each loader."""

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
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from torch.nn.functional import interpolate

from monai_fgbg._core.compiling import compile_at_first_use
from monai_fgbg.nnunet import get_dataloaders
from monai_fgbg.nnunet.stand_ins import EXPORT, PREPROCESSING, standing_in

from .cases import real_file
from .measure import Job, Row, cost_of, skipped
from .nnunet_commands import prediction
from .nnunet_data import CASCADE, Scan, export_of, folders, preprocess, trainer_of, write_first_stage
from .postprocessing import scores_for
from .preparation import CT_SIZE, write_ct

CT, HIPPOCAMPUS = 1, 2
ORGANS = {"labels": {"background": 0} | {f"c{number}": number for number in range(1, 14)}}
ELASTIC: Any = {"p_elastic_deform": 0.3, "elastic_deform_scale": (0.05, 0.2), "elastic_deform_magnitude": (2, 10)}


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
            image, label, affine = _scan(data / "abdomen_ct/image.nii.gz", data / "abdomen_ct/label.nii.gz", enlarged=2)
            changes: Any = {"3d_fullres": {"patch_size": [128] * 3, "batch_size": 2}, "cascade": CASCADE}
            preprocess(
                CT, [(image, label * (label < 14), affine)] * 2, ORGANS | {"channel_names": {"0": "CT"}}, changes
            )
            write_first_stage(CT)
        yield


def _with_spatial(trainer: Any, **settings: Any) -> None:
    usual = trainer.get_training_transforms

    def changed(*given: Any, **options: Any) -> Any:
        vars((chain := usual(*given, **options)).transforms[0]).update(settings)
        return chain

    trainer.get_training_transforms = changed


def _cpu_milliseconds(batch: Job, seconds: float, least: int) -> float:
    count, start = 0, time.process_time()
    while (taken := time.process_time() - start) < seconds or count < least:
        count += bool(batch())
    return 1000 * taken / count


def _batches(
    work: str, number: int, configuration: str, name: str = "nnUNetTrainer", size: int = 0, **spatial: Any
) -> Row:
    """nnU-Net's loader runs in this process, which spares it the sending of its batches.

    Both sides are warmed up. In its first batches, nnU-Net's blur times two ways of convolving for each kernel size.
    """
    with contextlib.redirect_stdout(io.StringIO()):
        _with_spatial(trainer := trainer_of(number, configuration, name), **spatial)
        trainer.batch_size = size or trainer.batch_size
        loader = get_dataloaders(trainer, seed=0, memory=0 if ".b2nd" in work else None)[0]
    _cpu_milliseconds(loader.next, 0, 30)
    mine = _cpu_milliseconds(loader.next, 4, 80)
    loader.close()
    np.random.seed(0)
    torch.manual_seed(0)
    _cpu_milliseconds(theirs := loader.generator.generate_train_batch, 6, 20)
    return Row(work, "nnU-Net", _cpu_milliseconds(theirs, 12, 20), mine)


def _costs(work: str, job: Callable[[str], Any], folder: Path) -> list[Row]:
    """`job` gets the name of the files to write, and runs with our stand-ins and without them."""

    def ours() -> None:
        for path in folder.glob("ours*"):
            path.unlink()
        job(str(folder / "ours"))

    with standing_in([PREPROCESSING, EXPORT]):
        ours()
        mine = sorted(cost_of(ours, time.process_time) for _ in range(3))[1]
    theirs = cost_of(partial(job, str(folder / "theirs")), time.process_time)
    return [Row(work, "nnU-Net", theirs[0], mine[0]), Row(f"{work}, peak memory", "nnU-Net", theirs[1], mine[1], "MB")]


def _preprocessing(files: dict[str, Path], spacing: list[float]) -> Iterator[Row]:
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

    plans, configuration, _ = export_of(CT_SIZE, spacing, spacing=spacing)
    preprocessor, images, rest = DefaultPreprocessor(False), [str(files["image"])], (plans, configuration, ORGANS)
    with tempfile.TemporaryDirectory() as scratch:
        yield from _costs(
            f"preprocessing to {spacing} mm for a prediction",
            lambda _: preprocessor.run_case(images, None, *rest),
            Path(scratch),
        )
        yield from _costs(
            f"preprocessing to {spacing} mm for training, with saving",
            lambda name: preprocessor.run_case_save(name, images, str(files["label"]), *rest),
            Path(scratch),
        )


def _export(files: dict[str, Path], keeps_probabilities: bool) -> Iterator[Row]:
    from nnunetv2.inference.export_prediction import export_prediction_from_logits

    plans, configuration, properties = export_of(CT_SIZE[::-1], (2.24, 0.715, 0.715))
    label = np.asarray(nibabel.load(files["label"]).dataobj).T  # type: ignore[attr-defined]
    label = interpolate(torch.from_numpy(label)[None, None], (224, 244, 244), mode="nearest-exact")[0, 0].numpy()
    given = scores_for(label, 14).half(), properties, configuration, plans, ORGANS | {"file_ending": ".nii.gz"}
    with tempfile.TemporaryDirectory() as scratch:
        work = "the export of 14 classes to 512x512x150" + ", with probabilities" * keeps_probabilities
        yield from _costs(
            work, lambda name: export_prediction_from_logits(*given, name, keeps_probabilities), Path(scratch)
        )
        written: list[Any] = [nibabel.load(f"{scratch}/{who}.nii.gz") for who in ("ours", "theirs")]
        print(f"Of its labels, {np.not_equal(written[0].dataobj, written[1].dataobj).sum():,} differ from nnU-Net's.")
        for path in Path(scratch).glob("*.npz"):
            print(f"{path.name} has {path.stat().st_size / 1e6:,.0f} MB.")


def run() -> Iterator[Row]:
    if importlib.util.find_spec("nnunetv2") is None:
        skipped("nnU-Net", "nnunetv2 is not installed")
        return
    with tempfile.TemporaryDirectory() as scratch:
        files = write_ct(Path(scratch))
        for spacing in ([1.5, 1.5, 1.5], [2.0, 0.8, 0.8]):
            yield from _preprocessing(files, spacing)
        for keeps_probabilities in (False, True):
            yield from _export(files, keeps_probabilities)
    if (data := real_file("")) is None:
        return
    with datasets(data, with_ct=True):
        for processes in (3, 1, 0):
            yield prediction(HIPPOCAMPUS, processes)
        yield _batches("2 patches of the hippocampus", HIPPOCAMPUS, "3d_fullres", size=2)
        yield _batches("366 patches of the hippocampus, 2D", HIPPOCAMPUS, "2d")
        for work, number in (("9 patches of the hippocampus", HIPPOCAMPUS), ("2x128^3 of the CT", CT)):
            yield _batches(work, number, "3d_fullres")
            yield _batches(f"{work}, labels padded with 0", number, "3d_fullres", border_mode_seg="zeros")
            yield _batches(f"{work}, elastic", number, "3d_fullres", **ELASTIC)
            yield _batches(f"{work}, DA5", number, "3d_fullres", "nnUNetTrainerDA5")
        yield _batches("2x128^3 of the CT, cascade", CT, "cascade")
        yield _batches("2x128^3 of the CT, from .b2nd", CT, "3d_fullres")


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
    compile_at_first_use()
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
