"""Inputs on which MONAI is silently wrong or unclear."""

import tracemalloc

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import INDEX_KEYS, KEYS, assert_same, assert_same_place, centers_of, small_case, warnings_are
from tests.helpers.croppers import CLASS_KEY, by_class, by_region, named_case, pos_neg, weighted

every_cropper = pytest.mark.parametrize("cropper", [pos_neg, by_class, by_region, weighted])
every_index = pytest.mark.parametrize(
    ("indexer", "cropper"),
    [
        (ours.FgBgToIndicesd("label", compact=True), pos_neg(**INDEX_KEYS)),
        (ours.FgBgToIndicesd("label"), pos_neg(**INDEX_KEYS)),
        (ours.PatchContentToIndicesd("label", 8), pos_neg(**INDEX_KEYS)),
        (ours.ClassesToIndicesd("label", num_classes=2, compact=True), by_class(**CLASS_KEY)),
        (ours.ClassesToIndicesd("label", num_classes=2), by_class(**CLASS_KEY)),
        (ours.RegionsToIndicesd("label"), by_region(**INDEX_KEYS)),
    ],
)


@every_index
@pytest.mark.parametrize(
    "move",
    [mt.Flipd(KEYS, 0), mt.Rotate90d(KEYS), mt.BorderPadd(KEYS, 3), mt.Spacingd(KEYS, (0.7, 0.7), mode="nearest")],
)
def test_stale_indices(indexer, cropper, move):
    with pytest.raises(ValueError, match="'label' of case7.nii are stale"):
        cropper(move(indexer(named_case())))


@every_index
def test_indices_stay_valid_while_the_grid_does(indexer, cropper):
    there_and_back = mt.Compose([mt.Flipd(KEYS, 0), mt.ScaleIntensityd("image"), mt.Flipd(KEYS, 0)])
    assert all(sample["label"].any() for sample in cropper(there_and_back(indexer(small_case()))))


def test_stale_indices_of_a_bare_array():
    indexed = ours.FgBgToIndicesd("label", compact=True)(small_case("numpy"))
    with pytest.raises(ValueError, match="stale"):
        pos_neg(**INDEX_KEYS)(mt.Flipd(KEYS, 1)(indexed))


def test_stale_indices_from_monai():
    indexed = mt.FgBgToIndicesd("label")(mt.Flipd(KEYS, 0)(small_case()))
    with pytest.raises(ValueError, match="stale"):
        pos_neg(**INDEX_KEYS)(mt.Flipd(KEYS, 1)(indexed))


def test_dropped_metadata_is_not_taken_for_a_move():
    indexed = ours.FgBgToIndicesd("label", compact=True)(mt.Flipd(KEYS, 0)(small_case()))
    indexed["label"] = MetaTensor(indexed["label"].as_tensor())
    assert all(sample["label"].any() for sample in pos_neg(**INDEX_KEYS)(indexed))


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (torch.tensor([5000]), "5000, outside the 1024 voxels"),
        (np.array([-1, 4]), "-1, outside"),
        (np.array([[4, 20], [5, 21]]), "output_shape"),
        (torch.tensor([3.5]), "dtype"),
        (torch.tensor([700], dtype=torch.bfloat16), "dtype"),
        (np.ones(1024, bool), "dtype"),
    ],
)
def test_bad_dense_indices(indices, message):
    with pytest.raises(ValueError, match=message):
        pos_neg(**INDEX_KEYS)(small_case() | dict.fromkeys(INDEX_KEYS.values(), indices))
    with pytest.raises(ValueError, match=message):
        by_class(**CLASS_KEY)(small_case() | {"label_cls_indices": [indices, indices]})


@every_cropper
@pytest.mark.parametrize("shape", [(31, 32), (16, 16), (32, 40)])
def test_mismatched_shapes(cropper, shape):
    case = small_case(shape=(40, 32)) | {"image": torch.ones(1, *shape)}
    with pytest.raises(ValueError, match=rf"'image' has spatial shape \({shape[0]}, {shape[1]}\).*'label'.*\(40, 32\)"):
        cropper()(case)


@every_cropper
def test_long_axis(cropper):
    label = torch.zeros(1, 70_000, 2)
    label[0, 60_000] = 1
    assert {int(s["label"].meta["crop_center"][0]) for s in cropper((64, 2))(dict.fromkeys(KEYS, label))} == {60_000}


