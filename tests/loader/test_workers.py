"""An accelerated chain under a `DataLoader` with worker processes."""

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from torch.utils import data as td

import monai_fgbg as ours

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::monai_fgbg.FgBgWarning", "ignore:.*fork")]
CASES = [{"image": np.zeros((1, 6, 6), np.float32)}] * 4


def chain():
    steps = [mt.RandSpatialCropd("image", 4), mt.RandShiftIntensityd("image", 9, prob=1)]
    return ours.accelerate(steps).set_random_state(0)


def shifts(dataset, kind, seed):
    """Those of two epochs."""
    torch.manual_seed(seed)
    batches = kind(dataset, num_workers=2, collate_fn=lambda samples: samples[0]["image"].max().item())
    return [*batches, *batches]


@pytest.mark.parametrize(
    "wrap", [lambda fast: fast, lambda fast: mt.Compose([fast]).set_random_state(0)], ids=["alone", "nested"]
)
def test_torch_s_loader_gets_new_draws_in_each_worker_and_epoch(wrap):
    first, again, other = (shifts(md.Dataset(CASES, wrap(chain())), td.DataLoader, seed) for seed in (1, 1, 2))
    assert first == again and len({*first, *other}) == 16


def test_monai_s_loader_still_gives_monai_s_draws():
    plain = mt.Compose([mt.RandSpatialCropd("image", 4), mt.RandShiftIntensityd("image", 9, prob=1)])
    found, expected = (shifts(md.Dataset(CASES, each), md.DataLoader, 1) for each in (chain(), plain))
    assert found == pytest.approx(expected)
