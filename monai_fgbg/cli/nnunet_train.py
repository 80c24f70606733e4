"""Train with nnU-Net's trainer and our loaders. It takes the arguments of nnUNetv2_train."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..nnunet.checkpoints import replace_at_first_save, require_no_loss
from ..nnunet.overrides import replaced
from ..nnunet.processes import workers_standing_in
from ..nnunet.stand_ins import EXPORT, slow_paths
from ..nnunet.trainers import classes_with_a_loader, get_dataloaders, overriding, require_nnunet, require_preprocessed
from .nnunet_entry import fold_of, require_folders, run_entry_point

_THEIR_FLAGS = "-tr -p -pretrained_weights -num_gpus -device --npz --c --val --val_best --disable_checkpointing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", help="the number or the name of the dataset")
    add("configuration", help="such as 2d or 3d_fullres")
    add("fold", type=fold_of, help="a number, or all")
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
    add("--overwrite", action="store_true", help="train anew in a folder that has checkpoints, which are lost")
    add("--seed", type=int, help="make the batches, and the first weights, follow from this number")
    add("--memory", type=float, metavar="GB", help="of cases to keep in memory (default: a quarter of what is free)")
    add("--gpu-memory", type=float, metavar="GB", help="of cases to keep on each GPU (default: 0)")
    add("--threads", type=int, help="of each loader (default: as many as nnU-Net has workers)")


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
    require_folders("nnUNet_preprocessed", "nnUNet_results")
    if arguments.device == "cuda" and torch.cuda.device_count() < arguments.num_gpus:
        raise ValueError(f"torch finds {torch.cuda.device_count()} GPUs. Pass -device cpu, or a smaller -num_gpus.")
    arguments.dataset = _dataset_name(arguments)
    model = f"{arguments.tr}__{arguments.p}__{arguments.configuration}"
    folder = Path(os.environ["nnUNet_results"], arguments.dataset, model, f"fold_{arguments.fold}")  # noqa: SIM112
    # This cannot wait for the trainer, whose constructor clears the logs of Weights & Biases.
    _require_no_loss(folder, arguments, not arguments.disable_checkpointing)
    positional = arguments.dataset, arguments.configuration, arguments.fold
    with _adapting_trainers(arguments):
        run_entry_point(_nnunet().run_training_entry, arguments, _THEIR_FLAGS, *positional)
    return 0


def _nnunet() -> Any:
    return importlib.import_module("nnunetv2.run.run_training")


def _dataset_name(arguments: argparse.Namespace) -> str:
    root, name = Path(os.environ["nnUNet_preprocessed"]), arguments.dataset  # noqa: SIM112
    found = sorted(root.glob(f"Dataset{int(name):03}*")) if name.isdecimal() else [root / name]
    if not (found and (found[0] / f"{arguments.p}.json").is_file()):
        raise ValueError(
            f"{root} has no dataset {name} with {arguments.p}.json. Run monai-fgbg nnunet-preprocess first."
        )
    return found[0].name if len(found) == 1 else name


def _require_no_loss(folder: Path, arguments: argparse.Namespace, saves: bool) -> None:
    if not (arguments.val or arguments.overwrite):
        require_no_loss(folder, arguments.c, saves)


def _train_as_a_rank(arguments: argparse.Namespace, *given: Any) -> None:
    run_ddp = _nnunet().run_ddp
    with _adapting_trainers(arguments):
        run_ddp(*given)


@contextmanager
def _adapting_trainers(arguments: argparse.Namespace) -> Iterator[None]:
    """A context in which the trainer that nnU-Net's command makes has our loaders and our export, on every rank."""
    usual = _nnunet().get_trainer_from_args

    def get_trainer(*given: Any, **named: Any) -> Any:
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        _adapt(trainer := usual(*given, **named), arguments)
        stack.callback(_close_loaders, trainer)
        return trainer

    memory = None if arguments.memory is None else arguments.memory * 1e9 / arguments.num_gpus
    gpu_memory = None if arguments.gpu_memory is None else arguments.gpu_memory * 1e9
    with (
        ExitStack() as stack,
        overriding(seed=arguments.seed, memory=memory, gpu_memory=gpu_memory, num_threads=arguments.threads),
        replaced(_nnunet(), "get_trainer_from_args", get_trainer),
        replaced(_nnunet(), "run_ddp", partial(_train_as_a_rank, arguments)),
    ):
        yield


def _adapt(trainer: Any, arguments: argparse.Namespace) -> None:
    """This changes the object alone: its class names the results folder, and is looked up for a prediction."""
    require_preprocessed(trainer)
    saves = not (arguments.disable_checkpointing or trainer.disable_checkpointing)
    _require_no_loss(Path(trainer.output_folder), arguments, saves)  # a trainer may choose another folder
    if arguments.overwrite and saves and not (arguments.c or arguments.val):
        replace_at_first_save(trainer)
    if len(owners := classes_with_a_loader(trainer)) > 1:
        trainer.print_to_log_file(
            f"{owners[0].__name__} has a get_dataloaders of its own, which it keeps. The flags of monai_fgbg apply if "
            "that calls ours."
        )
    else:
        trainer.get_dataloaders = partial(get_dataloaders, trainer)
    trainer.perform_actual_validation = partial(_validate, trainer, trainer.perform_actual_validation)


def _close_loaders(trainer: Any) -> None:
    for loader in (trainer.dataloader_train, trainer.dataloader_val):
        getattr(loader, "_finish", lambda: None)()


def _validate(trainer: Any, validation: Callable[..., Any], *given: Any, **named: Any) -> Any:
    for message in slow_paths([EXPORT]):
        trainer.print_to_log_file(message)
    with workers_standing_in([EXPORT]):
        return validation(*given, **named)
