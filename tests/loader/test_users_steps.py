"""Steps of the user's own that are random without saying so, or that work in place."""

import copy
import random
from functools import partial

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from tests.helpers import CASES, KEYS, assert_same, images, light_chain, loader, one_warning, warnings_are

WHOLE = mt.RandSpatialCropd(KEYS, -1)
OWN = np.random.default_rng(0)
SHIFT = mt.RandShiftIntensity(1, prob=1)


class Shift(mt.MapTransform):
    def __init__(self, draw):
        super().__init__("image")
        self.draw = draw

    def __call__(self, data):
        return {**data, "image": data["image"] + self.draw()}


@pytest.fixture(params=["memory", "disk"])
def place(request, tmp_path):
    return {"cache_dir": tmp_path} if request.param == "disk" else {}


@pytest.mark.parametrize(
    ("step", "source"),
    [
        (mt.Lambdad("image", lambda x: x + np.random.rand()), "global generator of NumPy"),
        (mt.Lambdad("image", lambda x: x + torch.rand(())), "global generator of torch"),
        (mt.Compose([mt.Flipd(KEYS), Shift(lambda: random.random())]), "global generator of Python"),
        (mt.Lambdad("image", lambda x: x + OWN.random()), "generator of its own"),
        (mt.Lambdad("image", partial(SHIFT)), "generator of its own"),
    ],
)
def test_a_step_that_draws_is_not_cached(step, source, place):
    with one_warning("whole volumes", source, "after the crop"):
        own = loader(CASES[:1], [mt.ScaleIntensityd("image"), step, WHOLE], steps=3, batch_size=1, **place)
    assert len({batch["image"].min().item() for batch in own}) == 3
    (cached, *_), (line,) = own.summary().splitlines(), [each for each in own.summary().splitlines() if source in each]
    assert cached.split()[:2] == ["ScaleIntensityd", "cached"] and "run as it is" in line


@pytest.mark.parametrize(
    ("before", "advice"),
    [
        ([mt.RandLambdad("image", abs)], "Move it after RandSpatialCropd."),
        ([], "RandSpatialCropd does not crop ['big']"),
    ],
)
def test_the_patch_cache_names_the_cropper_as_the_user_does(before, advice, tmp_path):
    cases = [{"image": CASES[0]["image"], "big": np.zeros((1, 600, 600), np.float32)}]
    with one_warning("Every fetch from the patch cache", advice):
        next(iter(loader(cases, [*before, mt.RandSpatialCropd("image", 4)], cache_dir=tmp_path, num_threads=1)))


def test_a_step_that_cannot_be_folded_on_this_input_follows_the_seed_on_any_thread():
    cases = [{"image": torch.arange(64, dtype=torch.int16).reshape(1, 8, 8)}] * 6
    steps = [mt.RandSpatialCropd("image", -1), mt.RandShiftIntensityd("image", (1, 1000), prob=1)]
    with warnings_are("ignore"):
        one, several, other = (
            images(loader(cases, steps, num_threads=threads, seed=seed)) for threads, seed in [(1, 0), (3, 0), (1, 1)]
        )
    shifts = (torch.tensor(one) - cases[0]["image"]).flatten(2).flatten(0, 1)
    assert one == several != other
    assert (shifts == shifts[:, :1]).all() and len(shifts[:, 0].unique()) == 6


def test_a_generator_that_a_step_makes_is_found_by_its_results():
    fresh = mt.Lambdad("image", lambda x: x + np.random.default_rng().random())
    with one_warning("Lambdad is not cached", "another result each time"):
        assert len({str(batch) for batch in images(loader(CASES[:1], [fresh, WHOLE], 1, steps=3))}) == 3


@pytest.mark.filterwarnings("ignore:Every fetch from the patch cache")
def test_a_step_that_draws_for_only_some_cases_is_not_cached_in_any_run(place):
    step = mt.Lambda(lambda case: case | {"image": case["image"] + (case["id"] == 2 and np.random.rand())})
    for _ in range(2):
        with one_warning("Lambda is not cached", "global generator of NumPy"):
            own = loader(CASES[:4], [step, WHOLE], 1, shuffle=False, **place)
        epochs = [list(map(str, images(own))) for _ in range(3)]
        assert [len(set(outcomes)) for outcomes in zip(*epochs)] == [1, 1, 3, 1]


def test_a_draw_that_no_trial_repeats_leaves_the_step_cached():
    calls = []

    def step(image):
        calls.append(len(calls) == 3 and np.random.rand())  # as if by another thread
        return image

    with warnings_are("error"):
        own = loader(CASES[:3], [mt.Lambdad("image", step), WHOLE], 1, num_threads=1)
        before = len(calls)
        assert len([*own, *own]) == 6 and len(calls) == before and any(calls)


