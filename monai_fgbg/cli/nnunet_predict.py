"""Predict with nnU-Net's network and our export. It takes the arguments of nnUNetv2_predict."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
from pathlib import Path

import torch

from .._core.warnings import warn
from ..loader.devices import checked_device
from ..nnunet.export import fast_export
from ..nnunet.trainers import require_nnunet
from .nnunet_train import fold_of, require_folders, users_tracebacks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", required=True, help="the folder of the images, whose names end in _0000 and so on")
    add("-o", required=True, help="the folder for the labels")
    add("-d", required=True, help="the number or the name of the dataset")
    add("-c", required=True, help="the configuration, such as 2d or 3d_fullres")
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
    add("--save_probabilities", action="store_true", help="keep them too, which takes nnU-Net's own export")
    add("--continue_prediction", action="store_true", help="leave out the cases that are done")
    add("--not_on_device", action="store_true", help="sum the patches in the host's memory")
    add("--disable_progress_bar", action="store_true")
    add("--verbose", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    require_nnunet()
    require_folders("nnUNet_results")
    if not 0 <= arguments.part_id < arguments.num_parts:
        raise ValueError("-part_id must be from 0 to one less than -num_parts.")
    if not Path(arguments.i).is_dir():
        raise ValueError(f"-i {arguments.i} is not a folder.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU. Pass -device cpu.")
    nnunet = importlib.import_module("nnunetv2.inference.predict_from_raw_data")
    with users_tracebacks():
        model = nnunet.get_output_folder(arguments.d, arguments.tr, arguments.p, arguments.c)
    for path in (path for fold in arguments.f if not (path := Path(model, f"fold_{fold}", arguments.chk)).is_file()):
        raise ValueError(f"{path} does not exist. Train that fold, or choose others with -f.")
    if arguments.device == "cuda":
        torch.set_num_threads(1)
    options = arguments.step_size, True, not arguments.disable_tta, not arguments.not_on_device
    talking = arguments.verbose, arguments.verbose, not arguments.disable_progress_bar
    predictor = nnunet.nnUNetPredictor(*options, checked_device(arguments.device), *talking)
    with users_tracebacks():
        predictor.initialize_from_trained_model_folder(model, list(arguments.f), arguments.chk)
    if predictor.configuration_manager.previous_stage_name and not arguments.prev_stage_predictions:
        raise ValueError(f"{arguments.c} is a cascade. Pass the labels of its first stage as -prev_stage_predictions.")
    if arguments.save_probabilities:
        warn("--save_probabilities needs every class at the size of the scan, so nnU-Net's own export runs.")
    Path(arguments.o).mkdir(parents=True, exist_ok=True)
    given = arguments.i, arguments.o, arguments.save_probabilities, not arguments.continue_prediction
    with users_tracebacks(), contextlib.nullcontext() if arguments.save_probabilities else fast_export(predictor):
        if arguments.npp == arguments.nps == 0 and arguments.num_parts == 1:
            predictor.predict_from_files_sequential(*given, arguments.prev_stage_predictions)
        else:
            processes, part = (max(arguments.npp, 1), max(arguments.nps, 1)), (arguments.num_parts, arguments.part_id)
            predictor.predict_from_files(*given, *processes, arguments.prev_stage_predictions, *part)
    return 0
