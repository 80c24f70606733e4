"""Input that would give a wrong result is refused, and a slow path warns once. A correct chain gets neither."""

import warnings
from functools import partial

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import INDEX_KEYS, KEYS, assert_same, one_warning, refused, small_case, warnings_are
from tests.helpers.croppers import CLASS_KEY, by_class, by_region, named_case, pos_neg, weighted

INDEXERS = {
    "FgBgToIndices": {},
    "ClassesToIndices": {"num_classes": 2},
    "RegionsToIndices": {},
    "PatchContentToIndices": {"spatial_size": 4},
    "RegionTable": {},
}
CROPPERS = {
    "pos_neg": pos_neg,
    "classes": by_class,
    "regions": by_region,
    "weighted": weighted,
    "roi": partial(ours.CropByROId, KEYS, [0, 0, 8, 8]),
    "uniform": partial(ours.RandSpatialCropd, KEYS, 8),
    "samples": partial(ours.RandSpatialCropSamplesd, KEYS, 8, 2),
}
CROPPERS |= {name: partial(CROPPERS[name], copy=True) for name in ("roi", "uniform", "samples")}
STEPS = CROPPERS | {
    name: partial(getattr(ours, f"{name}d"), "label", image_key="image", **INDEXERS[name]) for name in INDEXERS
}


def array_call(kind, first, second, **settings):
    return lambda case, **options: kind(**settings, **options)(case[first], case[second])


ARRAY_CALLS = {
    "pos_neg": array_call(ours.RandCropByPosNegLabel, *KEYS, spatial_size=8),
    "classes": array_call(ours.RandCropByLabelClasses, *KEYS, spatial_size=8, num_classes=2),
    "regions": array_call(ours.RandCropByRegions, *KEYS, spatial_size=8),
    "weighted": array_call(ours.RandWeightedCrop, *KEYS, spatial_size=4),
    **{name: array_call(getattr(ours, name), "label", "image", **INDEXERS[name]) for name in INDEXERS},
}


def mirrored_case():
    case = named_case()
    for value in case.values():
        value.affine = torch.diag(torch.tensor([-2.0, 2, 2, 1]))
    return mt.Orientationd("image", "RA", labels=None)(case)


@pytest.mark.parametrize("name", STEPS)
def test_mirrored_affines(name):
    step = STEPS[name]()
    for _ in range(2):
        with refused("misaligned-keys", "affines", "'image'", "'label'", "case7.nii", "Orientationd"):
            step(mirrored_case())
    with warnings_are("error"):
        STEPS[name](allow="misaligned-keys")(mirrored_case())


@pytest.mark.parametrize("name", ARRAY_CALLS)
def test_mirrored_affines_of_arrays(name):
    case = mirrored_case()
    with refused("misaligned-keys"):
        ARRAY_CALLS[name](case)
    ARRAY_CALLS[name](case, allow=["misaligned-keys"])


def test_a_flip_of_one_key_without_a_file():
    with refused("misaligned-keys"):
        pos_neg()(mt.Flipd("image", 0)(small_case()))


@pytest.mark.parametrize(("axis", "size"), [(0, 0.7), (1, 5.0)])
def test_half_a_voxel_counts_along_each_axis(axis, size):
    def shifted(voxels):
        case = named_case()
        for value in case.values():
            value.affine = torch.diag(torch.tensor([0.7, 5, 1, 1]))
        case["label"].affine[axis, -1] = voxels * size
        return case

    with warnings_are("error"):
        pos_neg()(shifted(0.5))
    with refused("misaligned-keys", "0.6 voxels"):
        pos_neg()(shifted(-0.6))


@pytest.mark.parametrize("before", [[], [mt.RandFlipd(KEYS, 1.0, 0)], [mt.SpatialPadd(KEYS, 40)]])
@pytest.mark.parametrize("name", ["pos_neg", "classes", "regions", "weighted"])
def test_the_allow_of_a_folded_cropper(name, before):
    def chain(**options):
        return [*before, CROPPERS[name](**options)]

    with refused("misaligned-keys"):
        ours.accelerate(chain())(mirrored_case())
    scan = {} if name == "weighted" else {"image_key": "image"}
    found, expected = (
        compose(chain(allow="misaligned-keys", **scan)).set_random_state(0)(mirrored_case())
        for compose in (ours.accelerate, mt.Compose)
    )
    assert all(torch.equal(a[key], b[key]) for a, b in zip(found, expected, strict=True) for key in KEYS)


