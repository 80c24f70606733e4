import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from monai_fgbg.geometry.plan import Box, numbered_plan
from monai_fgbg.patches.cutting import cut
from monai_fgbg.patches.padding import Padding
from tests.helpers import assert_same, small_case

VOXELS = np.arange(2 * 6 * 7, dtype=np.float32).reshape(2, 6, 7)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, ours.Volume])
@pytest.mark.parametrize("start", [(1, 2), (-2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_it_writes_into_a_destination(wrap, start, dtype):
    plan = numbered_plan((6, 7), [Box((0, 0), (3, 4)), Box(start, (3, 4))])
    batch = torch.full((2, 2, 3, 4), -1, dtype=dtype)
    patches = cut(wrap(VOXELS), plan, Padding("edge", 0), out=batch.unbind())
    padded = np.pad(VOXELS, ((0, 0), (5, 5), (5, 5)), "edge")
    np.testing.assert_array_equal(batch, [padded[:, 5 + y : 8 + y, 5 + x : 9 + x] for y, x in ((0, 0), start)])
    assert [patch.data_ptr() for patch in patches] == [row.data_ptr() for row in batch]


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
