"""`PatchLoader` in the place of a `DataLoader`, on the dataset and with the keywords that a script has already."""

import gc
import random
import warnings
import weakref
from collections.abc import Sequence
from types import SimpleNamespace

import h5py
import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from torch.utils import data as td

import monai_fgbg as ours
from monai_fgbg.loader.prepared import Front
from tests.helpers import (
    CASES,
    INDEX_KEYS,
    KEYS,
    assert_same,
    ids,
    images,
    light_chain,
    loader,
    needs_cuda,
    on_two_ranks,
    one_warning,
    preprocessing,
    warnings_are,
    write_cases,
)

pytestmark = pytest.mark.filterwarnings("error::monai_fgbg.FgBgWarning")


class Counting(mt.Transform):
    """Notes each case that it sees, and what it makes of it."""

    seen, made = [], []

    def __call__(self, case):
        image = case["image"] + 1
        self.seen.append(case["id"]), self.made.append(weakref.ref(image.untyped_storage()))
        return case | {"image": image}


@pytest.fixture
def counting(monkeypatch):
    monkeypatch.setattr("monai_fgbg.loader.storage.ending_before_random_step", lambda chain, *_: chain)  # no trial
    Counting.seen.clear(), Counting.made.clear()
    return Counting()


def ported(dataset, **options):
    return ours.PatchLoader(dataset, **{"batch_size": 2, "seed": 0, "progress": False, "num_threads": 2} | options)


def cached(*arguments, **options):
    return md.CacheDataset(*arguments, progress=False, **options)


DATASETS = {
    "Dataset": lambda cases, chain, _: md.Dataset(cases, chain),
    "CacheDataset": lambda cases, chain, _: cached(cases, chain),
    "half cached": lambda cases, chain, _: cached(cases, chain, cache_rate=0.5),
    "cached at run time": lambda cases, chain, _: cached(cases, chain, runtime_cache=True),
    "cached by hash": lambda cases, chain, _: cached(cases, chain, hash_as_key=True, cache_num=2),
    "accelerated": lambda cases, chain, _: cached(cases, ours.accelerate(chain)),
    "PersistentDataset": lambda cases, chain, folder: md.PersistentDataset(cases, chain, folder),
    "PatchCacheDataset": lambda cases, chain, folder: ours.PatchCacheDataset(cases, chain, folder),
    "Subset": lambda cases, chain, _: td.Subset(cached([cases[0], *cases[::-1]], chain, cache_num=3), [-1, 2, 1]),
    "slice": lambda cases, chain, _: md.Dataset(cases * 2, chain)[3:],
    "nested": lambda cases, chain, _: md.Dataset(cached(cases, chain.transforms[:2]), chain.transforms[2:]),
}
FRONTS = {
    "a pad": lambda: [*preprocessing(), mt.SpatialPadd(KEYS, 21), *light_chain()],
    "an indexer": lambda: [
        *preprocessing(),
        mt.FgBgToIndicesd("label", image_key="image"),
        mt.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=2, **INDEX_KEYS),
    ],
    "nested": lambda: [preprocessing()[0], mt.Compose(preprocessing()[1:]), *light_chain()],
}


@pytest.mark.parametrize("front", [pytest.param(name, marks=[pytest.mark.slow] * (name != "a pad")) for name in FRONTS])
@pytest.mark.parametrize("kind", DATASETS)
def test_a_dataset_gives_the_batches_of_its_cases_and_chain(kind, front, tmp_path):
    cases = write_cases(tmp_path, 3)
    dataset = DATASETS[kind](cases, mt.Compose(FRONTS[front]()), tmp_path / "cache")
    own, expected = ported(dataset, shuffle=True), loader(cases, FRONTS[front]())
    assert_same([*own, *own], [*expected, *expected])
    assert own.dataset is dataset and ("patch cache" in own.summary()) == kind.startswith("P")


