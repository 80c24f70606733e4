"""One run, from the files to the saved predictions."""

from __future__ import annotations

import itertools
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import monai.transforms as mt
import torch
from monai.data import CacheDataset, MetaTensor
from monai.metrics import DiceMetric
from monai.utils import set_determinism

import monai_fgbg

from ..cases import KEYS, Case
from ..measure import metadata
from .data import composed, preprocessing, split, to_device, training_loader
from .networks import Network, NoNetwork
from .settings import Settings

STAGES = "preparation", "batches", "validation", "prediction"


def train(cases: Sequence[Case], mode: str, settings: Settings) -> dict[str, Any]:
    """Run in a process of its own, so that the peak memory is this mode's."""
    warnings.simplefilter("ignore", FutureWarning)
    set_determinism(settings.seed)
    on_gpu = torch.device(settings.device).type == "cuda"
    training, held_out = split(cases)
    outside = dict.fromkeys(STAGES, 0.0)

    @contextmanager
    def timing(stage: str) -> Iterator[None]:
        wait = torch.cuda.current_stream(settings.device).synchronize if on_gpu else lambda: None
        wait()
        start = time.perf_counter()
        yield
        wait()
        outside[stage] += time.perf_counter() - start

    with timing("preparation"):
        chain = composed([*preprocessing(settings), to_device(settings.device)], mode)
        validation = list(CacheDataset(held_out, chain, num_workers=None, copy_cache=False, progress=False)[:])
        loader = training_loader(training, mode, settings)
        of_scores = composed([mt.AsDiscrete(argmax=True, to_onehot=settings.classes)], mode)
        of_label = composed([mt.AsDiscrete(to_onehot=settings.classes)], mode)
    network = Network(settings, len(validation[0]["image"])) if settings.network else NoNetwork(settings)

    def dice() -> float:
        """The mean over cases and foreground classes."""
        metric: Any = (DiceMetric if mode == "monai" else monai_fgbg.DiceMetric)(include_background=False)
        for case in validation:
            scores = network.scores(case)
            with timing("validation"):
                metric([of_scores(scores)], [of_label(case["label"])])
        return float(metric.aggregate())

    losses, steps, checksums = [], [], []
    with metadata(False):
        dices = [dice()]
        batches = (batch for _ in itertools.count() for batch in loader)
        for step in range(1, settings.steps + 1):
            with timing("batches"):
                batch = next(batches)
            start = time.perf_counter()
            losses.append(network.step(batch))
            steps.append(time.perf_counter() - start)
            if settings.network:  # otherwise this would give the loader time that is not counted
                checksums.append([checksum(batch[key]) for key in KEYS])
            if step % (settings.validation_interval * len(loader)) == 0 or step == settings.steps:
                dices.append(dice())
        batches.close()

    with tempfile.TemporaryDirectory() as folder:
        for files, case in zip(held_out, validation):
            scores = network.scores(case)
            with timing("prediction"):
                _save_prediction(files, scores, folder, mode, settings)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "outside_s": outside,
        "waiting_share": outside["batches"] / (outside["batches"] + sum(steps)),
        "median_step_s": statistics.median(steps),
        "peak_host_mb": peak / 1e6,
        "peak_gpu_mb": torch.cuda.max_memory_allocated(settings.device) / 1e6 if on_gpu else None,
        "dice_before": dices[0],
        "dice": dices[-1],
        "losses": losses,
        "batch_checksums": checksums,
    }


def checksum(batch: torch.Tensor) -> int:
    """It depends on every bit and its place. Integer sums repeat on a GPU, where sums of floats need not."""
    bits = batch.float().contiguous().view(torch.int32).ravel().long()
    return int((bits * torch.arange(1, 2 * len(bits), 2, device=bits.device)).sum())


def _save_prediction(files: Case, scores: torch.Tensor, folder: str, mode: str, settings: Settings) -> None:
    """Prepare the image anew, as for an unseen case, and write the labels of its `scores` on the grid of its file."""
    chain = composed(preprocessing(settings, ["image"]), mode)
    saving = [
        mt.Invertd("pred", chain, "image", nearest_interp=False),
        mt.AsDiscreted("pred", argmax=True),
        mt.SaveImaged(
            "pred", output_dir=tempfile.mkdtemp(dir=folder), output_dtype="uint8", print_log=False, resample=False
        ),
    ]
    case = chain({"image": files["image"]})
    composed(saving, mode)(case | {"pred": MetaTensor(scores, meta=case["image"].meta)})
