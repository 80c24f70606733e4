"""Train with nnU-Net's trainer and our loaders. It takes the arguments of nnUNetv2_train."""

from __future__ import annotations

import argparse
import importlib
import inspect
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..loader.devices import checked_device
from ..nnunet.export import fast_export
from ..nnunet.fingerprints import is_as_released
from ..nnunet.trainers import classes_with_a_loader, get_dataloaders, overriding, require_nnunet, require_preprocessed
from .scans import ONE_LINE_ERRORS

_LOOKUPS = tuple(f"nnunetv2.{own}" for own in ("run.", "utilities.dataset_name", "utilities.find_", "utilities.plans_"))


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
    add("--seed", type=int, help="make the batches, and the first weights, follow from this number")
    add("--memory", type=float, metavar="GB", help="of cases to keep in memory (default: a quarter of what is free)")
    add("--gpu-memory", type=float, metavar="GB", help="of cases to keep on each GPU (default: 0)")
    add("--threads", type=int, help="of each loader (default: as many as nnU-Net has workers)")


def fold_of(text: str) -> int | str:
    """The number of a fold, or "all"."""
    return text if text == "all" else int(text)


def require_folders(*names: str) -> None:
    """Raise a ValueError unless these environment variables of nnU-Net are set."""
    for name in (name for name in names if not os.environ.get(name)):
        raise ValueError(f"Set the environment variable {name} to that folder, as for nnU-Net.")


@contextmanager
def users_tracebacks() -> Iterator[None]:
    """A context for running the user's trainer, whose bugs need their traceback.

    Where nnU-Net only says that it cannot find a dataset, a trainer or a configuration, one line is enough.
    """
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, RuntimeError) and frame.f_globals["__name__"].startswith(_LOOKUPS):
            raise ValueError(str(error)) from error
        if isinstance(error, ONE_LINE_ERRORS):
            traceback.print_exc()
        raise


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
    given = arguments.dataset, arguments.configuration, arguments.fold, arguments.tr, arguments.p
    trainer_from, device = _nnunet().get_trainer_from_args, checked_device(arguments.device)
    resuming = [arguments.c] * ("continue_training" in inspect.signature(trainer_from).parameters)  # from 2.7 on
    with users_tracebacks():
        trainer = trainer_from(*given, *resuming, device=device)
    require_preprocessed(trainer)
    trainer.disable_checkpointing |= arguments.disable_checkpointing
    if len(owners := classes_with_a_loader(trainer)) > 1:
        trainer.print_to_log_file(
            f"{owners[0].__name__} has a get_dataloaders of its own, which it keeps. The flags of monai_fgbg apply if "
            "that calls ours."
        )
    else:  # on this object alone: its class names the results folder, and is looked up for a prediction
        trainer.get_dataloaders = partial(get_dataloaders, trainer)
    memory = None if arguments.memory is None else arguments.memory * 1e9 / arguments.num_gpus
    gpu_memory = None if arguments.gpu_memory is None else arguments.gpu_memory * 1e9
    flags = overriding(seed=arguments.seed, memory=memory, gpu_memory=gpu_memory, num_threads=arguments.threads)
    with users_tracebacks(), flags:
        _nnunet().maybe_load_checkpoint(trainer, arguments.c, arguments.val, arguments.pretrained_weights)
        try:
            if not arguments.val:
                trainer.run_training()
        finally:
            for loader in (trainer.dataloader_train, trainer.dataloader_val):
                getattr(loader, "_finish", lambda: None)()
        if arguments.val_best:
            trainer.load_checkpoint(str(Path(trainer.output_folder, "checkpoint_best.pth")))
        _validate(trainer, arguments.npz)


def _validate(trainer: Any, keeps_probabilities: bool) -> None:
    if keeps_probabilities or not is_as_released("perform_actual_validation", [trainer.perform_actual_validation]):
        cause = "--npz keeps the probabilities" if keeps_probabilities else "the trainer has a validation of its own"
        trainer.print_to_log_file(f"nnU-Net's own export runs, which is slower, because {cause}.")
        trainer.perform_actual_validation(keeps_probabilities)
        return
    with fast_export(trainer):
        trainer.perform_actual_validation(False)
