"""One training run."""

from __future__ import annotations

import itertools
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from monai.data import set_track_meta
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.transforms import Compose
from monai.utils import set_determinism

from ..cases import KEYS, Case
from .data import preprocessing, split, training_loader
from .settings import Settings

WARM_UP_STEPS = 20
MAX_GRADIENT_NORM = 1.0


def train(cases: Sequence[Case], mode: str, settings: Settings) -> dict[str, Any]:
    """Run in a process of its own, so that the peak memory is this mode's."""
    warnings.simplefilter("ignore", FutureWarning)
    set_determinism(settings.seed)
    device = torch.device(settings.device)
    on_gpu = device.type == "cuda"
    training, held_out = split(cases)
    validation = [Compose(preprocessing(settings))(case) for case in held_out]

    start = time.perf_counter()
    loader = training_loader(training, mode, settings)
    setup = time.perf_counter() - start
    set_track_meta(False)

    strides = (2,) * (len(settings.channels) - 1)
    modalities = len(validation[0]["image"])
    network = UNet(3, modalities, settings.classes, settings.channels, strides, num_res_units=2, norm="batch").to(
        device
    )
    loss_function = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, squared_pred=True, batch=True)
    optimizer = torch.optim.SGD(network.parameters(), settings.learning_rate, momentum=0.9, weight_decay=4e-5)
    # At the full rate from the first step, the activations of the full preset grow without bound and it predicts
    # only background. The warm-up and the clipping below prevent that.
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
    scaler = torch.amp.GradScaler(device.type, enabled=on_gpu)
    dice_before = _dice(network, validation, settings)

    network.train()
    losses, waits, steps, checksums = [], [], [], []
    batches = (batch for _ in itertools.count() for batch in loader)
    for _ in range(settings.steps):
        start = time.perf_counter()
        batch = next(batches)
        arrived = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device.type, enabled=on_gpu):
            loss = loss_function(network(batch["image"]), batch["label"])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        scaler.step(optimizer)
        scaler.update()
        warm_up.step()
        losses.append(loss.item())  # on a GPU this also waits for the step
        waits.append(arrived - start)
        steps.append(time.perf_counter() - arrived)
        checksums.append([checksum(batch[key]) for key in KEYS])
    batches.close()

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "setup_s": setup,
        "data_wait_s": sum(waits),
        "waiting_share": sum(waits) / (sum(waits) + sum(steps)),
        "median_step_s": statistics.median(steps),
        "training_s": sum(waits) + sum(steps),
        "peak_host_mb": peak / 1e6,
        "peak_gpu_mb": torch.cuda.max_memory_allocated(device) / 1e6 if on_gpu else None,
        "dice_before": dice_before,
        "dice": _dice(network, validation, settings),
        "losses": losses,
        "batch_checksums": checksums,
    }


def checksum(batch: torch.Tensor) -> int:
    """It depends on every bit and its place. Integer sums repeat on a GPU, where sums of floats need not."""
    bits = batch.float().contiguous().view(torch.int32).ravel().long()
    return int((bits * torch.arange(1, 2 * len(bits), 2, device=bits.device)).sum())


@torch.no_grad()
def _dice(network: torch.nn.Module, cases: Sequence[Case], settings: Settings) -> float:
    """The mean over cases and foreground classes."""
    network.eval()
    scores = []
    for case in cases:
        image, label = case["image"][None], case["label"][None]
        with torch.autocast(image.device.type, enabled=image.is_cuda):
            logits: Any = sliding_window_inference(image, (settings.patch,) * 3, 4, network)
        masks = [one_hot(classes, settings.classes) for classes in (logits.argmax(1, keepdim=True), label)]
        scores.append(compute_dice(masks[0], masks[1], include_background=False))
    return float(torch.cat(scores).nanmean())
