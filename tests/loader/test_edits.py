"""The loader reads the user's random steps again at each pass."""

import monai.transforms as mt
import pytest

import monai_fgbg as ours
from tests.helpers import KEYS, images, loader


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
