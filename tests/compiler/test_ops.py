"""Each op is folded and gives MONAI's seeded result: alone, on either side of a crop, and in random chains."""

import copy
import sys
import warnings

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest

import monai_fgbg as ours
from tests.helpers import (
    INDEX_KEYS,
    KEYS,
    OLD_MONAI,
    assert_close,
    assert_same,
    examples,
    two_channel_case,
    unfolded,
    unless_old_monai,
)

SHAPES = {2: (19, 16), 3: (13, 11, 10)}
NAMES = list(examples(3))


@pytest.fixture(autouse=True)
def no_step_falls_back():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".* runs as it is")
        yield


@pytest.fixture(params=["numba", pytest.param("torch", marks=pytest.mark.slow)])
def kernels(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setitem(sys.modules, "numba", None)


def compare(chain, case, fetches=3, rounding=1e-4, ties=0.005, inverts=False):
    fast = ours.accelerate(chain)
    spared = ("FgBgToIndicesd", *["ToTensord"] * (not md.get_track_meta()))  # neither has an op then
    assert not [line for line in unfolded(fast) if not any(name in line for name in spared)]
    for fetch in range(fetches):
        if inverts:  # which seeds a Compose anew
            fast.set_random_state(fetch), chain.set_random_state(fetch)
        found, expected = fast(case), chain(copy.deepcopy(case))
        assert_close(found, expected, rounding, ties)
        if inverts:
            assert_close(fast.inverse(found), chain.inverse(expected), rounding, ties)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (at % 2)) for at, name in enumerate(NAMES)]
)
@pytest.mark.parametrize(
    ("rank", "place"),
    [
        (3, "after"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, "after"), (2, "before"), (3, "before")]),
    ],
)
def test_beside_a_crop(name, rank, place, kernels):
    step, flip = examples(rank)[name](), mt.RandFlipd(KEYS, 0.5, 1)
    crop = mt.RandSpatialCropd(KEYS, (9, 8, 7)[:rank] if place == "after" else 4)
    steps = [crop, step, flip] if place == "after" else [flip, step, crop]
    compare(mt.Compose(steps).set_random_state(rank), two_channel_case(SHAPES[rank]))


@pytest.mark.parametrize(
    "name",
    [
        *("affine to a size", "elastic", "elastic to a size", "resize"),
        pytest.param("growing rotation", marks=unless_old_monai("misplaces a rotation with align_corners")),
    ],
)
@pytest.mark.parametrize("size", [(9, 8, 1), pytest.param((1, 9), marks=pytest.mark.slow)])
def test_patches_of_one_plane(name, size, kernels):
    chain = mt.Compose([mt.RandSpatialCropd(KEYS, size), examples(len(size))[name]()]).set_random_state(1)
    compare(chain, two_channel_case(SHAPES[len(size)]), fetches=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["meta", "torch"])
def test_without_metadata(name, backend):
    case = two_channel_case(SHAPES[3], backend=backend)
    md.set_track_meta(False)
    compare(mt.Compose([mt.RandSpatialCropd(KEYS, 8), examples(3)[name]()]).set_random_state(0), case)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("tensor", "elastic to a size")])
@pytest.mark.parametrize("rank", SHAPES)
def test_inversion(name, rank):
    steps = [mt.RandSpatialCropd(KEYS, (9, 8, 7)[:rank]), examples(rank)[name](), mt.RandFlipd(KEYS, 0.5, 1)]
    compare(mt.Compose(steps).set_random_state(1), two_channel_case(SHAPES[rank]), inverts=True, ties=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["affine", "rotation", "linear zoom", "elastic", "axis flip", "turns", "noise", "one of"]
)
@pytest.mark.parametrize("by", ["pos/neg", "class"])
def test_before_a_label_crop(name, by):
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 5, num_samples=4, image_key="image")
    if by == "class":
        crop = mt.RandCropByLabelClassesd(KEYS, "label", 5, [1, 2, 3], 3, 4)
    compare(mt.Compose([examples(3)[name](), crop]).set_random_state(0), two_channel_case(SHAPES[3]), fetches=5)


def test_an_elastic_step_that_does_not_fire_lifts_the_same_zeros_over_the_threshold():
    case = two_channel_case(SHAPES[3])
    case["image"] = case["image"][:1].clamp(min=0)
    elastic = mt.Rand3DElasticd(KEYS, (1, 2), (3, 5), prob=0, mode=("bilinear", "nearest"))
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 4, pos=0, num_samples=4, image_key="image")
    compare(mt.Compose([elastic, crop]).set_random_state(0), case, fetches=1)


def test_ties_along_an_axis_that_is_sheared_against_one_of_a_single_voxel():
    warp = mt.RandAffined(KEYS, (27, 1, 8), 1, shear_range=0.1, mode="nearest")
    compare(mt.Compose([warp]).set_random_state(0), two_channel_case((30, 5, 8)))


@pytest.mark.parametrize(
    "steps",
    [
        [mt.AsDiscreted("label", to_onehot=3), mt.RandFlipd(KEYS, 0.5)],
        [mt.CenterSpatialCropd(KEYS, (-1, -1, 1)), mt.SqueezeDimd(KEYS, -1), mt.RandRotate90d(KEYS, 1)],
        [
            mt.CopyItemsd("image", 2, ["a", "b"]),
            mt.RandFlipd("a", 1),
            mt.DeleteItemsd("label"),
            mt.ShiftIntensityd("b", 1),
        ],
        [mt.SelectItemsd("image"), mt.EnsureTyped("image", track_meta=False), mt.RandFlipd("image", 1)],
    ],
)
def test_steps_that_change_keys_or_axes(steps):
    chain = mt.Compose([mt.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=2), *steps]).set_random_state(0)
    compare(chain, two_channel_case(SHAPES[3]), rounding=1e-9, ties=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "?"])