@pytest.mark.parametrize("wrap", [mt.Compose, ours.accelerate])
def test_what_a_cache_dataset_holds_is_not_held_again(wrap, counting):
    dataset = cached(CASES, wrap([counting, *light_chain()]))
    own = ported(dataset)
    runs = 1 if wrap is ours.accelerate else 2  # the rules have not seen what a plain Compose has cached
    assert len([*own, *own]) == 8 and len(counting.seen) == runs * len(CASES)
    for at, item in enumerate(dataset._cache):
        theirs = item["image"]._in_memory() if wrap is ours.accelerate else item["image"].numpy()
        assert np.shares_memory(own._prepared.open(at, KEYS)[0]["image"]._in_memory(), theirs)


def test_a_cache_dataset_caches_what_it_does_under_a_data_loader():
    dataset = cached(CASES[:1], [mt.Lambdad("image", lambda x: x + np.random.rand()), mt.RandSpatialCropd(KEYS, -1)])
    assert images(ported(dataset, batch_size=1, steps=3)) == images(md.DataLoader(dataset)) * 3


class OwnGenerator(mt.Transform):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, case):
        return case | {"image": case["image"] + self.generator.random()}


@pytest.mark.parametrize(
    "step",
    [
        OwnGenerator(),
        mt.Lambdad("image", lambda x: x + np.random.default_rng().random()),
        mt.Lambda(lambda case: case | {"image": case["image"] + (case["id"] and np.random.rand())}),
        mt.Lambdad("image", mt.RandShiftIntensity(1, prob=1)),
    ],
    ids=["holds a generator", "makes one", "draws for some cases", "holds a random step"],
)
def test_a_plain_dataset_freezes_no_draw_of_a_user_s_step(step):
    dataset = md.Dataset([CASES[0], *[CASES[1]] * 4], [step, mt.ShiftIntensityd("image", 1), mt.RandFlipd(KEYS)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        own = ported(dataset, batch_size=1)
    assert type(step).__name__ in str(caught[0].message) and "CacheDataset" in str(caught[0].message)
    assert len({batch["image"].max().item() for batch in (*own, *own) if batch["id"]}) == 8
    assert [line.split()[1:3] for line in own.summary().splitlines()[:2]] == [["run", "as"], ["not", "cached"]]


@pytest.mark.parametrize("cache", ["memory", "PersistentDataset inside"])
def test_the_steps_before_a_user_s_step_stay_cached_and_can_be_inverted(cache, tmp_path):
    cases, args = write_cases(tmp_path, 2), SimpleNamespace(scale=1)
    first, second = preprocessing()[:2], [mt.Lambdad("image", lambda x: x * args.scale), *preprocessing()[2:]]
    inner = md.Dataset(cases, first) if cache == "memory" else md.PersistentDataset(cases, first, tmp_path / "cache")
    with one_warning("Lambdad", "CacheDataset"):
        own = ported(md.Dataset(inner, second), batch_size=1)
    chain = mt.Compose([*first, *second])
    for args.scale in (1, 3):
        found = [md.decollate_batch(batch)[0] for batch in own]
        for sample, case in zip(found, cases, strict=True):
            torch.testing.assert_close(sample["image"].as_tensor(), chain(case)["image"].as_tensor())
    assert own.summary().split()[:2] == ["LoadImaged", "cached"]
    if cache == "memory":
        assert chain.inverse(found[0])["image"].shape == (1, 20, 22, 12)


def test_a_function_that_is_given_to_a_step_of_monai():
    args = SimpleNamespace(level=0)
    case = {"image": np.arange(8, dtype=np.float32).reshape(1, 8, 1)}
    ported(md.Dataset([case], mt.CropForegroundd("image", "image", lambda x: x > 2)))  # which reads nothing
    with one_warning("CropForegroundd"):
        own = ported(md.Dataset([case], mt.CropForegroundd("image", "image", lambda x: x > args.level)))
    assert [next(iter(own))["image"].shape[2] for args.level in (0, 4)] == [7, 3]


class Picking(Sequence):
    def __init__(self, cases):
        self.cases, self.random = cases, random.Random(0)

    def __len__(self):
        return 2

    def __getitem__(self, at):
        return self.random.choice(self.cases)


def test_data_that_picks_at_random(tmp_path):
    cases = [case | {"id": at} for at, case in enumerate(write_cases(tmp_path, 4))]
    own, seen = ported(td.Subset(md.Dataset(Picking(cases), preprocessing()[0]), [0] * 6), batch_size=1), set()
    for batch in (*own, *own):
        assert batch["image"].meta["filename_or_obj"] == [cases[batch["id"]]["image"]]
        seen.add(batch["id"].item())
    assert len(seen) > 2


def test_a_dataset_for_testing_gives_its_first_case_at_once_and_keeps_the_cases(tmp_path, monkeypatch):
    prepared, usual = [], Front.__call__
    monkeypatch.setattr(Front, "__call__", lambda front, case: prepared.append(case) or usual(front, case))
    own = ported(md.Dataset(write_cases(tmp_path, 1) * 9, preprocessing()[0]), batch_size=1, num_threads=1)
    batches = iter(own)
    assert not prepared and next(batches) and len(prepared) <= 2
    assert len([*batches, *own]) == 17 and len(prepared) == 9


def test_arrays_that_take_longer_to_check_than_to_prepare_are_not_kept():
    own = ported(md.Dataset([{"image": np.zeros((1, 2000, 2000), np.float32)}], mt.RandSpatialCropd("image", 4)))
    own._prepared._dropped.clear(), own._prepared._held.clear(), own._prepared._checked.clear()  # now that it is warm
    assert len(list(own)) == 1 and "prepared sooner than their arrays are checked" in own.summary()


def test_a_case_that_cannot_be_checked_is_not_kept(tmp_path):
    with h5py.File(tmp_path / "case.h5", "w") as file:
        case = {"image": file.create_dataset("image", data=np.arange(64.0).reshape(8, 8))}
        case["label"] = file.create_dataset("label", data=np.eye(8))
        with one_warning("hold a Dataset", "CacheDataset"):
            own = ported(md.Dataset([case], [ours.ToVolumed(KEYS), mt.RandCropByPosNegLabeld(KEYS, "label", 1, neg=0)]))
        for place in (9, 20):
            case["label"][:] = np.arange(64).reshape(8, 8) == place
            assert next(iter(own))["image"].item() == place


@pytest.mark.slow
def test_the_cache_of_a_dataset_around_another_is_followed(tmp_path):
    inner = md.Dataset(td.random_split(write_cases(tmp_path, 4), [3, 1])[0], preprocessing())
    for dataset, place in [
        (md.Dataset(inner, light_chain()), "3 cases are in memory"),
        (md.PersistentDataset(inner, light_chain(), tmp_path / "cache"), "3 cases are in the patch cache"),
        (cached(inner, light_chain(), cache_rate=0), "3 cases are prepared for each batch"),
    ]:
        assert place in ported(dataset).summary()


class Overriding(md.Dataset):
    def __getitem__(self, at):
        return super().__getitem__(at)


class OfTorch(td.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, at):
        return {"image": md.MetaTensor(torch.rand(1, 4, 4))}


@pytest.mark.parametrize("chain", [None, [], [mt.Flipd("image")]])
@pytest.mark.parametrize(
    "dataset",
    [
        lambda: Overriding(CASES, light_chain()),
        OfTorch,
        lambda: td.Subset(OfTorch(), [0, 1]),
        lambda: md.Dataset(OfTorch(), mt.Flipd("image")),
        lambda: td.ConcatDataset([cached(CASES, light_chain())] * 2),
        lambda: md.SmartCacheDataset(CASES, light_chain(), cache_num=4, progress=False),
    ],
)
def test_a_dataset_that_we_cannot_see_into_is_fetched_anew(dataset, chain):
    with one_warning("cannot see how", "list(dataset)"):
        own = ported(dataset(), chain=chain, shuffle=False)
    assert all(first != second for first, second in zip(images(own), images(own)))


@pytest.mark.parametrize("after", [[], [mt.ShiftIntensityd("image", 1)]])
def test_a_chain_follows_that_of_a_random_dataset(after):
    own, expected = (
        ported(cached(CASES, light_chain()), chain=after, shuffle=True),
        loader(CASES, [*light_chain(), *after]),
    )
    assert images([*own, *own]) == images([*expected, *expected])


def test_a_dataset_without_random_steps_comes_as_from_a_data_loader():
    dataset = cached(CASES, [mt.ScaleIntensityd("image")])
    assert_same(list(ported(dataset)), list(md.DataLoader(dataset, batch_size=2)))
    assert [each for batch in ported(dataset, shuffle=True) for each in batch["id"].tolist()] != list(range(7))


@pytest.mark.parametrize("place", ["memory", "disk"])
@pytest.mark.parametrize(("rate", "kept"), [(0, 0), (0.5, 3), (1, 7)])
def test_cache_rate(rate, kept, place, counting, tmp_path):
    folder = tmp_path if place == "disk" else None
    own = loader(CASES, [counting, *light_chain()], cache_rate=rate, cache_dir=folder, num_threads=2)
    assert sorted(counting.seen) == list(range(kept))
    found = [*own, *own]
    assert sorted(counting.seen) == sorted([*range(7), *range(kept, 7)])
    gc.collect()
    assert sum(storage() is not None for storage in counting.made) == kept * (place == "memory")
    expected = loader(CASES, [counting, *light_chain()])
    assert_same(found, [*expected, *expected])


def test_without_a_cache_the_user_s_arrays_are_still_left_alone():
    case = {"image": torch.ones(1, 4, 4)}
    with warnings_are("ignore"):
        list(loader([case], [mt.RandLambdad("image", lambda x: x.mul_(2))], cache_rate=0))
    assert case["image"].max() == 1


def test_new_cases_and_a_new_chain_of_the_dataset_are_followed():
    dataset = cached(CASES[:2], light_chain())
    own = ported(dataset, shuffle=False)
    assert ids(own) == [0, 1]
    dataset.set_data(CASES[3:])
    assert len(own) == 2 and ids(own) == [3, 4, 5, 6]
    dataset.transform = mt.Compose([mt.RandCropByPosNegLabeld(KEYS, "label", 3)])
    assert {batch["image"].shape[2:] for batch in own} == {(3, 3, 3)}


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_change_to_the_first_steps_is_followed_too(as_dataset, tmp_path):
    shift = mt.ShiftIntensityd("image", 0)
    cases, steps = write_cases(tmp_path, 2), [preprocessing()[0], shift, mt.RandSpatialCropd(KEYS, -1)]
    own = ported(md.Dataset(cases, steps)) if as_dataset else loader(cases, steps, shuffle=False)
    (before,) = own
    shift.shifter.offset = 5
    with one_warning("prepared again"):
        torch.testing.assert_close(next(iter(own))["image"], before["image"] + 5)


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("options", [{}, {"balance": True}, {"cache_dir": "cache"}], ids=str)
def test_a_list_whose_label_is_rewritten(options, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(place):
        np.save("label.npy", np.arange(64, dtype=np.float32).reshape(1, 8, 8) == place)

    write(9), np.save("image.npy", np.arange(64, dtype=np.float32).reshape(1, 8, 8))
    steps = [mt.LoadImaged(KEYS), mt.RandCropByPosNegLabeld(KEYS, "label", 1, neg=0)]
    own = loader([{key: f"{key}.npy" for key in KEYS}], steps, 1, steps=3, num_threads=3, device=device, **options)
    for place in (9, 20, 21):
        write(place)
        assert [(batch["image"].item(), batch["label"].item()) for batch in own] == [(place, 1)] * 3


def test_the_keywords_of_other_loaders():
    dataset = md.Dataset(CASES, light_chain())
    options = {"num_workers": 3, "pin_memory": True, "persistent_workers": True, "prefetch_factor": 4, "repeats": 1}
    own = ours.PatchLoader(dataset=dataset, batch_size=2, shuffle=True, seed=0, progress=False, **options)
    assert images(own) == images(loader()) and "from 3 thread" in own.summary()
    first, same, other = (ported(dataset, seed=None, generator=torch.Generator().manual_seed(n)) for n in (1, 1, 2))
    assert images(first) == images(same) != images(other)


@needs_cuda
@pytest.mark.parametrize("collate_fn", [None, md.list_data_collate])
def test_pin_memory(collate_fn):
    for pins in (False, True):
        batch = next(iter(ported(md.Dataset(CASES, light_chain()), pin_memory=pins, collate_fn=collate_fn)))
        assert batch["image"].as_tensor().is_pinned() == pins


@pytest.mark.parametrize(
    ("arguments", "options", "phrase"),
    [
        ([CASES], {}, "needs a chain"),
        ([md.Dataset(CASES), 2], {}, "write batch_size=2"),
        ([CASES, []], {"dataset": CASES}, "either"),
        ([md.IterableDataset(CASES)], {}, "accelerate"),
        ([CASES, []], {"batch_sampler": [[0]]}, "Pass a sampler"),
        ([CASES, []], {"repeats": 2}, "Pass steps"),
        ([CASES, []], {"num_thread": 2}, "unexpected keyword argument 'num_thread'"),
        ([CASES, []], {"sampler": [0], "shuffle": True}, "Leave out shuffle"),
        ([CASES, []], {"sampler": iter([0])}, "have a length"),
        ([CASES, []], {"sampler": [7]}, "position 7"),
        ([CASES, []], {"cache_rate": 2}, "cache_rate"),
    ],
)
def test_what_is_refused(arguments, options, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        list(ours.PatchLoader(*arguments, progress=False, **options))


@pytest.mark.parametrize("announced", [None, [0, 1, 2], [5, 6, 2]])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_sampler_gives_the_order(announced, drop_last):
    dataset = md.Dataset(CASES, light_chain())
    sampler, twin = (md.DistributedSampler(dataset, False, num_replicas=2, rank=1) for _ in range(2))
    own = ported(dataset, sampler=sampler, drop_last=drop_last)
    for epoch in announced or range(3):
        if announced:
            own.sampler.set_epoch(epoch)
        twin.set_epoch(epoch)
        assert ids(own) == list(twin)[: 2 if drop_last else 3] and len(own) == 2 - drop_last


def test_any_other_sampler_gives_the_order_too():
    sampler, twin = (td.WeightedRandomSampler([1] * 7, 9, generator=torch.Generator().manual_seed(0)) for _ in range(2))
    own = loader(sampler=sampler)
    assert [ids(own), ids(own)] == [list(twin), list(twin)]
    fixed = loader(sampler=sampler, fixed=True)
    assert images(fixed) == images(fixed)


@pytest.mark.slow
def test_on_two_ranks_only_a_dataset_for_training_is_shared_out(tmp_path):
    script = """
from monai.data import CacheDataset, DistributedSampler
training, validation = (CacheDataset(CASES[:4], steps, progress=False) for steps in (light_chain(), [mt.Flipd(KEYS)]))
same = CacheDataset(CASES[:1] * 2, light_chain(), progress=False)
loaders = ours.PatchLoader(training, shuffle=True), ours.PatchLoader(validation)
result = [[batch["id"][0].item() for batch in each] for each in loaders]
result.append(images(ours.PatchLoader(same, seed=0, sampler=DistributedSampler(same))))
"""
    first, second = on_two_ranks(script, tmp_path)
    assert sorted(first[0] + second[0]) == first[1] == second[1] == [0, 1, 2, 3] and first[2] != second[2]
