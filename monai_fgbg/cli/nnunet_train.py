"""Train with nnU-Net's trainer and our loaders. It takes the arguments of nnUNetv2_train."""

from __future__ import annotations

import argparse
import importlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..loader.devices import checked_device
from ..nnunet.loader import Loader
from ..nnunet.trainers import classes_with_a_loader, get_dataloaders, require_nnunet, require_preprocessed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", help="the number or the name of the dataset")
    add("configuration", help="such as 2d or 3d_fullres")
    add("fold", type=_fold, help="a number, or all")
    add("-tr", default="nnUNetTrainer", help="the name of the trainer's class")
    add("-p", default="nnUNetPlans", help="the name of the plans")
    add("-pretrained_weights", help="a checkpoint to start from")
    add("-num_gpus", type=int, default=1, help="train on so many GPUs")
    add("-device", choices=("cuda", "cpu", "mps"), default="cuda")
    add("--npz", action="store_true", help="keep the probabilities of the final validation")
    add("--c", action="store_true", help="continue from the latest checkpoint")
    add("--val", action="store_true", help="only run the final validation")
    add("--val_best", action="store_true", help="validate with the best checkpoint, and not with the last")
    add("--disable_checkpointing", action="store_true", help="save no checkpoints")
    add("--seed", type=int, help="make the batches, and the first weights, follow from this number")
    add("--memory", type=float, metavar="GB", help="of cases to keep in memory (default: a quarter of what is free)")
    add("--gpu-memory", type=float, metavar="GB", default=0, help="of cases to keep on each GPU (default: 0)")
    add("--threads", type=int, help="of each loader (default: the cores, up to 8)")


def _fold(text: str) -> int | str:
    return text if text == "all" else int(text)


def run(arguments: argparse.Namespace) -> int:
    require_nnunet()
    clashes = {
        "--c and --val": arguments.c and arguments.val,
        "--c and -pretrained_weights": arguments.c and arguments.pretrained_weights,
        "--val_best and --disable_checkpointing": arguments.val_best and arguments.disable_checkpointing,
        f"-num_gpus and -device {arguments.device}": arguments.num_gpus > 1 and arguments.device != "cuda",
    }
    for pair in (pair for pair, clash in clashes.items() if clash):
        raise ValueError(f"{pair} do not go together.")
    for name in (name for name in ("nnUNet_preprocessed", "nnUNet_results") if not os.environ.get(name)):
        raise ValueError(f"Set the environment variable {name} to that folder, as for nnU-Net.")
    if arguments.device == "cuda" and torch.cuda.device_count() < arguments.num_gpus:
        raise ValueError(f"torch finds {torch.cuda.device_count()} GPUs. Pass -device cpu, or a smaller -num_gpus.")
    arguments.dataset = _dataset_name(arguments)
    if arguments.num_gpus > 1:
        os.environ["MASTER_ADDR"] = "localhost"
        os.environ.setdefault("MASTER_PORT", str(_nnunet().find_free_network_port()))
        torch.multiprocessing.spawn(_train_as_a_rank, (arguments,), arguments.num_gpus)
    else:
        _train(arguments)
    return 0


def _nnunet() -> Any:
    return importlib.import_module("nnunetv2.run.run_training")


def _dataset_name(arguments: argparse.Namespace) -> str:
    root, name = Path(os.environ["nnUNet_preprocessed"]), arguments.dataset  # noqa: SIM112
    found = sorted(root.glob(f"Dataset{int(name):03}*")) if name.isdecimal() else [root / name]
    if not (found and (found[0] / f"{arguments.p}.json").is_file()):
        raise ValueError(
            f"{root} has no dataset {name} with {arguments.p}.json. Run nnUNetv2_plan_and_preprocess first."
        )
    return found[0].name if len(found) == 1 else name


def _train_as_a_rank(rank: int, arguments: argparse.Namespace) -> None:
    torch.cuda.set_device(rank)
    _nnunet().setup_ddp(rank, arguments.num_gpus)
    _train(arguments)
    _nnunet().cleanup_ddp()


def _train(arguments: argparse.Namespace) -> None:
    if arguments.device == "cuda":
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    given = arguments.dataset, arguments.configuration, arguments.fold, arguments.tr, arguments.p, arguments.c
    try:
        trainer = _nnunet().get_trainer_from_args(*given, device=checked_device(arguments.device))
    except RuntimeError as error:  # it has no such trainer or configuration
        raise ValueError(str(error)) from error
    require_preprocessed(trainer)
    trainer.disable_checkpointing |= arguments.disable_checkpointing
    if len(owners := classes_with_a_loader(trainer)) > 1:
        trainer.print_to_log_file(f"{owners[0].__name__} has a get_dataloaders of its own, which it keeps.")
    else:  # on this object alone: its class names the results folder, and is looked up for a prediction
        memory = None if arguments.memory is None else arguments.memory * 1e9 / arguments.num_gpus
        options = {"memory": memory, "gpu_memory": arguments.gpu_memory * 1e9, "num_threads": arguments.threads}
        trainer.get_dataloaders = partial(get_dataloaders, trainer, seed=arguments.seed, **options)
    _nnunet().maybe_load_checkpoint(trainer, arguments.c, arguments.val, arguments.pretrained_weights)
    try:
        if not arguments.val:
            trainer.run_training()
    finally:
        for loader in (trainer.dataloader_train, trainer.dataloader_val):
            if isinstance(loader, Loader):
                loader.close()
    if arguments.val_best:
        trainer.load_checkpoint(str(Path(trainer.output_folder, "checkpoint_best.pth")))
    trainer.perform_actual_validation(arguments.npz)
