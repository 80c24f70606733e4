"""`collate_fn`, `drop_last`, `dataset` and `sampler` are what they are in MONAI's loader."""

from collections import OrderedDict, namedtuple

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.apps.detection.transforms.dictionary import RandCropBoxByPosNegLabeld

import monai_fgbg as ours
from monai_fgbg.loader import collate
from tests.helpers import CASES, KEYS, assert_same, ids, images, light_chain, loader, warnings_are, write_cases

Pair = namedtuple("Pair", KEYS)


@pytest.mark.parametrize("collate_fn", [md.utils.no_collation, md.pad_list_data_collate, md.list_data_collate])
@pytest.mark.parametrize("count", [None, 2])
def test_it_gets_what_monai_gives_it(collate_fn, count):
    crop = mt.RandSpatialCropSamplesd(KEYS, -1, count) if count else mt.RandSpatialCropd(KEYS, -1)
    uneven = collate_fn is md.utils.no_collation or (collate_fn is md.pad_list_data_collate and not count)
    cases = [case | {key: case[key][:, uneven * number :] for key in KEYS} for number, case in enumerate(CASES[:3])]
    steps = [crop, mt.RandFlipd(KEYS, 1, 0)]
    own = loader(cases, steps, shuffle=False, collate_fn=collate_fn, num_threads=2)
    assert own.collate_fn is collate_fn
    assert_same(list(own), list(md.DataLoader(md.Dataset(cases, steps), batch_size=2, collate_fn=collate_fn)))


def test_under_balance_each_case_still_gives_one_list():
    cases = [case | {"label": case["label"] * (case["id"] == 0)} for case in CASES[:4]]
    steps = [mt.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=5)]
    (batch,) = loader(cases, steps, 4, balance=True, collate_fn=md.utils.no_collation)
    assert [len(samples) for samples in batch] == [5] * 4
    assert images([md.list_data_collate(batch)]) == images(loader(cases, steps, 4, balance=True))


def test_a_patch_collate_of_the_user_keeps_the_fast_path(monkeypatch):
    copied, copy_into = [], collate._copy_into
    monkeypatch.setattr(collate, "_copy_into", lambda batch, rows: copied.append(batch.dtype) or copy_into(batch, rows))
    mine = list(loader(collate_fn=ours.PatchCollate(dtype={"label": torch.uint8}, list_keys="id")))
    assert set(copied) == {torch.uint8}  # the images were cut straight into their batch
    for batch, expected in zip(mine, loader(), strict=True):
        assert batch["image"].equal(expected["image"]) and batch["id"] == expected["id"].tolist()
        assert_same(batch["label"].as_tensor(), expected["label"].as_tensor().to(torch.uint8))


def test_what_it_returns_goes_to_the_device():
    def nested(cases):
        image = cases[0][0]["image"]
        return OrderedDict(a=[image, "name"], b=(image, {"c": Pair(image, image.as_tensor())}))

    batch = next(iter(loader(collate_fn=nested, device="meta")))
    pair = batch["b"][1]["c"]
    assert [type(each) for each in (batch, batch["a"], batch["b"], pair)] == [OrderedDict, list, tuple, Pair]
    assert {each.device.type for each in (batch["a"][0], batch["b"][0], *pair)} == {"meta"}
    assert (batch["a"][1], pair.image.affine.device.type) == ("name", "cpu")


def test_monai_s_box_cropper():
    case = {"image": torch.rand(1, 30, 30, 30), "box": torch.tensor([[2.0, 2, 2, 5, 5, 5]]), "kind": torch.tensor([1])}
    steps = [RandCropBoxByPosNegLabeld("image", "box", "kind", (8, 8, 8), num_samples=16)]
    with pytest.raises(RuntimeError, match=r"'box'.*collate_fn=PatchCollate\(list_keys=\['box'\]\)"):
        list(loader([case], steps))
    (batch,) = loader([case], steps, collate_fn=ours.PatchCollate(list_keys=["box", "kind"]))
    ((samples,),) = loader([case], steps, collate_fn=md.utils.no_collation)
    assert {len(boxes) for boxes in batch["box"]} == {0, 1}
    assert [boxes.tolist() for boxes in batch["box"]] == [sample["box"].tolist() for sample in samples]


@pytest.mark.parametrize("lacking", [0, 1])
def test_cases_that_lack_a_key(tmp_path, lacking):
    cases = write_cases(tmp_path, 2)
    cases[1 - lacking]["t2"] = 1
    steps = [mt.LoadImaged(KEYS, ensure_channel_first=True), *light_chain()]
    phrase = f"'t2' is in [^,]*image{1 - lacking}.nii.gz.* not in [^,]*image{lacking}.nii.gz.*DeleteItemsd"
    with pytest.raises(RuntimeError, match=phrase):
        list(loader(cases, steps, shuffle=False))
    with pytest.raises(ValueError, match=phrase):
        ours.PatchCollate()(list(map(mt.Compose(steps), cases)))


def test_drop_last():
    own, full = loader(drop_last=True), loader()
    assert (len(own), own.drop_last, full.drop_last) == (3, True, False)
    assert [images(own), images(own)] == [images(full)[:3], images(full)[:3]]
    assert len(loader(drop_last=True, steps=9, batch_size=8)) == 9
    with pytest.raises(ValueError, match="drop_last=True leaves no batch"):
        loader(drop_last=True, batch_size=8)
    with pytest.raises(TypeError, match="collate_fn"):
        loader(collate_fn="pad")


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_dataset(tmp_path, on_disk):
    steps = [mt.ScaleIntensityd("image"), mt.RandSpatialCropd(KEYS, 5, random_center=False)]
    with warnings_are("error"):
        dataset = loader(CASES, steps, cache_dir=tmp_path if on_disk else None).dataset
    assert (len(dataset), dataset.data is CASES, len(list(dataset))) == (7, True, 7)
    np.testing.assert_array_equal(dataset[-2]["image"], md.Dataset(CASES, steps)[-2]["image"])


def test_the_sampler():
    own = loader()
    own.sampler.set_epoch(3)
    assert (len(own.sampler), list(own.sampler)) == (7, ids(own))
    assert own.state_dict()["epoch"] == 4


def test_a_last_step_may_make_tuples():
    steps = [mt.RandFlipd(KEYS, 1), mt.Lambda(lambda sample: (sample["image"], sample["label"]))]
    expected = md.list_data_collate([mt.Compose(steps)(case) for case in CASES[:2]])
    assert_same(next(iter(loader(CASES, steps, shuffle=False))), expected)