def test_a_fixed_step_of_the_user_stays_cached(place):
    calls, shift = [], mt.Compose([mt.ShiftIntensity(1)])
    with warnings_are("error"):
        own = loader(CASES[:2], [mt.Lambdad("image", lambda x: calls.append(1) or shift(x)), WHOLE], steps=5, **place)
        assert len(list(own)) == 5
    assert len(calls) == 2 + 2  # the trial, and the two cases


@pytest.mark.parametrize("function", [partial(SHIFT), partial(SHIFT.__call__), partial(mt.apply_transform, SHIFT)])
def test_the_seed_reaches_into_a_function(function):
    def run(**options):
        with warnings_are("error"):
            return images(loader(CASES[:1], [WHOLE, mt.Lambdad("image", function)], steps=4, **options))

    assert run(num_threads=1) == run(num_threads=3) != run(seed=1)


@pytest.mark.parametrize(
    "step", [mt.Lambdad("image", lambda x: SHIFT(x)), Shift(OWN.random), Shift(lambda: OWN.random())]
)
def test_where_it_does_not_reach_there_is_a_warning(step):
    with one_warning("seed does not reach", type(step).__name__):
        loader(CASES, [WHOLE, step])


def test_the_advice_for_a_plain_function_works():
    def brighten(sample):
        return {**sample, "image": sample["image"] + 1}

    with one_warning("brighten", "wrap it in Lambda so"):
        expected = images(loader(CASES, [brighten, *light_chain()]))
    with warnings_are("error"):
        np.testing.assert_allclose(images(loader(CASES, [mt.Lambda(brighten), *light_chain()]))[0], expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [np.asarray, torch.as_tensor, md.MetaTensor])
@pytest.mark.parametrize(
    "step",
    [
        mt.NormalizeIntensityd("image", subtrahend=1, divisor=2, nonzero=True),
        mt.Lambdad("image", lambda x: x.__imul__(2)),
        mt.Flipd(KEYS),
    ],
    ids=lambda step: type(step).__name__,
)
def test_the_cases_are_left_as_they_are(tmp_path, wrap, step):
    case = {key: wrap(CASES[0][key].numpy().copy()) for key in KEYS}
    before, steps = copy.deepcopy(case), [step, *light_chain()]
    assert images(loader([case] * 3, steps)) == images(loader([case] * 3, steps, cache_dir=tmp_path))
    ours.accelerate(steps).report(case)
    assert_same(case, before)


def test_arrays_that_no_step_changes_are_not_copied():
    own = loader(CASES[:1], [mt.SpatialPadd(KEYS, 20), *light_chain()])
    stored = own._prepared.open(0, KEYS)[0]["image"]._in_memory()
    assert np.shares_memory(stored, CASES[0]["image"].numpy())


@pytest.mark.parametrize("nested", [False, True])
def test_low_resolution_leaves_track_meta_alone(nested, monkeypatch):
    step = mt.RandSimulateLowResolutiond("image", prob=1, zoom_range=(0.6, 0.6))
    expected = step(copy.deepcopy(CASES[0]))["image"]
    monkeypatch.setattr(mt.spatial.array, "set_track_meta", None, raising=False)  # MONAI 1.5 calls it
    for batch in loader(CASES[:1], [WHOLE, mt.OneOf([step]) if nested else step], 1, steps=6, num_threads=2):
        np.testing.assert_allclose(batch["image"][0], expected, atol=1e-6)
    assert md.get_track_meta()


class WithoutKeys(mt.MapTransform):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, data):
        return {**data, "image": data["image"] + 1}


@pytest.mark.parametrize("attributes", [{}, {"keys": None}, {"keys": "image"}, {"keys": [["image"], "label"]}])
@pytest.mark.parametrize("at", [0, 1])
def test_a_map_transform_that_skips_its_base_s_init(attributes, at, place):
    def with_step(step):
        return [*light_chain()[:at], step, *light_chain()[at:]]

    expected = images(loader(CASES, with_step(mt.Lambdad("image", lambda x: x + 1))))
    assert images(loader(CASES, with_step(WithoutKeys(**attributes)), **place)) == expected


class LikeTorchVision(mt.MapTransform, mt.RandomizableTrait):
    def __call__(self, data):
        return {**data, "image": data["image"] + torch.rand(())}


@pytest.mark.parametrize(
    ("step", "name", "generator"),
    [
        (LikeTorchVision("image"), "LikeTorchVision", "torch"),
        (mt.RandomOrder([mt.RandFlipd(KEYS), LikeTorchVision("image")]), "LikeTorchVision", "torch"),
        (Shift(lambda: np.random.rand()), "Shift", "NumPy"),
    ],
)
def test_fixed_epochs_that_cannot_be_equal(step, name, generator):
    state = torch.get_rng_state()
    with one_warning("fixed=True", f"{name} draws from the global generator of {generator}"):
        loader(CASES, light_chain(step), fixed=True)
    assert torch.get_rng_state().equal(state)
    with warnings_are("error"):
        loader(CASES, light_chain(mt.RandLambdad("image", abs)), fixed=True)
