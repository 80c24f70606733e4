"""What a trainer of nnU-Net says about its batches."""

from __future__ import annotations

import importlib.metadata
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from torch import distributed

from .._core.buffers import BufferPool
from .._core.checks import number, whole_number
from .._core.optional import import_extra
from .._core.tables import aligned
from ..loader.batches import SCRATCH_BUFFERS
from ..loader.devices import checked_device
from ..loader.memory import available_bytes
from .boxes import Boxes
from .cases import Cases, KeptCases
from .fingerprints import is_as_released
from .frontend import read
from .scaling import why_slower
from .worker import BatchMaker

SUPPORTED = {"nnunetv2": ((2, 6, 2), (2, 9)), "batchgeneratorsv2": ((0, 3, 6), (0, 4))}
_MEMORY_IF_UNKNOWN = 4e9
_LOADER_METHODS = (
    "get_indices",
    "get_bbox",
    "generate_train_batch",
    "_oversample_last_XX_percent",
    "_probabilistic_oversampling",
)
_depth = ContextVar("monai_fgbg_nnunet_depth", default=1)  # so many of the trainer's classes have led to us
_flags: ContextVar[dict[str, Any] | None] = ContextVar("monai_fgbg_nnunet_flags", default=None)


@contextmanager
def overriding(**options: Any) -> Iterator[None]:
    """A context in which `get_dataloaders` takes those of `options` that are not None, whoever calls it."""
    token = _flags.set({name: value for name, value in options.items() if value is not None})
    try:
        yield
    finally:
        _flags.reset(token)


def require_nnunet() -> None:
    """Raise an error with the way out unless nnU-Net and its augmentations are installed in supported versions."""
    for name, (lowest, too_new) in SUPPORTED.items():
        import_extra(name, "nnunet", "nnU-Net")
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
            f"Run monai-fgbg nnunet-preprocess with -c {trainer.configuration_name} first."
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
            None are added while less than half of what was free at the start is left, or a tenth with this argument.
        gpu_memory: how many bytes of cases may stay on the trainer's GPU. nnU-Net plans to fill it, so none do.
        num_threads: by default as many as nnU-Net would start processes, which `nnUNet_n_proc_DA` sets.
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

    given: dict[str, Any] = {"seed": seed, "memory": memory, "gpu_memory": gpu_memory, "num_threads": num_threads}
    return _loaders(trainer, **given | (_flags.get() or {}))


def _trainers_module() -> Any:
    return importlib.import_module("nnunetv2.training.nnUNetTrainer.nnUNetTrainer")


def replaced_methods() -> dict[str, Any]:
    """The methods of nnU-Net that our loaders stand in for, by their names."""
    nnunet = _trainers_module()
    of_loader = {f"nnUNetDataLoader.{name}": getattr(nnunet.nnUNetDataLoader, name, None) for name in _LOADER_METHODS}
    return of_loader | {"nnUNetTrainer.get_dataloaders": nnunet.nnUNetTrainer.get_dataloaders}


