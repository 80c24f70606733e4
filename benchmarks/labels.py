"""Cleaning up, saving and scoring predicted labels, in CPU time on one thread."""

from __future__ import annotations

import importlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import monai.metrics
import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from torch.nn.functional import interpolate

import monai_fgbg as ours

from .measure import Job, Row, cost_of, race, skipped
from .preparation import write_ct

SPACING = 366 / 512, 366 / 512, 336 / 150


def prediction_of(label: np.ndarray, seed: int = 0) -> np.ndarray:
    """What a good network makes of `label`: borders that are about two voxels off, and islands and a hole per class."""
    random, places = np.random.default_rng(seed), []
    for length, grid in zip(label.shape, np.ogrid[tuple(map(slice, label.shape))]):
        coarse = torch.from_numpy(2 * random.standard_normal((1, 1, 32, 32, 32), "f4"))
        shift = interpolate(coarse, label.shape, mode="trilinear")[0, 0].round().short().numpy()
        places.append((grid.astype("i2") + shift).clip(0, length - 1))
    prediction = label[tuple(places)]
    for value in np.unique(label)[1:]:
        for corner in random.integers(0, np.array(label.shape) - 8, (3, 3)):
            prediction[tuple(slice(at, at + random.integers(2, 8)) for at in corner)] = value
        prediction[tuple(slice(at, at + 2) for at in np.median(np.argwhere(label == value), 0).astype(int))] = 0
    return prediction


def _largest_by_cc3d(cc3d: Any, labels: np.ndarray) -> np.ndarray:
    ids, count = cc3d.connected_components(labels, return_N=True)
    members, classes = ids[filled := labels != 0], np.zeros(count + 1, labels.dtype)
    classes[members] = labels[filled]
    sizes, kept = np.bincount(members), np.zeros(count + 1, bool)
    kept[[np.argmax(sizes * (classes == value)) for value in np.unique(classes)[1:]]] = True
    result = np.zeros_like(labels)
    result[filled] = (classes * kept)[members]
    return result


def _holes_by_fill_voids(fill_voids: Any, labels: np.ndarray) -> np.ndarray:
    """In the box of each class. Its holes are those of ``connectivity=1``."""
    result = labels.copy()
    for value, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            result[box][fill_voids.fill(result[box] == value, in_place=True)] = value
    return result


def _by_mikan(name: str, mikan: Any, prediction: np.ndarray, label: np.ndarray) -> Any:
    return mikan.ArrayEvaluator(label, prediction, SPACING[::-1]).labels([*range(1, label.max() + 1)]).metrics(name)


def _peer(name: str, module: str, work: Callable[..., Any], *arrays: np.ndarray) -> dict[str, Job]:
    try:
        return {name: partial(work, importlib.import_module(module), *arrays)}
    except ImportError as error:
        skipped(name, error)
        return {}


def _rows(mine: Mapping[str, Job], peers: Mapping[str, Job], is_small: bool) -> Iterator[Row]:
    """Each of our jobs, by the name of its work, beside each peer. On large input, a peer runs only once."""
    if is_small:
        for work, job in mine.items():
            yield from race(work, job, *peers.items(), rounds=2)
        return
    others = {name: cost_of(job, time.process_time) for name, job in peers.items()}
    for work, job in mine.items():
        duration, memory = sorted(cost_of(job, time.process_time) for _ in range(3))[1]
        yield from (Row(work, name, theirs, duration) for name, (theirs, _) in others.items())
        yield Row(f"{work}, peak memory", "MONAI", others["MONAI"][1], memory, "MB")


def clean_up_and_save(case: str, batch: np.ndarray, folder: str) -> Iterator[Row]:
    """Both sides get maps of float32, as `AsDiscrete` makes them, and the other peers maps of uint8."""
    samples, is_ct = [MetaTensor(sample[None].astype("f4")) for sample in batch], case == "CT"
    for work, step, peer in [
        ("largest component", mt.KeepLargestConnectedComponent(), "cc3d"),
        ("holes", mt.FillHoles(), "fill_voids"),
        ("small objects", mt.RemoveSmallObjects(), None),
        ("saving", mt.SaveImage(folder, print_log=False), None),
    ]:
        copies = [sample.clone() for sample in samples]  # two of MONAI's steps work in place
        peers: dict[str, Job] = {"MONAI": partial(_each, mt.Compose([step]), copies)}
        if peer and is_ct:
            peers |= _peer(peer, peer, _largest_by_cc3d if peer == "cc3d" else _holes_by_fill_voids, batch[0])
        yield from _rows({f"{work}, {case}": partial(_each, ours.accelerate([step]), samples)}, peers, len(batch) > 1)


