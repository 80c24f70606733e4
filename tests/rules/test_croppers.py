"""The rules of the indexers and croppers: each refuses its fault, and lets what looks like it run."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_fgbg as ours
from tests.helpers import INDEX_KEYS, KEYS, assert_same, blobs, refused, small_case, warnings_are
from tests.helpers.croppers import CLASS_KEY, by_class, by_region, named_case, pos_neg, weighted

MOVES = {
    "flip": mt.Flipd(KEYS, 0),
    "random flip": mt.RandFlipd(KEYS, 1.0, 1),
    "turn": mt.Rotate90d(KEYS),
    "pad": mt.SpatialPadd(KEYS, 40),
    "rotation": mt.Rotated(KEYS, 0.8, mode="nearest"),
    "zoom": mt.Zoomd(KEYS, 0.6, mode="nearest"),
}
SAMPLERS = {
    "pos_neg": (lambda module: module.FgBgToIndicesd("label"), pos_neg, INDEX_KEYS),
    "classes": (lambda module: module.ClassesToIndicesd("label", num_classes=2), by_class, CLASS_KEY),
}
RUNNERS = {
    "accelerate": lambda case, chain, _: ours.accelerate(chain)(case),
    "loader": lambda case, chain, _: next(iter(ours.PatchLoader([case], chain, batch_size=1))),
    "cache": lambda case, chain, folder: ours.PatchCacheDataset([case], chain, folder)[0],
}
every_sampler = pytest.mark.parametrize(("indexer", "cropper", "keys"), SAMPLERS.values(), ids=list(SAMPLERS))
both_chains = pytest.mark.parametrize("compose", [mt.Compose, ours.accelerate])


@every_sampler
@both_chains
@pytest.mark.parametrize("move", MOVES)
def test_numpy_indices_go_stale(indexer, cropper, keys, compose, move):
    indexed = indexer(mt)(small_case("numpy"))
    with refused("stale-indices", "'label'", "before the indexer"):
        compose([MOVES[move], cropper(**keys)])(indexed)
    assert len(compose([MOVES[move], cropper(**keys, allow="stale-indices")])(indexed)) == 16


@every_sampler
@pytest.mark.parametrize("module", [mt, ours])
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_flip_that_leaves_no_trace(indexer, cropper, keys, module, backend):
    indexed, crop = indexer(module)(small_case(backend)), cropper(**keys)
    flipped = indexed | {key: indexed[key][:, list(range(31, -1, -1))] for key in KEYS}
    for _ in range(20):
        with refused("stale-indices"):
            crop(flipped)
    assert all(sample["label"].any() for sample in crop(indexed))


@every_sampler
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_rare_move_after_the_indexer(indexer, cropper, keys, runner, tmp_path):
    rare = mt.RandFlipd(KEYS, 1e-9)
    with refused("stale-indices", "RandFlipd can move 'label'"):
        RUNNERS[runner](small_case(), [indexer(mt), rare, cropper(**keys)], tmp_path)
    for steps in (
        [rare, indexer(mt), cropper(**keys)],
        [indexer(mt), rare, cropper(**keys, allow="stale-indices")],
        [indexer(mt), mt.RandShiftIntensityd("image", 1), cropper(**keys), rare],
    ):
        assert RUNNERS[runner](small_case(), steps, tmp_path)


def test_monais_class_indices_of_a_file_go_stale():
    case = small_case()
    case["label"].meta["original_affine"] = np.eye(4)
    with refused("stale-indices", "class 1"):
        mt.Compose([mt.ClassesToIndicesd("label", num_classes=2), MOVES["flip"], by_class(**CLASS_KEY)])(case)


@every_sampler
def test_indices_of_another_mask_or_of_older_values_run(indexer, cropper, keys):
    indexed = indexer(ours)(small_case("numpy"))
    other = np.zeros_like(indexed["label"])
    other[0, 20:, :9] = 1
    with warnings_are("error"):
        for label in (other, indexed["label"] * 0, indexed["label"] * 2):
            samples = cropper(**keys)(indexed | {"label": label})
            assert_same(samples[-1]["image"], cropper(**keys)(indexed)[-1]["image"])


@both_chains
@pytest.mark.parametrize("cropper", [pos_neg, by_class, by_region])
def test_a_misspelt_image_key(compose, cropper):
    with refused("missing-key", "'imag'", "'image'", "case7.nii"):
        compose([cropper(image_key="imag")])(named_case())
    expected = compose([cropper()]).set_random_state(0)(small_case())
    for way_out in ({"allow": "missing-key"}, {"allow_missing_keys": True}):
        with warnings_are("error"):
            found = compose([cropper(image_key="imag", **way_out)]).set_random_state(0)(small_case())
        assert all(torch.equal(a["image"], b["image"]) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("keys", [("label_fg", "label_bg"), ("label_fg_indices", "label_bg")])
def test_a_misspelt_index_key(keys):
    with refused("missing-key", "'label_"):
        pos_neg(**dict(zip(INDEX_KEYS, keys)))(ours.FgBgToIndicesd("label")(small_case()))


@both_chains
def test_indices_by_content_that_the_cropper_does_not_name(compose):
    with refused("unused-indices", "label_fg_indices", "fg_indices_key"):
        compose([ours.PatchContentToIndicesd("label", 8), pos_neg()])(small_case())


@both_chains
@pytest.mark.parametrize("between", [[], [mt.NormalizeIntensityd("image")], [mt.EnsureTyped(KEYS, track_meta=False)]])
def test_an_image_key_that_the_indexer_has_too(compose, between):
    case = small_case()
    case["image"][0, :3] = 0
    steps = [ours.FgBgToIndicesd("label", image_key="image"), *between, pos_neg(image_key="image", **INDEX_KEYS)]
    with warnings_are("error"):
        assert len(compose(steps)(case)) == 16


@pytest.mark.parametrize("runner", RUNNERS)
@every_sampler
def test_an_ignored_option_in_a_chain_that_we_run(indexer, cropper, keys, runner, tmp_path):
    case = small_case()
    case["image"][0, :3] = 0
    with refused("ignored-option", "image_key"):
        RUNNERS[runner](case, mt.Compose([indexer(ours), cropper(image_key="image", **keys)]), tmp_path)


@pytest.mark.parametrize(
    ("value", "count", "way_out"),
    [(0.5, 3, "nearest"), (0.99998, 2, "rounding"), (3, 3, "ignore_values=[3]"), (4, 3, "ignore_values=[4]")],
)
def test_values_that_are_no_class(value, count, way_out):
    label = blobs((16, 16), classes=count)[1]
    label[0, ::3, 2] = value
    with refused("stray-classes", "'seg'", way_out):
        ours.ClassesToIndicesd("seg", num_classes=count)({"seg": label})
    with warnings_are("error"):
        found = ours.map_classes_to_indices(label, count, allow="stray-classes")
    assert_same(found, mt.utils.map_classes_to_indices(label, count))


def test_a_blended_binary_mask_is_indexed_with_no_warning():
    label = mt.Zoom(1.3, mode="bilinear")(small_case()["label"]).numpy()
    with warnings_are("error"):
        assert_same(ours.map_classes_to_indices(label, 2), mt.utils.map_classes_to_indices(label, 2))


def lazy_chain(keys, modes, **options):
    steps = [mt.Spacingd(keys, (0.7, 0.7), mode=modes), ours.RandSpatialCropd(keys, 8, copy=True)]
    return mt.Compose(steps, lazy=True, **options)


def test_lazy_blending_goes_by_the_values_and_not_by_the_name():
    image, label = small_case().values()
    with refused("lazy-blending", "'truth'"):
        lazy_chain(["image", "truth"], ("bilinear", "nearest"))({"image": image, "truth": label})
    noise = MetaTensor(torch.rand(1, 32, 32, generator=torch.Generator().manual_seed(0)))
    noise[0, :16] = -1  # as clipped air
    with warnings_are("error"):
        for overrides in (None, {"masked": {"mode": "nearest"}}):
            lazy_chain(["masked"], "nearest", overrides=overrides)({"masked": noise.clone()})


@pytest.mark.parametrize("module", [mt, ours])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("runner", RUNNERS)
def test_weights_that_are_not_finite(module, value, runner, tmp_path):
    case = named_case()
    case["label"][0, 16, 16] = value
    chain = mt.Compose([module.RandWeightedCropd(KEYS, "label", (8, 8))])
    with refused("not-finite-weights", "'label'", "case7.nii"):
        RUNNERS[runner](case, chain, tmp_path)


def test_weights_that_are_allowed_or_negative_give_monais_patches():
    for value, options in ((np.nan, {"allow": "not-finite-weights"}), (-2.0, {})):
        case = small_case()
        case["label"][0, 16, 16] = value
        with warnings_are("ignore"):
            expected = mt.Compose([mt.RandWeightedCropd(KEYS, "label", (8, 8), 16)]).set_random_state(0)(case)
        with warnings_are("error"):
            found = ours.accelerate([weighted(**options)]).set_random_state(0)(case)
        assert all(torch.equal(a["image"], b["image"]) for a, b in zip(found, expected, strict=True))


def test_a_soft_mask_is_not_collated_into_integers():
    collate = ours.PatchCollate(dtype={"image": torch.int16, "label": torch.uint8})
    case = {"image": torch.full((1, 8, 8), 300.5), "label": torch.eye(8)[None]}
    assert collate([case])["image"].unique().tolist() == [300]
    with refused(None, "'label'", "0.75", "AsDiscreted"):
        collate([case | {"label": case["label"] * 0.75}])