def _loaders(trainer: Any, seed: int | None, memory: float | None, gpu_memory: float, num_threads: int | None) -> Any:
    def keeping_theirs(reason: str) -> Any:
        trainer.print_to_log_file(f"monai_fgbg keeps nnU-Net's own loader, because {reason}.")
        return _trainers_module().nnUNetTrainer.get_dataloaders(trainer)

    if edited := [name for name, method in replaced_methods().items() if not is_as_released(name, [method])]:
        return keeping_theirs(f"the code of {' and '.join(edited)} is not that of a release which we know")
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if trainer.is_ddp else (0, 1)
    entropy = int(np.random.default_rng().integers(2**62)) if seed is None else whole_number(seed, "seed", 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = min(_trainers_module().get_allowed_n_proc_DA(), cores)
    threads = max(processes, 1) if num_threads is None else whole_number(num_threads, "num_threads")
    free = available_bytes()
    if memory is None and math.isfinite(free):
        store = KeptCases(free / 4 / ranks, number(gpu_memory, "gpu_memory"), free / 2)
    else:
        on_host = _MEMORY_IF_UNKNOWN / ranks if memory is None else number(memory, "memory")
        store = KeptCases(on_host, number(gpu_memory, "gpu_memory"), free / 10 if math.isfinite(free) else 0)
    parts = _workers(trainer, store, BufferPool(SCRATCH_BUFFERS * threads, True))
    if reason := why_slower(*parts[0], threads, processes):
        if seed is None and num_threads is None:
            return keeping_theirs(reason)
        trainer.print_to_log_file(f"Without a seed or threads of yours, nnU-Net's own loader would be kept: {reason}.")
    augmenter, loaders = importlib.import_module(f"{__package__}.augmenter"), []
    epochs = trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch
    for part, ((worker, theirs), steps) in enumerate(zip(parts, epochs)):
        is_alone = num_threads is None and _has_tiny_patches(trainer) and not worker.chain.needs_host
        place = (entropy, rank, part), trainer.current_epoch, steps
        loaders.append(augmenter.Loader(worker, theirs, *place, 1 if is_alone else threads))
        title = f"monai_fgbg makes the {('training', 'validation')[part]} batches on {worker.gpu or 'the CPU'}:"
        trainer.print_to_log_file("\n".join([title, *aligned(worker.chain.report)]), add_timestamp=False)
    return loaders[0], loaders[1]


def _has_tiny_patches(trainer: Any) -> bool:
    """Then Python takes most of the time. Threads would queue for the GIL, and a GPU needs more of it for a patch."""
    return bool(trainer.batch_size > 64 and math.prod(trainer.configuration_manager.patch_size) <= 1 << 14)


def _workers(trainer: Any, store: KeptCases, pool: BufferPool) -> list[tuple[BatchMaker, Any]]:
    """For training and for validation, our worker and the loader of nnU-Net's whose settings it has."""
    workers = []
    for theirs in _their_loaders(trainer):
        rank, dataset = len(trainer.configuration_manager.patch_size), theirs._data
        box, patch = (tuple(map(int, own)) for own in (theirs.patch_size, theirs.patch_size - theirs.need_to_pad))
        chain = read(theirs.transforms, box, rank)
        on_gpu = trainer.device.type == "cuda" and not _has_tiny_patches(trainer) and not chain.needs_host
        gpu = checked_device(trainer.device) if on_gpu else None
        forcing = theirs.oversample_foreground_percent, trainer.probabilistic_oversampling
        boxes = Boxes(box, patch, *forcing, theirs.annotated_classes_key if theirs.has_ignore else None)
        # A dataset of the user's may give something else at each call.
        is_fixed = is_as_released("load_case", [dataset.load_case])
        cases = Cases(dataset, store if is_fixed else KeptCases(0, 0), gpu)
        workers.append((BatchMaker(cases, boxes, chain, theirs.batch_size, rank, gpu, pool), theirs))
    return workers


def _their_loaders(trainer: Any) -> Iterator[Any]:
    """It asks the trainer as nnU-Net does, so that each override keeps its meaning."""
    nnunet = _trainers_module()
    trainer.dataset_class = trainer.dataset_class or nnunet.infer_dataset_class(trainer.preprocessed_dataset_folder)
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
    parts = zip(("training", "validation"), trainer.get_tr_and_val_datasets(), (larger, plans.patch_size), transforms)
    for name, dataset, box, steps in parts:
        if not dataset.identifiers:
            raise ValueError(f"The fold {trainer.fold} has no {name} cases.")
        sizes = trainer.batch_size, box, plans.patch_size
        options = {"transforms": steps, "probabilistic_oversampling": trainer.probabilistic_oversampling}
        yield nnunet.nnUNetDataLoader(dataset, *sizes, labels, trainer.oversample_foreground_percent, **options)
