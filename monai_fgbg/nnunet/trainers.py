"""What a trainer of nnU-Net says about its batches."""

from __future__ import annotations

import importlib.metadata
import math
import os
import re
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from torch import distributed

from .._core.buffers import BufferPool
from .._core.checks import number, whole_number
from .._core.optional import import_extra
from .._core.tables import aligned
from ..loader.devices import checked_device
from ..loader.loader import DEFAULT_MAX_THREADS, SCRATCH_BUFFERS
from ..loader.memory import available_bytes
from .boxes import Boxes
from .cases import Budget, Cases
from .frontend import read
from .loader import BatchWorker, Loader

SUPPORTED = {"nnunetv2": ((2, 8), (2, 9)), "batchgeneratorsv2": ((0, 3, 6), (0, 4))}
_MEMORY_IF_UNKNOWN = 4e9
_depth = ContextVar("monai_fgbg_nnunet_depth", default=1)  # so many of the trainer's classes have led to us


def require_nnunet() -> None:
    """Raise an error with the way out unless nnU-Net and its augmentations are installed in supported versions."""
    for name, (lowest, too_new) in SUPPORTED.items():
        import_extra(name, "nnunet", "Training nnU-Net")
        found = importlib.metadata.version(name)
        if not lowest <= tuple(map(int, re.findall(r"\d+", found))) < too_new:
            wanted = f"{name}>={'.'.join(map(str, lowest))},<{'.'.join(map(str, too_new))}"
            raise ImportError(f"{name} {found} is not supported. Run pip install '{wanted}'.")


def classes_with_a_loader(trainer: Any) -> list[type]:
    """The classes of a trainer that define `get_dataloaders`. The last is nnU-Net's own."""
    return [own for own in type(trainer).__mro__ if "get_dataloaders" in vars(own)]


def require_preprocessed(trainer: Any) -> None:
    """Raise an error with the way out unless the cases of `trainer` have been preprocessed."""
    folder = trainer.preprocessed_dataset_folder
    if folder is None or not any(Path(folder).glob("*.pkl")):
        raise FileNotFoundError(
            f"There are no preprocessed cases in {folder or '$nnUNet_preprocessed'}. "
            f"Run nnUNetv2_plan_and_preprocess with -c {trainer.configuration_name} first."
        )


def get_dataloaders(
    trainer: Any,
    *,
    seed: int | None = None,
    memory: float | None = None,
    gpu_memory: float = 0,
    num_threads: int | None = None,
) -> tuple[Any, Any]:
    """The training and validation loaders that nnU-Net's `trainer` would make, with batches of the same distribution.

    Return it from the ``get_dataloaders`` of your trainer. It logs what became of each step.

    Args:
        trainer: an initialized ``nnUNetTrainer``.
        seed: batches are a function of it, the epoch, the position and the rank. By default each run has others.
        memory: how many bytes of cases this rank may keep in memory; by default its share of a quarter of what is free.
        gpu_memory: how many bytes of cases may stay on the trainer's GPU. nnU-Net plans to fill it, so none do.
        num_threads: by default this rank's share of the cores, up to 8.
    """
    require_nnunet()
    require_preprocessed(trainer)
    for parent in classes_with_a_loader(trainer)[_depth.get() : -1][:1]:
        trainer.print_to_log_file(f"{parent.__name__} has a get_dataloaders of its own, so monai_fgbg leaves it that.")
        token = _depth.set(_depth.get() + 1)
        try:
            return parent.get_dataloaders(trainer)  # type: ignore[attr-defined]
        finally:
            _depth.reset(token)

    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if trainer.is_ddp else (0, 1)
    seed = int(np.random.default_rng().integers(2**62)) if seed is None else whole_number(seed, "seed", 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = 1 if _has_tiny_patches(trainer) else cores
    threads = (
        min(-(-cores // ranks), DEFAULT_MAX_THREADS)
        if num_threads is None
        else whole_number(num_threads, "num_threads")
    )
    free = available_bytes()
    memory = (free / 4 if math.isfinite(free) else _MEMORY_IF_UNKNOWN) / ranks if memory is None else memory
    budget = Budget(number(memory, "memory"), number(gpu_memory, "gpu_memory"))
    loaders = []
    epochs = trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch
    for part, (worker, steps) in enumerate(
        zip(_workers(trainer, budget, BufferPool(SCRATCH_BUFFERS * threads, True)), epochs)
    ):
        loaders.append(Loader(worker, (seed, rank, part), trainer.current_epoch, steps, threads))
        title = f"monai_fgbg makes the {('training', 'validation')[part]} batches on {worker.gpu or 'the CPU'}:"
        trainer.print_to_log_file("\n".join([title, *aligned(worker.chain.report)]), add_timestamp=False)
    return loaders[0], loaders[1]


def _has_tiny_patches(trainer: Any) -> bool:
    """Then Python takes most of the time. Threads would queue for the GIL, and a GPU needs more of it for a patch."""
    return bool(trainer.batch_size > 64 and math.prod(trainer.configuration_manager.patch_size) <= 1 << 14)


def _workers(trainer: Any, budget: Budget, pool: BufferPool) -> list[BatchWorker]:
    """It asks the trainer as nnU-Net does, so that each override keeps its meaning."""
    datasets = importlib.import_module("nnunetv2.training.dataloading.nnunet_dataset")
    trainer.dataset_class = trainer.dataset_class or datasets.infer_dataset_class(trainer.preprocessed_dataset_folder)
    plans, labels, scales = trainer.configuration_manager, trainer.label_manager, trainer._get_deep_supervision_scales()
    angles, in_plane, larger, mirrored = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    about_labels = {
        "is_cascaded": trainer.is_cascaded,
        "foreground_labels": labels.foreground_labels,
        "regions": labels.foreground_regions if labels.has_regions else None,
        "ignore_label": labels.ignore_label,
    }
    given = plans.patch_size, angles, scales, mirrored, in_plane
    transforms = (
        trainer.get_training_transforms(*given, use_mask_for_norm=plans.use_mask_for_norm, **about_labels),
        trainer.get_validation_transforms(scales, **about_labels),
    )
    on_gpu = trainer.device.type == "cuda" and not _has_tiny_patches(trainer)
    gpu, rank = checked_device(trainer.device) if on_gpu else None, len(plans.patch_size)
    sizes = [(1,) * (3 - rank) + tuple(map(int, own)) for own in (larger, plans.patch_size)]
    forcing = trainer.oversample_foreground_percent, trainer.probabilistic_oversampling
    workers: list[BatchWorker] = []
    for dataset, steps, box in zip(trainer.get_tr_and_val_datasets(), transforms, sizes):
        if not dataset.identifiers:
            raise ValueError(f"The fold {trainer.fold} has no {('training', 'validation')[len(workers)]} cases.")
        # A dataset of the user's may give something else at each call.
        cases = Cases(dataset, budget if type(dataset).__module__ == datasets.__name__ else Budget(0, 0), gpu)
        boxes = Boxes(box, sizes[1], *forcing, (-1, *labels.all_labels) if labels.has_ignore_label else None)
        workers.append(BatchWorker(cases, boxes, read(steps, box, rank), trainer.batch_size, rank, gpu, pool))
    return workers