def test_allow_takes_only_names_of_rules():
    with pytest.raises(ValueError, match="'misaligned'.*misaligned-keys"):
        pos_neg(allow="misaligned")


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("other", ["noise", "array", "default", "default flipped"])
def test_noise_and_keys_without_metadata_are_quiet(name, other):
    case = small_case()
    case["label"].affine = torch.diag(torch.tensor([0.7, 0.7, 2, 1]))
    if other == "noise":
        case["image"].affine = case["label"].affine + 1e-5
    elif other == "array":
        case["image"] = case["image"].numpy()
    elif other == "default flipped":
        case = mt.Flipd(KEYS, 0)(case)
    with warnings_are("error"):
        STEPS[name]()(case)


@pytest.mark.parametrize("cropper", [pos_neg, by_class, by_region])
@pytest.mark.parametrize(
    "indexer",
    [
        ours.FgBgToIndicesd("label", "_a", "_b"),
        ours.ClassesToIndicesd("label", "_a", 2, compact=True),
        mt.FgBgToIndicesd("label"),
    ],
)
def test_unused_indices(indexer, cropper):
    crop = cropper()
    with one_warning("does not use", "case7.nii", "fg_indices_key"):
        crop(indexer(named_case())), crop(indexer(named_case()))


def partly_unknown_case():
    case = named_case()
    case["label"][0, 20:] = -1
    case["image"][0, :3] = 0
    return case


@pytest.mark.parametrize("as_volume", [False, True])
@pytest.mark.parametrize("options", [{"ignore_values": [-1]}, {"image_key": "image"}], ids=lambda given: min(given))
@pytest.mark.parametrize(
    ("indexer", "cropper", "keys"),
    [
        (lambda **options: ours.FgBgToIndicesd("label", compact=True, **options), pos_neg, INDEX_KEYS),
        (lambda **options: ours.FgBgToIndicesd("label", **options), pos_neg, INDEX_KEYS),
        (lambda **options: ours.PatchContentToIndicesd("label", 1, **options), None, INDEX_KEYS),
        (lambda **options: ours.ClassesToIndicesd("label", num_classes=2, **options), by_class, CLASS_KEY),
        (lambda **options: ours.RegionsToIndicesd("label", **options), by_region, INDEX_KEYS),
    ],
)
def test_options_that_the_indices_lack(indexer, cropper, keys, options, as_volume):
    case = partly_unknown_case()
    if cropper in (by_class, by_region, None) or "image_key" in options:  # only foreground can hold a -1 unnoticed
        case["label"][0, 20:] = 0
        options = options if "image_key" in options else {"ignore_values": [0]}
    case = ours.ToVolumed(KEYS)(case) if as_volume else case
    cropper = cropper or (lambda **given: pos_neg(1, **given))
    crop = cropper(**keys, **options)
    phrases = min(options), "case7.nii", "indexer"
    is_pinned = cropper is by_class and "image_key" in options  # by MONAI's own tests
    with one_warning(*phrases) if is_pinned else refused("ignored-option", *phrases):
        crop(indexer()(case))
    with warnings_are("ignore"):
        assert_same(
            cropper(**keys, **options, allow="ignored-option")(indexer()(case)), cropper(**keys)(indexer()(case))
        )
        cropper(**keys, **options)(indexer(**options)(case))


def test_other_options_that_the_indices_lack():
    image, label = small_case().values()
    two = torch.cat([label, (label + label.flip(2)).flip(1)])
    fg, bg = mt.FgBgToIndices()(two.numpy())
    with refused("ignored-option", "label_channels"):
        ours.RandCropByPosNegLabel(8, two, fg_indices=fg, bg_indices=bg, label_channels=[0])(image)
    indices = ours.map_classes_to_indices(label, 2)
    with one_warning("max_samples_per_class would have no effect"):
        ours.RandCropByLabelClasses(8, label=label, indices=indices, max_samples_per_class=5)(image)
    either = label + label.flip(1)
    with refused("ignored-option", "connected"):
        ours.RandCropByRegions(8, connected=False)(image, either, None, *ours.RegionsToIndices()(either))


