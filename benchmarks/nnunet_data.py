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

Scan = tuple[np.ndarray, np.ndarray, np.ndarray]  # a channel-first image, its label and their affine


def folders(root: Path) -> dict[str, str]:
    """The environment variables of nnU-Net."""
    return {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}


def preprocess(
    number: int, scans: Iterable[Scan], about: Mapping[str, Any], changes: Mapping[str, Mapping[str, Any]]
) -> None:
    """`about` has the entries of dataset.json, and `changes` those of each configuration that is to be made."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    name, raw, preprocessed = f"Dataset{number:03}_Trial", *(os.environ[f"nnUNet_{n}"] for n in ("raw", "preprocessed"))
    for part in ("imagesTr", "labelsTr"):
        Path(raw, name, part).mkdir(parents=True)
    for count, (image, label, affine) in enumerate(scans, 1):
        files = {f"imagesTr/case{count}_{at:04}": channel for at, channel in enumerate(image)}
        for file, voxels in (files | {f"labelsTr/case{count}": label}).items():
            nibabel.save(nibabel.Nifti1Image(voxels, affine), Path(raw, name, f"{file}.nii"))
    Path(raw, name, "dataset.json").write_text(json.dumps({"file_ending": ".nii", "numTraining": count, **about}))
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


def trainer_of(number: int, configuration: str, name: str = "nnUNetTrainer", fold: int | str = "all") -> Any:
    """One on the CPU that can make its loaders. It has no network yet."""
    from nnunetv2.run.run_training import get_trainer_from_args

    with contextlib.redirect_stdout(io.StringIO()):
        trainer = get_trainer_from_args(str(number), configuration, fold, name, device=torch.device("cpu"))
    trainer._set_batch_size_and_oversample()
    return trainer
