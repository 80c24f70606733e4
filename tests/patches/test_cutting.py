import monai.transforms as mt
import numpy as np
import pytest

import monai_fgbg as ours
from tests.helpers import assert_same, small_case


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: image.meta.update(note="new"),
        lambda image: image.meta.update(nested={"list": [np.ones(2)]}),
        lambda image: image.meta["nested"]["list"].append(1),
        lambda image: image.meta["nested"]["list"][0].fill(3),
        lambda image: image.meta["pixdim"].fill(5),
        lambda image: image.affine.mul_(2),
        lambda image: setattr(image, "affine", image.affine * 2),
        lambda image: setattr(image, "affine", image.affine.clone()),
        lambda image: image.applied_operations.clear(),
        lambda image: image.applied_operations[0]["extra_info"].update(axes=1),
    ],
)
def test_an_edit_of_the_source_shows_in_the_next_patch(edit):
    """What is worked out about the metadata of a source is kept between calls."""
    image = mt.Flip(0)(small_case()["image"])
    image.meta |= {"pixdim": np.ones(8), "nested": {"list": [np.zeros(2)]}}
    crop = ours.CropByROI([1, 2, 5, 6])
    crop(image)
    edit(image)
    assert_same(crop(image), crop(image.clone()))