@pytest.mark.parametrize("wrap", [np.asarray, MetaTensor])
@pytest.mark.parametrize("edit", ["entry", "coordinate", "size", "append"])
def test_edits_between_draw_and_cut(edit, wrap):
    def run(module):
        image, weights = (wrap(array) for array in small_case("numpy", (64, 64)).values())
        crop = module.RandWeightedCrop((8, 8), 3).set_random_state(0)
        crop.randomize(weights)
        if edit == "entry":
            crop.centers[0] = [50, 50]
        elif edit == "coordinate":
            crop.centers[1][0] = 40
        elif edit == "append":
            crop.centers.append([1, 62])
        else:
            crop.spatial_size = (20, 5)
        return crop(image, randomize=False)

    assert_same(run(ours), run(mt))


@pytest.mark.parametrize("name", ["RandCropByPosNegLabel", "RandCropByLabelClasses"])
def test_the_size_can_change_after_a_draw_from_a_label(name):
    def run(module):
        image, label = small_case().values()
        crop = getattr(module, name)(8, num_samples=16, **({"num_classes": 2} if "Classes" in name else {}))
        crop.set_random_state(0).randomize(label)
        crop.spatial_size = (20, 5)
        return crop(image, randomize=False)

    assert_same(run(ours), run(mt))


def test_a_dictionary_subclass_can_choose_the_centers():
    def run(module):
        class Fixed(module.RandCropByPosNegLabeld):
            def randomize(self, *inputs):
                super().randomize(*inputs)
                self.cropper.centers = ((9, 9), *self.cropper.centers[1:])

        return Fixed(KEYS, "label", 6, num_samples=3).set_random_state(0)(small_case())

    assert_same(run(ours), run(mt))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, ours.Volume, lambda a: torch.tensor(a).bfloat16()])
def test_weight_at_the_border(wrap):
    weights = np.zeros((1, 100, 100), np.float32)
    weights[0, 48:52, 48:52] = weights[0, :4, 48:52] = 1
    crop = ours.RandWeightedCrop((32, 32), 400).set_random_state(0)
    with one_warning("keep_center", "50%"):
        crop.randomize(wrap(weights)), crop.randomize(wrap(weights))
    assert min(int(center[0]) for center in crop.centers) == 48
    with warnings_are("error"):
        ours.RandWeightedCrop(32, keep_center=True).randomize(wrap(weights))
        ours.RandWeightedCrop(32).randomize(wrap(weights + 1))  # patches from further in cover the border
        ours.RandWeightedCrop(100).randomize(wrap(weights))


@pytest.mark.parametrize("name", [name for name in STEPS if "Region" not in name and name != "regions"])
def test_a_label_blended_by_lazy_resampling(name):
    def chain(**options):
        spacing = mt.Spacingd(KEYS, (0.7, 0.7), mode=("bilinear", "nearest"))
        return mt.Compose([spacing, STEPS[name]()], lazy=True, **options)

    blending = chain()
    for _ in range(6):  # more often than a chain that passes is checked
        with refused("lazy-blending", "overrides", "'label'", "case7.nii"):
            blending(named_case())
    with warnings_are("error"):
        chain(overrides={"label": {"mode": "nearest"}})(named_case())


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("name", ["RandCropByPosNegLabel", "RandCropByRegions"])
def test_an_array_cropper_never_blends_a_pending_label(name, mode):
    label = small_case()["label"]
    pending, eager = mt.Spacing(0.7, mode=mode, lazy=True)(label), mt.Spacing(0.7, mode="nearest")(label)
    found, expected = (
        getattr(ours, name)(8, num_samples=16, copy=True).set_random_state(0)(each, each) for each in (pending, eager)
    )
    assert torch.equal(torch.stack(found), torch.stack(expected))


def test_pending_nearest_is_kept_for_any_input():
    pending = mt.Spacing(0.7, mode="nearest", lazy=True)(small_case()["label"])
    assert ours.CropByROI([0, 0, 40, 40], copy=True)(pending)[0].unique().tolist() == [0, 1]
    assert ours.Volume(pending).load().unique().tolist() == [0, 1]


