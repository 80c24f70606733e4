"""Plan and preprocess as nnU-Net does, with our resampling. It takes the arguments of nnUNetv2_plan_and_preprocess."""

from __future__ import annotations

import argparse
import importlib

from .._core.warnings import warn
from ..nnunet.processes import start_server, workers_standing_in
from ..nnunet.stand_ins import PREPROCESSING, slow_paths
from ..nnunet.trainers import require_nnunet
from .nnunet_entry import require_folders, run_entry_point

_THEIR_FLAGS = (
    "-d -c -np -fpe -npfp -pl -gpu_memory_target -preprocessor_name -overwrite_target_spacing -overwrite_plans_name "
    "--verify_dataset_integrity --no_pp --clean --no_pbar --verbose"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", nargs="+", type=int, required=True, help="the numbers of the datasets")
    add("-c", nargs="+", help="the configurations (default: 2d, 3d_fullres and 3d_lowres)")
    add("-np", nargs="+", type=int, help="processes for each configuration, or for all (default: 8, 4 and 8)")
    add("-fpe", help="the name of the class that extracts the dataset's fingerprint")
    add("-npfp", type=int, help="processes that extract it (default: 8)")
    add("-pl", help="the name of the planner's class")
    add("-gpu_memory_target", type=float, metavar="GB", help="that the plans are to fill")
    add("-preprocessor_name", help="the name of the preprocessor's class")
    add("-overwrite_target_spacing", nargs="+", type=float, help="for 3d_fullres, in place of the planned one")
    add("-overwrite_plans_name", help="the name of the plans, in place of the planner's")
    add("--verify_dataset_integrity", action="store_true", help="run nnU-Net's checks of the files first")
    add("--no_pp", action="store_true", help="only plan")
    add("--clean", action="store_true", help="extract the dataset's fingerprint again")
    add("--no_pbar", action="store_true", help="show no progress bar (from nnU-Net 2.7 on)")
    add("--verbose", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    require_nnunet()
    require_folders("nnUNet_raw", "nnUNet_preprocessed")
    start_server()
    nnunet = importlib.import_module("nnunetv2.experiment_planning.plan_and_preprocess_entrypoints")
    for message in slow_paths([PREPROCESSING]):
        warn(message)
    with workers_standing_in([PREPROCESSING]):
        run_entry_point(nnunet.plan_and_preprocess_entry, arguments, _THEIR_FLAGS)
    return 0
