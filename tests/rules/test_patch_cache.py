"""The rules of our croppers hold for a patch cache whose chain has MONAI's."""

import monai.transforms as mt
import pytest
import torch

import monai_fgbg as ours
from tests.helpers import KEYS

GIVEN = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}


@pytest.mark.parametrize(
    ("rule", "front", "options"),
    [
        ("stale-indices", [mt.FgBgToIndicesd("label"), mt.Flipd(KEYS, 0)], GIVEN),
        ("missing-key", [], {"image_key": "imge"}),
        ("ignored-option", [mt.FgBgToIndicesd("label"), mt.Identityd(KEYS)], GIVEN | {"image_key": "image"}),
    ],
)
def test_monais_cropper_is_refused_at_each_fetch(rule, front, options, tmp_path):
    label = torch.zeros(1, 32, 32, 32)
    label[0, 2:8, 2:8, 2:8] = 1
    case = {"image": torch.linspace(-1, 1, 32).expand_as(label), "label": label}
    steps = [*front, mt.RandCropByPosNegLabeld(KEYS, "label", 8, **options)]
    dataset = ours.PatchCacheDataset([case], steps, tmp_path)
    for _ in range(20):
        with pytest.raises(ValueError, match=rule):
            dataset[0]
    assert ours.PatchCacheDataset([case], steps, tmp_path, allow=rule)[0][0]["label"].shape == (1, 8, 8, 8)
