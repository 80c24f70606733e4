"""The comparisons and timings of the self-test. MONAI on the CPU gives the right values."""

from __future__ import annotations

import copy
import gc
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import monai.transforms as mt
import numpy as np
import torch
from monai.data import CacheDataset, MetaTensor, list_data_collate

from .._core.compiled import on_plain_torch
from .._core.names import root_cause
from ..compiler.accelerate import accelerate
from ..compiler.fixed_steps import on_trial
from ..compiler.verify import example_difference, whole_trials
from ..loader.devices import on_device
from ..loader.loader import PatchLoader
from ..nnunet.cases import PreprocessedCase
from ..nnunet.patches import Amount
from ..nnunet.spatial import ElasticWarp, Spatial
from ..nnunet.targets import Mirror
from ..ops.registry import KEYS, examples
from .phantom import ct_phantom
from .scans import one_line

Outcome = tuple[str, str | None]  # a check, and how it differs
SHAPES = (13, 11, 10), (15, 12)
DRAWS, TIMED_SHAPE, TIMED_PATCH, SECONDS = 3, (160, 128, 96), 64, 1.0
_MODES = ("bilinear", "nearest")
_TIES = 0.02  # of the voxels of a tiny patch, where two neighbors can be equally near


def _case(shape: tuple[int, ...]) -> dict[str, MetaTensor]:
    random = np.random.default_rng(0)
    arrays = random.normal(size=(2, *shape)), random.integers(0, 3, (1, *shape))
    return {key: MetaTensor(array.astype(np.float32)) for key, array in zip(KEYS, arrays)}


def step_differences(device: torch.device) -> Iterator[Outcome]:
    """For each op, in 2D and 3D: its name, and how it differs from MONAI's step on `device`, if it does."""
    for shape in SHAPES:
        for name, step in examples(len(shape)).items():
            yield f"{name}, {len(shape)}D", _guarded(partial(_step_difference, step, _case(shape), device))


def whole_differences() -> Iterator[Outcome]:
    """For each fixed step and each inverse: how it differs from MONAI's on whole volumes, if it does."""
    for name, chain, kind in whole_trials():
        yield f"{name}, whole", _guarded(partial(example_difference, chain, kind, on_trial))


def _step_difference(step: Callable[[], Any], case: dict[str, MetaTensor], device: torch.device) -> str | None:
    theirs, mine = (mt.Compose([mt.RandSpatialCropd(KEYS, 8), step()]) for _ in range(2))
    theirs, fast = theirs.set_random_state(0), accelerate(mine).set_random_state(0)
    pairs = ((fast(on_device(copy.deepcopy(case), device)), theirs(copy.deepcopy(case))) for _ in range(DRAWS))
    return next(filter(None, (_difference(*pair, device) for pair in pairs)), None)


def loader_differences(device: torch.device) -> Iterator[Outcome]:
    """How a loader's batches differ from MONAI's.

    It seeds steps in its own way, so these trials have no chance in them.
    """
    case = _case(SHAPES[0])
    case["center"] = MetaTensor(torch.zeros(1, *SHAPES[0]))
    case["center"][0, 6, 5, 5] = 1
    steps = [
        mt.RandCropByPosNegLabeld(KEYS, "center", 8, neg=0, num_samples=2),
        mt.RandRotated(KEYS, (0.3, 0.3), prob=1, mode=_MODES),
        mt.RandFlipd(KEYS, 1, 0),
        mt.RandGaussianSmoothd("image", (1, 1), (1, 1), (1, 1), prob=1),
        mt.RandAdjustContrastd("image", 1, (1.5, 1.5), retain_stats=True),
    ]

    def difference(gpu_memory: int | None) -> str | None:
        expected = list_data_collate([mt.Compose(steps)(case) for _ in range(2)])
        loader = PatchLoader([case] * 4, steps, 2, device=device, gpu_memory=gpu_memory, progress=False)
        return next(filter(None, [_difference(batch, expected, device) for batch in loader]), None)

    yield "the loader", _guarded(partial(difference, None))
    if device.type == "cuda":
        yield "the loader, with its cases on the host", _guarded(partial(difference, 0))


