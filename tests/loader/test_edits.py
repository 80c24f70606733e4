"""The loader reads the user's random steps again at each pass."""

from types import SimpleNamespace

import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from tests.helpers import KEYS, images, light_chain, loader


def chain_with(prob, size=6):
    return mt.Compose([mt.RandCropByPosNegLabeld(KEYS, "label", size), mt.RandShiftIntensityd("image", 9, prob=prob)])


@pytest.mark.parametrize("wrap", [lambda chain: chain, ours.accelerate])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_schedule_for_prob(wrap, threads):
    chain = chain_with(0)
    scheduled, never, always = (
        loader(steps_of_chain=each, num_threads=threads) for each in (wrap(chain), chain_with(0), chain_with(1))
    )
    assert images(scheduled) == images(never) != images(always)
    chain.transforms[1].prob = 1
    assert images(scheduled) == images(always) != images(never)


def test_a_schedule_for_the_size():
    chain = chain_with(0.5)
    scheduled = loader(steps_of_chain=chain)
    assert {batch["image"].shape[2:] for batch in scheduled} == {(6, 6, 6)}
    chain.transforms[0].cropper.spatial_size = 8
    assert {batch["image"].shape[2:] for batch in scheduled} == {(8, 8, 8)}


class Plain:
    def __init__(self):
        self.offset, self.table, self.settings = 0, {"offset": [0]}, SimpleNamespace(offset=0)
        self.array, self.tensor = np.zeros(100), torch.zeros(100)

    def __call__(self, sample):
        offsets = self.offset, self.table["offset"][0], self.settings.offset, self.array[70], self.tensor[70]
        return sample | {"image": sample["image"] * 0 + float(sum(offsets))}


class OfMonai(Plain, mt.Transform):
    pass


class Random(Plain, mt.Randomizable):
    pass


def levels(batches):
    return {batch["image"].max().item() for batch in batches}


@pytest.mark.parametrize("kind", [Plain, OfMonai, Random])
def test_a_change_to_anything_that_a_step_holds(kind):
    step = kind()
    own = loader(steps_of_chain=[*light_chain()[:1], step], num_threads=2)
    edits = ["offset", "table['offset'][0]", "settings.offset", "array[70]", "tensor[70]"]
    for count, edit in enumerate(edits):
        assert levels(own) == {count}
        exec(f"step.{edit} = 1")
    assert levels(own) == {len(edits)}


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("at", ["after the crop", "in a front that is not kept"])
def test_a_value_that_a_function_reads_from_around_it(threads, at):
    level, crop = 0, light_chain()[0]
    step = mt.Lambdad("image", lambda x: x * 0 + level)
    chain, rate = ([crop, step], 1) if at == "after the crop" else ([step, crop], 0)
    own = loader(steps_of_chain=chain, num_threads=threads, cache_rate=rate)
    for level in range(3):
        assert levels(own) == {level}
