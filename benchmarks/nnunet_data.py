"""Datasets that nnU-Net's own preprocessing makes, and trainers on them."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import multiprocessing.dummy
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import nibabel
import numpy as np
import torch

# To find a trainer by its name, nnU-Net imports all of them. Its transformers would need timm and torchvision.
PRIMUS = "dynamic_network_architectures.architectures.primus"
if importlib.util.find_spec("timm") is None:
    sys.modules[PRIMUS] = MagicMock()

CASCADE = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
Scan = tuple[np.ndarray, np.ndarray, np.ndarray]  # a channel-first image, its label and their affine


def folders(root: Path) -> dict[str, str]:
    """The environment variables of nnU-Net."""
    return {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}


def write_raw(number: int, scans: Iterable[Scan], about: Mapping[str, Any], ending: str = ".nii") -> str:
    """Write a raw dataset, and return its name. `about` has the entries of dataset.json."""
    folder = Path(os.environ["nnUNet_raw"], f"Dataset{number:03}_Trial")  # noqa: SIM112
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir(parents=True)
    for count, (image, label, affine) in enumerate(scans, 1):
        files = {f"imagesTr/case{count}_{at:04}": channel for at, channel in enumerate(image)}
        for file, voxels in (files | {f"labelsTr/case{count}": label}).items():
            nibabel.save(nibabel.Nifti1Image(voxels, affine), folder / f"{file}{ending}")
    (folder / "dataset.json").write_text(json.dumps({"file_ending": ending, "numTraining": count, **about}))
    return folder.name


def preprocess(
    number: int, scans: Iterable[Scan], about: Mapping[str, Any], changes: Mapping[str, Mapping[str, Any]]
) -> None:
    """`about` has the entries of dataset.json, and `changes` those of each configuration that is to be made."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    name, preprocessed = write_raw(number, scans, about), os.environ["nnUNet_preprocessed"]  # noqa: SIM112
    # Threads stand in for its processes, each of which would take longer to import torch than to do its work.
    with (
        contextlib.redirect_stdout(io.StringIO()),
        patch("multiprocessing.get_context", lambda _: multiprocessing.dummy),
    ):
        api.extract_fingerprints([number], num_processes=1)
        api.plan_experiments([number])
        plans = json.loads((path := Path(preprocessed, name, "nnUNetPlans.json")).read_text())
        for configuration, own in changes.items():
            plans["configurations"].setdefault(configuration, {}).update(own)
        path.write_text(json.dumps(plans))
        made: Sequence[str] = [key for key, own in changes.items() if "inherits_from" not in own]
        api.preprocess([number], configurations=made, num_processes=[1] * len(made))


def write_first_stage(number: int) -> None:
    """The predictions that the configuration "cascade" needs. They are the labels, shifted by a voxel."""
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

    results, preprocessed = (
        Path(os.environ[f"nnUNet_{own}"], f"Dataset{number:03}_Trial") for own in ("results", "preprocessed")
    )
    (folder := results / "nnUNetTrainer__nnUNetPlans__3d_lowres/predicted_next_stage/cascade").mkdir(parents=True)
    dataset = nnUNetDatasetBlosc2(str(preprocessed / "nnUNetPlans_3d_fullres"))
    for name in dataset.identifiers:
        dataset.save_seg(np.roll(dataset.load_case(name)[1][0], 1, 0).clip(0).astype(np.uint8), str(folder / name))


def export_of(
    shape: Sequence[int], sizes: Sequence[float], margin: int = 0, order: Sequence[int] = (0, 1, 2), **changes: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """The two managers and the properties for exporting to a crop of `shape` beside a `margin`, with voxel `sizes`."""
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    settings: dict[str, Any] = {"spacing": [1.5] * 3, "patch_size": [128] * 3, "architecture": {}}
    settings |= {"normalization_schemes": ["CTNormalization"], "use_mask_for_norm": [False]}
    for kind, spline_order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        options = {"is_seg": kind == "seg", "order": spline_order, "order_z": 0, "force_separate_z": None}
        settings |= {f"resampling_fn_{kind}": "resample_data_or_seg_to_shape", f"resampling_fn_{kind}_kwargs": options}
    intensities = {"mean": 50.0, "std": 130.0, "percentile_00_5": -900.0, "percentile_99_5": 300.0}
    plans = PlansManager(
        {
            "configurations": {"one": settings | changes},
            "image_reader_writer": "SimpleITKIO",
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": {"0": intensities, "1": intensities},
            "transpose_forward": list(order),
            "transpose_backward": np.argsort(order).tolist(),
        }
    )
    properties = {
        "spacing": list(sizes),
        "shape_after_cropping_and_before_resampling": tuple(shape),
        "shape_before_cropping": (shape[0], shape[1], shape[2] + margin),
        "bbox_used_for_cropping": [[0, shape[0]], [0, shape[1]], [margin, shape[2] + margin]],
        "sitk_stuff": {"spacing": tuple(sizes[::-1]), "origin": (0, 0, 0), "direction": tuple(np.eye(3).ravel())},
    }
    return plans, plans.get_configuration("one"), properties


def trainer_of(number: int, configuration: str, name: str = "nnUNetTrainer", fold: int | str = "all") -> Any:
    """One on the CPU that can make its loaders. It has no network yet."""
    from nnunetv2.run.run_training import get_trainer_from_args

    with contextlib.redirect_stdout(io.StringIO()):
        trainer = get_trainer_from_args(str(number), configuration, fold, name, device=torch.device("cpu"))
    trainer._set_batch_size_and_oversample()
    return trainer