@pytest.mark.parametrize("cropper", [ours.RandCropByPosNegLabeld, ours.RandCropByRegionsd, ours.RandWeightedCropd])
def test_a_large_key_that_is_not_cropped(cropper):
    crop = cropper("image", "label", 4, num_samples=2)
    with warnings_are("error"):
        small = crop(small_case())
    with one_warning("'label'", "copied for each patch", "DeleteItemsd"):
        large = crop(small_case(shape=(600, 600))) + crop(small_case(shape=(600, 600)))
    with pytest.raises(ValueError, match="'label'.*not cropped: add the key.*delete") as error:
        ours.PatchCollate()([small, large])
    assert "pad_mode" not in str(error.value)


class Warned(torch.utils.data.Dataset):
    def __init__(self, step):
        self.transform = mt.Compose([step]).set_random_state(7)

    def __len__(self):
        return 2

    def __getitem__(self, _):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.transform(small_case())
        return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("name", ["pos_neg", "weighted", "uniform", "samples"])
def test_a_loader_that_does_not_seed_its_workers(name):
    def messages(loader):
        return list(loader(Warned(CROPPERS[name]()), batch_size=None, num_workers=1, collate_fn=None))

    first, second = messages(torch.utils.data.DataLoader)
    assert all(phrase in first for phrase in ("set_random_state", "other random steps repeat", "monai.data.DataLoader"))
    assert [second, *messages(md.DataLoader)] == [""] * 3


def test_threading_repeats_the_draw_as_the_manual_says():
    for module in (ours, mt):
        chain = mt.Compose([module.RandCropByPosNegLabeld(KEYS, "label", 8)])
        assert len({chain(small_case(), threading=True)[0]["image"].meta["crop_center"] for _ in range(5)}) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda _: ours.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=10**9),
        lambda _: ours.RandWeightedCrop(8, 10**9),
        lambda _: ours.RandSpatialCropSamples(8, 10**9),
        lambda _: ours.RandCropByLabelClasses(8, num_classes=10**9),
        lambda _: ours.ClassesToIndicesd("label", num_classes=10**9),
        lambda label: ours.map_classes_to_indices(label, 10**9),
        lambda _: ours.generate_pos_neg_label_crop_centers(2, 10**9, 0.5, (4, 4), [1], [2]),
        lambda _: ours.generate_label_classes_crop_centers(2, 10**9, (4, 4), [[1], [2]]),
        lambda label: ours.RandCropByPosNegLabel(100_000, pad_mode="reflect")(label, label),
        lambda label: ours.RandSpatialCrop(100_000, pad_mode="constant")(label),
        lambda label: ours.CropByROI([0, 0, 0, *[100_000] * 3], pad_mode="edge")(ours.Volume(label)),
    ],
)
def test_limits(use):
    with pytest.raises(ValueError, match=r"past the limit of \d"):
        use(torch.eye(4).expand(1, 4, 4, 4))


@pytest.mark.parametrize(
    "files",
    [
        ("abdomen_ct/image.nii.gz", "abdomen_ct/label.nii.gz"),
        ("hippocampus/images/hippocampus_001.nii.gz", "hippocampus/labels/hippocampus_001.nii.gz"),
        pytest.param(
            ("ms_lesions/patient19_flair.nii.gz", "ms_lesions/patient19_label.nii.gz"), marks=pytest.mark.slow
        ),
    ],
    ids=lambda files: files[0].partition("/")[0],
)
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.slow
def test_correct_chains_on_real_scans_are_quiet(real_data, files, lazy):
    front = [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.Orientationd(KEYS, "LPS", labels=None),
        mt.Spacingd(KEYS, (2.5, 2.5, 2.5), mode=("bilinear", "nearest")),
    ]
    scan = {"image_key": "image", "ignore_values": [-1]}
    tails = [
        [ours.FgBgToIndicesd("label", compact=True, **scan), pos_neg(**INDEX_KEYS, **scan)],
        [ours.RegionsToIndicesd("label", **scan), by_region(**INDEX_KEYS, **scan)],
        [ours.RandCropByLabelClassesd(KEYS, "label", 8, num_classes=118, warn=False, **scan)],
        [ours.RandWeightedCropd(KEYS, "label", 8, keep_center=True)],
        [ours.RandSpatialCropSamplesd(KEYS, 8, 2)],
    ]
    with warnings_are("error"):
        overrides = {"label": {"mode": "nearest"}}
        case = mt.Compose(front, lazy=lazy, overrides=overrides)(dict(zip(KEYS, (real_data / f for f in files))))
        for tail in tails:
            assert mt.Compose(tail)(case)[0]["image"].shape == (1, 8, 8, 8)