def _each(step: Any, samples: list[Any]) -> list[Any]:
    return list(map(step, samples))


def scores(case: str, predictions: np.ndarray, labels: np.ndarray) -> Iterator[Row]:
    """Maps and one-hot tensors are of float32. MONAI's distances need the latter, whose making is not counted."""
    classes = int(max(predictions.max(), labels.max())) + 1
    maps = [torch.from_numpy(batch[:, None]).float() for batch in (predictions, labels)]
    one_hot = [torch.zeros(len(each), classes, *each.shape[2:]).scatter_(1, each.long(), 1) for each in maps]
    metrics: list[tuple[str, str, dict[str, Any], str | None]] = [
        ("Dice", "DiceMetric", {"num_classes": classes}, "dice"),
        ("95% Hausdorff distance", "HausdorffDistanceMetric", {"percentile": 95}, "hd95"),
        ("surface distance", "SurfaceDistanceMetric", {"symmetric": True}, "assd"),
        ("surface Dice", "SurfaceDiceMetric", {"class_thresholds": [2.0] * (classes - 1)}, None),
    ]
    for work, name, options, in_mikan in metrics:
        call = {} if work == "Dice" else {"spacing": SPACING[: labels.ndim - 1]}
        theirs = partial(getattr(monai.metrics, name)(include_background=False, **options), **call)
        mine = partial(getattr(ours, name)(include_background=False, **options | {"num_classes": classes}), **call)
        jobs = {f"{work} from maps, {case}": partial(mine, *maps), f"{work}, one-hot, {case}": partial(mine, *one_hot)}
        mikan = (
            _peer("mikan-rs", "mikan", partial(_by_mikan, in_mikan), predictions[0], labels[0])
            if in_mikan and case == "CT"
            else {}
        )
        if work == "Dice":  # MONAI takes maps too
            for (title, job), pair, peers in zip(jobs.items(), (maps, one_hot), (mikan, {})):
                yield from _rows({title: job}, {"MONAI": partial(theirs, *pair)} | peers, len(labels) > 1)
        else:
            rows = _rows(jobs, {"MONAI": partial(theirs, *one_hot), **mikan}, len(labels) > 1)
            yield from (row for row in rows if row.peer == "MONAI" or "from maps" in row.work)


def cases(folder: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """A name, and a batch of predictions and one of labels. The small ones come first, and load the kernels."""
    image: Any = nibabel.load(write_ct(folder)["label"])
    label, random = np.ascontiguousarray(image.dataobj), np.random.default_rng(0)
    prediction = prediction_of(label)
    fullest = np.count_nonzero(label, (0, 1)).argsort()[-16:]
    pictures = [np.moveaxis(each[::8, ::8, fullest], -1, 0).copy() for each in (prediction, label)]
    yield "16 pictures of 64x64", pictures[0], pictures[1]
    yield "16 masks of 64x64", np.minimum(pictures[0], 1), np.minimum(pictures[1], 1)
    for classes in (2, 14):
        noise = random.integers(0, classes, (2, 1, 96, 96, 96), np.uint8)
        yield f"noise of {classes} classes in 96^3", noise[0], noise[1]
    yield "noise against the CT's organs", random.integers(0, 14, (1, 86, 86, 75), np.uint8), label[None, ::6, ::6, ::2]
    yield "CT", prediction[None], label[None]


def run() -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            for case, predictions, labels in cases(Path(folder)):
                if "against" not in case:
                    yield from clean_up_and_save(case, predictions, folder)
                yield from scores(case, predictions, labels)
    finally:
        torch.set_num_threads(threads)
