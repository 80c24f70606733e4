"""Predict with nnU-Net's network and our resampling. It takes the arguments of nnUNetv2_predict, or -m."""

from __future__ import annotations

import argparse
import importlib
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from .._core.warnings import warn
from ..nnunet.overrides import replaced
from ..nnunet.processes import start_server, workers_standing_in
from ..nnunet.stand_ins import EXPORT, PREPROCESSING, slow_paths, standing_in
from ..nnunet.trainers import require_nnunet
from .nnunet_entry import fold_of, require_folders, run_entry_point, users_tracebacks

_THEIR_FLAGS = (
    "-i -o -f -chk -step_size -npp -nps -prev_stage_predictions -device --disable_tta --save_probabilities "
    "--continue_prediction --disable_progress_bar --verbose"
)
_STAGES = PREPROCESSING, EXPORT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", required=True, help="the folder of the images, whose names end in _0000 and so on")
    add("-o", required=True, help="the folder for the labels")
    add("-m", help="the folder of a trained model, in place of -d, -c, -p and -tr")
    add("-d", help="the number or the name of the dataset")
    add("-c", help="the configuration, such as 2d or 3d_fullres")
    add("-p", default="nnUNetPlans", help="the name of the plans")
    add("-tr", default="nnUNetTrainer", help="the name of the trainer's class")
    add("-f", nargs="+", type=fold_of, default=range(5), help="the folds (default: 0 to 4)")
    add("-chk", default="checkpoint_final.pth", help="the name of the checkpoint")
    add("-step_size", type=float, default=0.5, help="of the sliding window, as a share of the patch")
    add("-npp", type=int, default=os.environ.get("nnUNet_npp") or 3, help="processes that preprocess")  # noqa: SIM112
    add("-nps", type=int, default=os.environ.get("nnUNet_nps") or 3, help="processes that export")  # noqa: SIM112
    add("-prev_stage_predictions", help="for a cascade, the folder with the labels of the stage before")
    add("-num_parts", type=int, default=1, help="among so many calls the cases are shared")
    add("-part_id", type=int, default=0, help="which of those calls this is, from 0")
    add("-device", choices=("cuda", "cpu", "mps"), default="cuda")
    add("--disable_tta", action="store_true", help="do not average over mirrored patches")
    add("--save_probabilities", action="store_true", help="keep them too, in .npz files")
    add("--continue_prediction", "--c", action="store_true", help="leave out the cases that are done")
    add("--not_on_device", action="store_true", help="sum the patches in the host's memory")
    add("--disable_progress_bar", action="store_true")
    add("--verbose", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    require_nnunet()
    _require_arguments(arguments)
    # nnU-Net works without processes only for a whole folder of cases, and not under -m.
    has_workers = bool(arguments.npp or arguments.nps or arguments.num_parts > 1 or arguments.m)
    if has_workers:
        arguments.npp, arguments.nps = max(arguments.npp, 1), max(arguments.nps, 1)
        start_server()
    nnunet = importlib.import_module("nnunetv2.inference.predict_from_raw_data")
    with users_tracebacks():
        model = arguments.m or nnunet.get_output_folder(arguments.d, arguments.tr, arguments.p, arguments.c)
    _require_model(nnunet, Path(model), arguments)
    for message in slow_paths(_STAGES):
        warn(message)
    with (workers_standing_in if has_workers else standing_in)(_STAGES), _placement(nnunet, arguments):
        if arguments.m:
            run_entry_point(nnunet.predict_entry_point_modelfolder, arguments, f"{_THEIR_FLAGS} -m")
        else:
            run_entry_point(nnunet.predict_entry_point, arguments, f"{_THEIR_FLAGS} -d -c -p -tr -num_parts -part_id")
    return 0


def _require_arguments(arguments: argparse.Namespace) -> None:
    if (arguments.d or arguments.c) if arguments.m else not (arguments.d and arguments.c):
        raise ValueError("Name the model either by -d and -c, or by its folder with -m.")
    if arguments.m and arguments.num_parts != 1:
        raise ValueError("-m and -num_parts do not go together.")
    if not arguments.m:
        require_folders("nnUNet_results")
    if not 0 <= arguments.part_id < arguments.num_parts:
        raise ValueError("-part_id must be from 0 to one less than -num_parts.")
    if not Path(arguments.i).is_dir():
        raise ValueError(f"-i {arguments.i} is not a folder.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU. Pass -device cpu.")


def _require_model(nnunet: Any, model: Path, arguments: argparse.Namespace) -> None:
    for path in (path for fold in arguments.f if not (path := model / f"fold_{fold}" / arguments.chk).is_file()):
        raise ValueError(f"{path} does not exist. Train that fold, or choose others with -f.")
    plans, name = nnunet.PlansManager(str(model / "plans.json")), arguments.c or model.name.rpartition("__")[2]
    is_cascade = name in plans.available_configurations and plans.get_configuration(name).previous_stage_name
    if is_cascade and not arguments.prev_stage_predictions:
        raise ValueError(f"{name} is a cascade. Pass the labels of its first stage as -prev_stage_predictions.")


def _placement(nnunet: Any, arguments: argparse.Namespace) -> AbstractContextManager[None]:
    """A context in which predictors follow --not_on_device, which nnU-Net's own commands have only from 2.7 on."""
    usual = nnunet.nnUNetPredictor.__init__

    def initialize(predictor: Any, *given: Any, **named: Any) -> None:
        usual(predictor, *given, **named)
        predictor.perform_everything_on_device = False

    return replaced(nnunet.nnUNetPredictor, "__init__", initialize) if arguments.not_on_device else nullcontext()
