"""A chain that is called under `torch.autocast` gives what MONAI gives outside it."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import assert_close, warnings_are

STEPS = {
    "rotation": lambda: mt.RandRotated("image", 0.3, prob=1),
    "spacing": lambda: mt.Spacingd("image", 1.3, dtype=np.float32),
    "affine": lambda: mt.Affined("image", rotate_params=(0.3, 0.1, 0)),
    "sharpening": lambda: mt.RandGaussianSharpend("image", prob=1),
    "not folded": lambda: mt.SavitzkyGolaySmoothd("image", 5, 2),
}


def case():
    return {"image": MetaTensor(torch.rand(1, 30, 28, 20, generator=torch.Generator().manual_seed(0)))}


def crop():
    return mt.RandSpatialCropd("image", 16)


@pytest.fixture
def network():
    """A function that notes in `seen` the dtype that autocast gives a product."""

    def run(image):
        run.seen.append((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
        return image

    run.seen = []
    return run


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("crops", [0, 1])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_its_precision(name, crops):
    steps = [crop()] * crops + [STEPS[name]()]
    with torch.autocast("cpu"), warnings_are("error"):  # a failed comparison with MONAI would warn
        found = ours.accelerate(steps).set_random_state(1)(case())
        assert torch.is_autocast_enabled("cpu")
    assert_close(found, mt.Compose(steps).set_random_state(1)(case()))


def test_an_inverse_keeps_its_precision():
    steps = [mt.Rotated("image", (0.3, 0.1, 0))]
    fast, plain = ours.accelerate(steps), mt.Compose(steps)
    with torch.autocast("cpu"):
        found = fast.inverse(fast(case()))
    assert_close(found, plain.inverse(plain(case())))


def test_the_patch_cache_stores_full_precision(tmp_path):
    steps = [STEPS["spacing"]()]
    dataset = ours.PatchCacheDataset([case()], steps, tmp_path)
    with torch.autocast("cpu"):
        dataset.prepare(progress=False)
    assert_close(dataset[0], mt.Compose(steps)(case()))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("at", range(4))
def test_a_step_of_the_user_keeps_autocast(at, lazy, network):
    steps = [STEPS["spacing"](), crop(), STEPS["rotation"]()]
    steps.insert(at, mt.Lambdad("image", network))
    with torch.autocast("cpu", torch.float16), warnings_are("ignore"):
        found = ours.accelerate(steps, lazy=lazy).set_random_state(1)(case())
    assert network.seen == [torch.float16]
    assert_close(found, mt.Compose(steps, lazy=lazy).set_random_state(1)(case()))


def test_autocast_is_back_after_an_error():
    with torch.autocast("cpu"):
        with pytest.raises(RuntimeError):
            ours.accelerate([STEPS["rotation"]()])({"misspelt": case()["image"]})
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("container", [mt.Compose, mt.RandomOrder])
def test_only_the_users_step_in_a_container_keeps_autocast(container, lazy, network):
    chain = mt.Compose([container([STEPS["rotation"](), mt.Lambdad("image", network)])], lazy=lazy)
    with torch.autocast("cpu", torch.float16), warnings_are("ignore"):
        found = ours.accelerate(chain).set_random_state(1)(case())
    assert network.seen == [torch.float16]
    assert_close(found, chain.set_random_state(1)(case()))


@pytest.mark.parametrize("make", [mt.Compose, ours.accelerate])
def test_a_fetch_from_the_patch_cache(make, network, tmp_path):
    steps = [crop(), mt.RandomOrder([STEPS["rotation"](), mt.Lambdad("image", network)])]
    with torch.autocast("cpu", torch.float16), warnings_are("ignore"):
        found = ours.PatchCacheDataset([case()], make(steps).set_random_state(1), tmp_path)[0]
    assert network.seen == [torch.float16]
    assert_close(found, mt.Compose(steps).set_random_state(1)(case()))
    assert found["image"].applied_operations[-1]["id"] == id(steps[-1])  # else MONAI would not invert it


def test_a_step_of_the_user_keeps_its_traits():
    class Counting(mt.Transform, mt.ThreadUnsafe):
        calls = 0

        def __call__(self, data):
            self.calls += 1
            return data | {"calls": self.calls}

    fast = ours.accelerate([crop(), Counting()])
    with torch.autocast("cpu"):
        assert [fast(case(), threading=True)["calls"] for _ in range(2)] == [1, 1]  # each call gets a copy