@every_cropper
def test_no_channel_axis(cropper):
    with pytest.raises(ValueError, match="EnsureChannelFirstd"):
        cropper((8, 8, 8))(dict.fromkeys(KEYS, torch.ones(16, 16, 16)))


def test_one_index_alone():
    with pytest.raises(ValueError, match="both fg_indices_key and bg_indices_key"):
        pos_neg(fg_indices_key="label_fg_indices")
    with pytest.raises(ValueError, match="both fg_indices and bg_indices"):
        ours.RandCropByPosNegLabel(8)(*small_case().values(), fg_indices=[3])


@pytest.mark.parametrize(("cropper", "keys"), [(pos_neg, INDEX_KEYS), (by_class, CLASS_KEY)])
def test_absent_keys_warn_once_and_scan(cropper, keys):
    crop = cropper(**keys)
    with pytest.warns(UserWarning, match=next(iter(keys.values()))):
        assert_same(crop(small_case()), cropper()(small_case()))
    with warnings_are("error"):
        crop(small_case())


def test_the_shape_comes_from_the_input_when_there_is_no_label():
    image, label = small_case().values()
    fg, bg = ours.map_binary_to_indices(label)
    expected = mt.RandCropByPosNegLabel(8, label, num_samples=16).set_random_state(0)(image)
    crop = ours.RandCropByPosNegLabel(8, num_samples=16, fg_indices=fg, bg_indices=bg).set_random_state(0)
    assert_same(crop(image), expected)
    indices = ours.map_classes_to_indices(label, 2)
    expected = mt.RandCropByLabelClasses(8, None, label, 2, 16).set_random_state(0)(image)
    assert_same(ours.RandCropByLabelClasses(8, num_samples=16, indices=indices).set_random_state(0)(image), expected)


@pytest.mark.parametrize(("fill", "counts"), [(0, "foregrounds 0,"), (1, "backgrounds 0 ")])
def test_the_fallback_names_the_case(fill, counts):
    case = named_case()
    case["label"].fill_(fill)
    with pytest.warns(UserWarning, match=f"{counts}.*'label' of case7.nii"):
        assert len(pos_neg()(case)) == 16


def test_blank_case():
    case = {key: value * 0 for key, value in named_case().items()}
    with pytest.raises(ValueError, match="case7.nii.*image_threshold.*on_empty"):
        pos_neg(image_key="image")(case)
    with pytest.raises(ValueError, match=r"case7.nii.*classes \[1\]"):
        by_class()(case)


@every_cropper
def test_patches_share_no_metadata(cropper):
    case = mt.Flipd(KEYS, 0)(small_case())
    case["image"].meta |= {"pixdim": np.ones(8), "nested": {"list": [torch.zeros(1)]}}
    case["notes"] = [np.zeros(2)]
    before = case["image"].clone()
    first, second = cropper()(case)[:2]
    untouched = second["image"].clone()
    first["image"].affine.zero_()
    first["image"].meta["pixdim"][:] = 7
    first["image"].meta["nested"]["list"][0] += 1
    first["image"].applied_operations[0]["extra_info"]["axes"] = "changed"
    first["image"].applied_operations[1]["extra_info"]["extra_info"]["cropped"][0] = -5
    first["notes"][0] += 1
    assert_same(case["image"], before)
    assert_same(second["image"], untouched)
    assert not (second["notes"][0].any() or case["notes"][0].any())


@every_cropper
@pytest.mark.parametrize(
    "options", [{}, {"copy": False}, {"copy": True}, {"pad_mode": "edge"}, {"copy": True, "lazy": True}]
)
def test_only_copies_protect_the_source(cropper, options):
    case = small_case()
    mt.NormalizeIntensityd("image", channel_wise=True)(cropper(**options)(case)[0])
    assert torch.equal(case["image"], small_case()["image"]) == options.get("copy", True)


def test_other_layouts_are_not_copied_whole():
    label = np.asfortranarray(np.ones((2, 128, 128, 64), np.float32))
    crop = ours.RandCropByPosNegLabel(8, num_samples=4, fg_indices=[7], bg_indices=[9], copy=False)
    tracemalloc.start()
    crop(label[:, ::-1])
    patches = crop(label)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < label.nbytes / 20
    assert np.shares_memory(patches[0].numpy(), label)
    tensor = torch.ones(32, 32, 32, 3).permute(3, 0, 1, 2)
    assert crop(tensor)[0].untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()


