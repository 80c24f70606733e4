"""One prediction of 14 classes, from the file of a full-size CT to the saved and scored label, without the network."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import monai.metrics
import monai.transforms as mt
import torch
from monai.data import MetaTensor

import monai_fgbg as ours

from .cases import Case
from .labels import prediction_of
from .measure import Row, costs
from .postprocessing import scores_for
from .preparation import SPACING, ct_front, write_ct

CLASSES = 14


def image_front() -> list[Any]:
    return [
        mt.LoadImaged("image", ensure_channel_first=True),
        mt.ScaleIntensityRanged("image", -175, 250, 0.0, 1.0, clip=True),
        mt.CropForegroundd("image", "image", allow_smaller=True),
        mt.Orientationd("image", "RAS"),
        mt.Spacingd("image", SPACING),
    ]


def predictor(compose: Any, metrics: Any, folder: str) -> Any:
    """A function of a case and its scores. Our metrics take label maps, and MONAI's distances need one-hot tensors."""
    front = compose(image_front())
    post = compose(
        [
            mt.Invertd("pred", front, "image", nearest_interp=False),
            mt.AsDiscreted("pred", argmax=True),
            mt.KeepLargestConnectedComponentd("pred"),
            mt.SaveImaged("pred", output_dir=folder, output_dtype="uint8", resample=False, print_log=False),
            mt.LoadImaged("label", ensure_channel_first=True),
            *[mt.AsDiscreted(["pred", "label"], to_onehot=CLASSES)] * (metrics is not ours),
        ]
    )
    options = {"num_classes": CLASSES} if metrics is ours else {}

    def predict(files: Case, scores: torch.Tensor) -> list[float]:
        case = post(front(files) | {"pred": MetaTensor(scores)})
        pair, spacing = (case["pred"][None], case["label"][None]), case["label"].pixdim.tolist()
        dice = metrics.DiceMetric(include_background=False, **options)(*pair)
        distance = metrics.HausdorffDistanceMetric(percentile=95, **options)(*pair, spacing=spacing)
        return [float(dice.nanmean()), float(distance.nanmean())]

    return predict


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        files = write_ct(Path(folder))
        label = ours.accelerate(ct_front(-175, 250))(files)["label"][0].numpy().astype("u1")
        scores, found = scores_for(prediction_of(label), CLASSES), {}

        def job(name: str, predict: Any) -> None:
            found[name] = predict(files, scores)

        mine, theirs = predictor(ours.accelerate, ours, folder), predictor(mt.Compose, monai.metrics, folder)
        work = "from the file to the saved and scored label, 14 classes"
        yield from costs(work, partial(job, "ours", mine), "MONAI", partial(job, "MONAI", theirs))
        print(f"The mean Dice and Hausdorff distance are {found['ours']}, and by MONAI {found['MONAI']}.")
