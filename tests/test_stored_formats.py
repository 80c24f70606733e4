"""What an earlier release stored must keep opening."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from monai.transforms import Flipd
from numpy.lib.stride_tricks import sliding_window_view

import monai_fgbg as ours
from monai_fgbg.cache.entry_reader import open_entry
from tests.fixtures.write_fixtures import SHAPE, file_header, source_case
from tests.helpers import KEYS, assert_same

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_whole(path):
    case = source_case()
    label = case["label"].numpy()[0]
    if path.suffix == ".pt":
        stored = torch.load(path, weights_only=True)
    else:
        stored = open_entry(str(path)).sample(["label"], [], keep_volumes=True)
        assert_same([stored["image"], stored["label"].load()], [case[key] for key in KEYS])
        if path.parent.name != "format1":
            assert_same(stored["header"], file_header())
            open_entry(str(path)).require_intact()
        if path.parent.name not in ("format1", "format2") and sys.version_info >= (3, 11):
            zarr.create_array("memory://slide.zarr", data=case["image"].numpy(), chunks=(1, *SHAPE), overwrite=True)
            assert_same(stored["slide"].load(), case["image"])

    full = np.argwhere(sliding_window_view(label > 0, (3, 3, 3)).all(axis=(3, 4, 5))) + 1
    expected = {
        "fg": np.flatnonzero(label),
        "dense_fg": np.flatnonzero(label),
        "content": np.ravel_multi_index(full.T, SHAPE),
        "coarse": np.flatnonzero(np.kron(label[::4, ::4, ::5], np.ones((4, 4, 5)))),
        "regions": np.concatenate([np.flatnonzero(label == value) for value in (1, 2)]),
    }
    assert {name: stored[name][:].tolist() for name in expected} == {
        name: flat.tolist() for name, flat in expected.items()
    }
    assert [list(index) for index in stored["classes"]] == [
        np.flatnonzero(label == value).tolist() for value in range(4)
    ]
    assert stored["regions"].region_ids.tolist() == [1, 2]
    assert_same(stored["volume"].load(), case["label"][:, :2])

    def crop(sample, key):
        indices = {"fg": stored[key], "bg": stored["classes"][0]}
        return ours.RandCropByPosNegLabeld(KEYS, "label", 4, fg_indices_key="fg", bg_indices_key="bg")(sample | indices)

    with pytest.raises(ValueError, match="stale"):
        crop(Flipd(KEYS, 0)(case), "fg")
    with pytest.raises(ValueError, match=r"size \(3, 3, 3\)"):
        crop(case, "content")


def test_an_entry_is_found_under_the_name_it_was_given(tmp_path):
    shutil.copy(FIXTURES / "format1/raw.fgbg", tmp_path / "c0b2851b4199ff404efef1631402250e.fgbg")
    dataset = ours.PatchCacheDataset([{"case": 1}], ours.FgBgToIndicesd("label", compact=True), tmp_path, check="none")
    assert_same(dataset[0]["image"], source_case()["image"])