@every_cropper
def test_lazy_chain_equals_eager(cropper):
    lazy, eager = (
        mt.Compose([mt.Flipd(KEYS, 0), cropper()], lazy=lazy).set_random_state(0)(small_case())
        for lazy in (True, False)
    )
    for found, expected in zip(lazy, eager):
        assert found["label"].any()
        assert torch.equal(found["image"], expected["image"])
        assert_same_place(found["image"], expected["image"])


def test_array_croppers_read_pending_labels_as_they_will_be():
    label = mt.Flip(0, lazy=True)(small_case()["label"])
    for crop in (ours.RandCropByPosNegLabel(8, label, neg=0), ours.RandWeightedCrop(8, 1, label)):
        assert mt.apply_pending(crop(label, lazy=True)[0])[0].any()
        assert crop(label)[0].any()
    assert len(label.pending_operations) == 1


def test_the_affine_of_a_1d_patch_moves():
    patch = ours.RandCropByPosNegLabel(4, neg=0)(*[torch.eye(20)[[11]]] * 2)[0]
    assert patch.affine[0, 3] == 9


@pytest.mark.slow
def test_float32_weights_do_not_saturate():
    centers = centers_of(ours.RandWeightedCrop(1, 400), np.ones((1, 321, 321, 321), np.float32))
    assert 160 < (centers[:, 0] > 160).sum() < 240


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinite"), (-np.inf, "infinite")])
def test_bad_weights_warn_and_draw_as_monai(wrap, value, message):
    weights = small_case("numpy")["label"]
    weights[0, 15, 15] = value
    before = weights.copy()
    with pytest.warns(UserWarning, match=message):
        found = centers_of(ours.RandWeightedCrop((8, 8), 32), wrap(weights))
    np.testing.assert_array_equal(weights, before)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, centers_of(mt.RandWeightedCrop((8, 8), 32), wrap(before)))


@pytest.mark.parametrize(
    "options",
    [
        {"jitter": 1.5},
        {"jitter": float("nan")},
        {"uniform": -1},
        {"on_empty": "skip"},
        {"pad_mode": "wrap"},
        {"pad_mode": ["edge"]},
        {"pad_mode": ["edge", None]},
        {"pad_mode": {"ct": "edge"}},
        {"pad_value": 3},
        {"pad_value": "a", "pad_mode": "constant"},
        {"size": 2.5},
    ],
)
@every_cropper
def test_bad_controls_are_refused_when_built(cropper, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cropper(**options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandCropByPosNegLabel", {"pos": -1}),
        ("RandCropByPosNegLabel", {"pos": 0, "neg": 0}),
        ("RandCropByPosNegLabel", {"neg": float("inf")}),
        ("RandCropByPosNegLabel", {"num_samples": 0}),
        ("RandCropByPosNegLabel", {"image_threshold": None}),
        ("RandCropByPosNegLabel", {"label_channels": []}),
        ("RandCropByPosNegLabel", {"label_channels": [-1]}),
        ("RandCropByPosNegLabel", {"ignore_values": ["a"]}),
        ("RandCropByLabelClasses", {"ratios": [0, 0]}),
        ("RandCropByLabelClasses", {"ratios": [1, -1]}),
        ("RandCropByLabelClasses", {"num_classes": 0}),
        ("RandCropByRegions", {"k_largest": 0}),
        ("RandCropByRegions", {"class_weights": {1: 0}}),
        ("RandCropByRegions", {"connectivity": 26}),
        ("RandCropByRegions", {"connectivity": 1, "connected": False}),
        ("PatchContentToIndices", {"min_fg_fraction": 2}),
        ("FgBgToIndices", {"output_shape": (2, 2), "compact": True}),
    ],
)
def test_bad_arguments_are_refused_when_built(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(ours, name)(8, **options)


@every_cropper
def test_lazy_can_be_switched_on_later(cropper):
    crop = cropper()
    crop.lazy = True
    assert crop.cropper.lazy
    assert [record["lazy_shape"] for record in crop(small_case())[0]["image"].pending_operations] == [(8, 8)]
