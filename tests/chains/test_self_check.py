"""An op stands in only for a step that still does what the op says."""

import copy

import monai.transforms as mt
import pytest

import monai_fgbg as ours
from tests.helpers import KEYS, assert_close, one_warning, two_channel_case, unfolded


def draws_once_more(call):
    def patched(self, *arguments, **options):
        self.R.rand()
        return call(self, *arguments, **options)

    return patched


def changes(part):
    def patch(call):
        def patched(self, *arguments, **options):
            result = call(self, *arguments, **options)
            part(result["image"])
            return result

        return patched

    return patch


@pytest.mark.parametrize(
    ("patch", "phrase"),
    [
        (draws_once_more, "other draws"),
        (changes(lambda image: image.add_(1)), "other values"),
        (changes(lambda image: image.affine[0].mul_(2)), "another affine"),
        (changes(lambda image: image.applied_operations[-1].update(new=1)), "another trace"),
    ],
)
@pytest.mark.parametrize("kind", [mt.RandFlipd, mt.RandZoomd])
def test_a_changed_step_runs_as_it_is(kind, patch, phrase, monkeypatch):
    monkeypatch.setattr(kind, "__call__", patch(kind.__call__))
    chain = mt.Compose([mt.RandSpatialCropd("image", 8), kind("image", 0.5), mt.RandShiftIntensityd("image", 1)])
    with one_warning(f"{kind.__name__} runs as it is", phrase):
        fast = ours.accelerate(chain)
    assert len(unfolded(fast)) == 1
    case = two_channel_case((12, 12, 12))
    for _ in range(4):
        assert_close(fast(case), chain(copy.deepcopy(case)))


def test_a_changed_cropper_is_not_replaced(monkeypatch):
    monkeypatch.setattr(mt.RandCropByPosNegLabel, "randomize", draws_once_more(mt.RandCropByPosNegLabel.randomize))
    chain, case = mt.Compose([mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=16)]), two_channel_case((12, 12))
    with one_warning("RandCropByPosNegLabeld runs as it is"):
        fast = ours.accelerate(chain)
    assert_close(fast(case), chain(case))