def test_moves_keep_any_dtype_exactly(dtype):
    moves = [examples(3)[name]() for name in ("turns", "center crop", "divisible", "axis flip")]
    chain = mt.Compose([mt.RandSpatialCropd(KEYS, 8), *moves]).set_random_state(0)
    fast, case = ours.accelerate(chain), two_channel_case(SHAPES[3], label_dtype=dtype)
    assert not unfolded(fast)
    assert_same(fast(case), chain(copy.deepcopy(case)))


def random_steps(random, rank):
    def pick(*options):
        return options[random.integers(len(options))]

    size, count = tuple(random.integers(6, 9, rank).tolist()), {"num_samples": int(random.integers(1, 4))}
    pos_neg = mt.RandCropByPosNegLabeld(KEYS, "label", size, image_key=pick(None, "image"), allow_smaller=True, **count)
    by_class = mt.RandCropByLabelClassesd(KEYS, "label", size, [1, 2, 3], 3, allow_smaller=True, **count)
    crop = pick(
        [pos_neg],
        [by_class],
        [mt.OneOf([pos_neg, by_class])],
        [
            mt.FgBgToIndicesd("label"),
            mt.RandCropByPosNegLabeld(KEYS, "label", size, allow_smaller=True, **count, **INDEX_KEYS),
        ],
        [mt.RandWeightedCropd(KEYS, "label", size, **count)],
        [mt.RandSpatialCropd(KEYS, size)],
        [mt.RandSpatialCropSamplesd(KEYS, 6, random_size=True, **count)],
        [ours.RandCropByRegionsd(KEYS, "label", size, keep_center=True, pad_mode=pick("reflect", "constant"), **count)],
    )
    pad = mt.SpatialPadd(
        KEYS, pick(size, 12), pick("symmetric", "end"), pick("constant", "reflect", ["edge", "constant"])
    )
    early = examples(rank)[pick("axis flip", "turns", "shift", "smooth", "rotation", "area zoom")]()
    before = pick([], [pad], [pad], [early, pad], [mt.ScaleIntensityd("image"), pad])
    return before, crop, pick


@pytest.mark.parametrize(
    ("first", "kernels"),
    [
        (0, "numba"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(6, "numba"), (106, "torch"), (206, "numba")]),
    ],
    indirect=["kernels"],
)
def test_random_chains(first, kernels):
    for seed in range(first, first + (100 if first else 6)):
        random, rank = np.random.default_rng(seed), 2 + seed % 2
        shape = tuple(random.integers(9, 14, rank).tolist())
        backend, dtype = ["meta", "meta", "meta", "torch", "numpy"][seed % 5], ["f4", "f4", "i2"][seed % 3]
        md.set_track_meta(seed % 7 > 0)
        before, crop, pick = random_steps(random, rank)
        names = [name for name in NAMES if dtype == "f4" or name != "kept holes"]  # which needs a label of floats
        names = [name for name in names if not (OLD_MONAI and name == "growing rotation")]  # which that misplaces
        after = [examples(rank)[pick(*names)]() for _ in range(random.integers(6))]
        if len(after) > 2 and seed % 4 == 0:
            after[1:3] = [pick(mt.OneOf, mt.SomeOf, mt.RandomOrder, mt.Compose)(after[1:3])]
        chain = mt.Compose([*before, *crop, *after]).set_random_state(seed)
        try:
            compare(chain, two_channel_case(shape, seed, backend, dtype) | {"name": ["a"]}, 2, 1e-3, 0.02)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {[type(step).__name__ for step in chain.transforms]}") from error


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))])
def test_random_lazy_chains(seed):
    """Moves alone are folded. A run of pending steps with a warp in it is left to MONAI, which resamples it once."""
    random = np.random.default_rng(seed)
    names = ["axis flip", "turns", "flip", "shift", "contrast", *["affine", "rotation"] * (seed % 2)]
    steps = [examples(3)[names[at]]() for at in random.integers(len(names), size=4)]
    overrides = {"label": {"mode": "nearest"}} if seed % 2 else None
    chain = mt.Compose([mt.RandSpatialCropd(KEYS, 8), *steps], lazy=True, overrides=overrides).set_random_state(seed)
    fast, case = ours.accelerate(chain), two_channel_case(SHAPES[3], seed)
    assert seed % 2 or not unfolded(fast)
    for _ in range(3):
        assert_close(fast(case), chain(copy.deepcopy(case)), 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::monai_fgbg.FgBgWarning")
@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"), [((61, 47), (0, 1)), *(((23, 30, 27), own) for own in [(0, 1), (1, 2), (2, 0)])]
)
def test_quarter_turns_before_a_label_crop_use_the_cached_indices(shape, axes, by_class, monkeypatch):
    def chain():
        crops = (
            mt.RandCropByPosNegLabeld(KEYS, "label", 5, num_samples=16),
            mt.RandCropByLabelClassesd(KEYS, "label", 5, None, 3, 16),
        )
        return mt.Compose([mt.RandFlipd(KEYS, 0.5, 1), mt.RandRotate90d(KEYS, 0.8, 3, axes), crops[by_class]])

    case = two_channel_case(shape)
    case["label"][0, : shape[0] // 2] = 0  # so that the index has solid runs too
    monkeypatch.setattr("monai_fgbg.runtime.random_crop.voxels_of", None)
    theirs, mine = chain().set_random_state(0), ours.accelerate(chain(), strict=True).set_random_state(0)
    for _ in range(6):
        assert_close(mine(case), theirs(case))
