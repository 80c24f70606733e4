"""The recipe's network, and a stand-in that takes no time, for measuring all other work."""

from __future__ import annotations

from typing import Any

import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from ..cases import Case
from ..postprocessing import scores_for
from .settings import Settings

WARM_UP_STEPS = 20
MAX_GRADIENT_NORM = 1.0


class Network:
    """A UNet with its loss and its optimizer."""

    def __init__(self, settings: Settings, modalities: int) -> None:
        self.patch, self.device = (settings.patch,) * 3, torch.device(settings.device)
        strides = (2,) * (len(settings.channels) - 1)
        self.unet = UNet(3, modalities, settings.classes, settings.channels, strides, num_res_units=2, norm="batch")
        parameters = self.unet.to(self.device).parameters()
        self.loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, squared_pred=True, batch=True)
        self.optimizer = torch.optim.SGD(parameters, settings.learning_rate, momentum=0.9, weight_decay=4e-5)
        # At the full rate from the first step, the activations of the full preset grow without bound and it predicts
        # only background. The warm-up and the clipping below prevent that.
        self.warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.device.type == "cuda")

    def step(self, batch: Case) -> float:
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, enabled=self.scaler.is_enabled()):
            loss = self.loss(self.unet.train()(batch["image"]), batch["label"])
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.unet.parameters(), MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.warm_up.step()
        return float(loss.item())  # on a GPU this also waits for the step

    @torch.no_grad()
    def scores(self, case: Case) -> Any:
        with torch.autocast(self.device.type, enabled=self.scaler.is_enabled()):
            return sliding_window_inference(case["image"][None], self.patch, 4, self.unet.eval())[0]


class NoNetwork:
    """It learns nothing, and its scores are made from the label."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.made = settings, dict[int, torch.Tensor]()

    def step(self, batch: Case) -> float:
        return 0.0

    def scores(self, case: Case) -> Any:
        if id(case) not in self.made:
            scores = scores_for(case["label"][0].cpu().numpy(), self.settings.classes)
            self.made[id(case)] = scores.to(self.settings.device)
        return self.made[id(case)]