def nnunet_differences(device: torch.device) -> Iterator[Outcome]:
    """How the kernels for nnU-Net on `device` differ from plain torch on the host. This needs no nnU-Net."""
    image, label = (value.numpy() for value in _case(SHAPES[0]).values())
    case, random = PreprocessedCase(image, [label.astype(np.int8)], SHAPES[0], {}), np.random.default_rng
    elastic = ElasticWarp(1, Amount(0.1, 0.2), 0, Amount(1, 2), True)
    spatial = Spatial((8, 8, 8), turn_prob=1, angles=Amount(-0.5, 0.5), elastic=elastic)

    def patches(own: torch.device) -> dict[str, torch.Tensor]:
        warps = spatial.draw(random(0), 2)
        paths = spatial.displacements(random(0), warps[1][:1], own)  # the second patch is not deformed
        cut = spatial.cut([case] * 2, np.zeros((2, 3), int), SHAPES[0], warps, paths, own)
        return dict(zip(KEYS, Mirror((0, 1, 2))(cut, random(0))[:2]))

    def difference() -> str | None:
        with on_plain_torch():
            expected = patches(torch.device("cpu"))
        return _difference(patches(device), expected, device)

    yield "the kernels for nnU-Net", _guarded(difference)


def _guarded(difference: Callable[[], str | None]) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the report has what matters of them
            return difference()
    except Exception as error:
        return f"{type(root_cause(error)).__name__}: {one_line(root_cause(error))}"


def _difference(found: Any, expected: Any, device: torch.device) -> str | None:
    for key in KEYS:
        mine, theirs = found[key], expected[key]
        if (mine.shape, mine.dtype, mine.device.type) != (theirs.shape, theirs.dtype, device.type):
            return f"the {key} is {mine.dtype} of {tuple(mine.shape)} on {mine.device}"
        wrong = ~np.isclose(mine.cpu().numpy(), theirs.numpy(), 1e-3, 1e-3)
        if wrong.mean() > _TIES:
            return f"{wrong.mean():.1%} of the {key} has other values"
        if isinstance(theirs, MetaTensor) and not np.allclose(mine.affine, theirs.affine, atol=1e-3):
            return f"the {key} has another affine"
    return None


class Timing(NamedTuple):
    """For a batch: the `milliseconds` of our loader, of its work on the host and of MONAI; and our peak on a GPU."""

    milliseconds: dict[str, float]
    gpu_megabytes: float | None


def timings(device: torch.device) -> Iterator[tuple[str, Timing]]:
    """Time a batch of four patches, by our loader and by MONAI with cached indices and its volumes on `device`."""
    case = dict(zip(KEYS, ct_phantom(TIMED_SHAPE)))
    indices: Any = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    recipes: dict[str, list[Any]] = {
        "flipped": [mt.RandFlipd(KEYS, 0.5, axis) for axis in range(3)],
        "rotated": [mt.RandAffined(KEYS, prob=1, rotate_range=(0.5,) * 3, mode=_MODES)],
        "smoothed, with contrast": [mt.RandGaussianSmoothd("image", prob=1), mt.RandAdjustContrastd("image", 1)],
    }
    for name, later in recipes.items():
        steps = [mt.FgBgToIndicesd("label"), mt.RandCropByPosNegLabeld(KEYS, "label", TIMED_PATCH, 1, 1, 4, **indices)]
        if on_gpu := device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device) if on_gpu else 0
        mine = PatchLoader([case], [*steps, *later], device=device, steps=10**6, progress=False)
        times = {"ours": _milliseconds(mine)}
        peak = (torch.cuda.max_memory_reserved(device) - before) / 1e6 if on_gpu else None
        times["host"] = 1000 * statistics.median(mine._waits.latest_work)
        chain = mt.Compose([steps[0], mt.ToDeviced(KEYS, device), steps[1], *later])
        cached = CacheDataset([case], chain, copy_cache=False, progress=False)
        theirs = (list_data_collate([cached[0]]) for _ in itertools.count())
        yield name, Timing(times | {"MONAI": _milliseconds(theirs)}, peak)
        del mine, cached


def _milliseconds(loader: Iterable[Any]) -> float:
    batches, count = iter(loader), 0
    for _ in range(3):
        next(batches)
    start = time.perf_counter()
    while not count or time.perf_counter() - start < SECONDS:
        batch, count = next(batches), count + 1
    batch["image"].sum().item()  # which waits for the device
    return 1000 * (time.perf_counter() - start) / count
