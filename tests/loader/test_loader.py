import gc
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import monai.data as md
import monai.transforms as mt
import numpy as np
import psutil
import pytest
import torch
from monai.data import MetaTensor
from monai.utils import set_determinism

import monai_fgbg as ours
from monai_fgbg.cache import array_digest
from monai_fgbg.cache.entry_reader import Entry
from monai_fgbg.loader import memory
from tests.helpers import (
    CASES,
    KEYS,
    ROOT,
    assert_distributed,
    assert_same,
    blobs,
    entries,
    ids,
    images,
    light_chain,
    loader,
    one_warning,
    preprocessing,
    warnings_are,
    write_cases,
)


class Jitter(mt.Randomizable, mt.Transform):
    """A user's step with a generator of its own, and with another step inside that it does not seed."""

    def __init__(self):
        self.inner = mt.RandShiftIntensity(1, prob=1)

    def set_random_state(self, seed=None, state=None):
        self.generator = np.random.default_rng(seed)
        return self

    def __call__(self, sample):
        return {**sample, "image": self.inner(sample["image"]) + self.generator.random()}


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("monai_fgbg loader")]


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize(
    "tail",
    [
        [],
        [mt.GaussianSmoothd("image", 1)],
        [mt.GaussianSharpend("image"), mt.Flipd("label")],
        [mt.CastToTyped("label", "i2")],
    ],
)
def test_batches_are_those_of_monai(tmp_path, tail, tracked):
    """With one voxel of foreground and probabilities of one, no seed matters."""
    cases = [{**case, "label": case["label"] * 0, "name": "a"} for case in CASES[:3]]
    for number, case in enumerate(cases):
        case["label"][0, 3 + number, 9, 4] = 1
    steps = [mt.RandCropByPosNegLabeld(KEYS, "label", 6, neg=0, num_samples=2), mt.RandFlipd(KEYS, 1, 1), *tail]
    md.set_track_meta(tracked)
    expected = list(md.DataLoader(md.Dataset(cases, steps), batch_size=2))
    for options in ({}, {"cache_dir": tmp_path}):
        mine = loader(cases, steps, shuffle=False, **options)
        assert len(mine) == 2
        assert_same([md.decollate_batch(batch) for batch in mine], [md.decollate_batch(batch) for batch in expected])


@pytest.mark.parametrize("steps", [[], [mt.RandSpatialCrop(4), mt.RandFlip()], mt.Compose(light_chain(), lazy=True)])
def test_other_chains(steps):
    cases = CASES if isinstance(steps, mt.Compose) else [case["image"] for case in CASES]
    with warnings_are("ignore"):
        found, expected = (
            next(iter(loader(cases, steps))),
            next(iter(md.DataLoader(md.Dataset(cases, steps), batch_size=2))),
        )
    shapes = [(batch["image"] if isinstance(batch, dict) else batch).shape for batch in (found, expected)]
    assert shapes[0] == shapes[1]


@pytest.mark.slow
def test_threads_and_cache_do_not_change_the_batches(tmp_path):
    def two_epochs(**options):
        steps = [
            *preprocessing(),
            *light_chain(Jitter(), mt.OneOf([mt.RandGaussianNoised("image", 1), mt.Flipd(KEYS)])),
        ]
        steps.insert(5, mt.RandRotated(KEYS, 0.3, prob=0.5, mode=("bilinear", "nearest")))
        own = loader(cases, ours.accelerate(steps, resample_once=True), **options)
        return images(own) + images(own)

    cases = write_cases(tmp_path, 5)
    expected = two_epochs(num_threads=1)
    assert two_epochs(num_threads=4) == two_epochs(cache_dir=tmp_path / "cache") == expected
    assert expected[:3] != expected[3:] and two_epochs(seed=1) != expected


@pytest.mark.parametrize("seed_with", [torch.manual_seed, set_determinism])
def test_without_a_seed_it_follows_torch(seed_with):
    results = []
    for seed in (1, 1, 2):
        seed_with(seed)
        results.append(images(loader(seed=None)))
    set_determinism(None)
    assert results[0] == results[1] != results[2]


def test_order_steps_weights_and_fixed():
    shuffled = loader()
    first, second = ids(shuffled), ids(shuffled)
    assert sorted(first) == sorted(second) == list(range(7)) != first != second
    in_turn = loader(shuffle=False, steps=2)
    assert (len(in_turn), ids(in_turn), ids(in_turn)) == (2, [0, 1, 2, 3], [4, 5, 6, 0])
    assert set(Counter(ids(loader(steps=7))).values()) == {2}
    weights = [0, 1, 1, 2, 0, 0, 4]
    assert_distributed(np.bincount(ids(loader(batch_size=50, steps=6, weights=weights))), weights)
    fixed = loader(fixed=True)
    assert images(fixed) == images(fixed)


@pytest.mark.parametrize("taken", [0, 1, 3, 4])
def test_resuming(taken, monkeypatch):
    whole = loader()
    expected = images(whole) + images(whole) + images(whole)
    first = loader()
    list(first)
    batches = iter(first)
    for _ in range(taken):
        next(batches)
    time.sleep(0.05)  # so that more have been made than handed over
    state = json.loads(json.dumps(first.state_dict()))
    batches.close()

    resumed, made = loader(seed=99, num_threads=1), []
    make = ours.loader.worker.BatchMaker.make
    monkeypatch.setattr(ours.loader.worker.BatchMaker, "make", lambda *task: made.append(task[1]) or make(*task))
    resumed.load_state_dict(state)
    resumed.set_epoch(state["epoch"])
    assert images(resumed) == expected[4 + taken : 12 if taken == 4 else 8]
    assert made[0][1:3] == (state["epoch"], state["position"] + 1)


def test_epochs():
    whole = loader()
    expected = [images(whole) for _ in range(3)]
    own = loader()
    iter(own)  # Lightning makes one that it may never use
    assert images([next(iter(own))]) == expected[0][:1]
    assert images(own) == expected[1]
    own.set_epoch(0)
    assert images(own) == expected[0]
    with pytest.raises(ValueError, match="batch_size was 3 and is 2"):
        own.load_state_dict(own.state_dict() | {"position": 1, "batch_size": 3})
    with pytest.raises(ValueError, match="lacks"):
        own.load_state_dict({})


def rare_cases():
    labels = np.zeros((12, 1, 10, 10), np.float32)
    labels[5, 0, 2:4, 2:4] = 1
    labels[5:9, 0, 7, 7] = 2
    return [{"image": label + 10 * number, "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("crop", "shares"),
    [
        (mt.RandCropByPosNegLabeld(KEYS, "label", 1, num_samples=4), [20, 4, 16]),
        (mt.RandCropByLabelClassesd(KEYS, "label", 1, [1, 2, 1], 3, 4), [1, 2, 1]),
        (ours.RandCropByRegionsd(KEYS, "label", 1, 3, num_samples=4, class_weights={1: 1}), [1, 3, 0]),
    ],
    ids=["pos_neg", "classes", "regions"],
)
@pytest.mark.slow
def test_balance(crop, shares, on_disk, tmp_path):
    with warnings_are("error"):
        batches = list(
            loader(rare_cases(), [crop], 12, steps=12, balance=True, cache_dir=tmp_path if on_disk else None)
        )
    assert {len(batch["label"]) for batch in batches} == {48}
    values, sources = (
        np.concatenate([batch[key].numpy().ravel() for batch in batches]).astype(int) for key in KEYS[::-1]
    )
    counts = np.bincount(values, minlength=3)
    assert_distributed(*(([each[0], each[1] + each[2]] if shares[0] == 20 else each) for each in (counts, shares)))
    assert set(sources[values == 0] // 10) == set(range(12))


def test_balance_says_what_it_needs():
    with pytest.raises(ValueError, match="balance=True needs"):
        loader(CASES, [mt.RandSpatialCropd(KEYS, 4)], balance=True)
    with one_warning("No case has [3]"):
        loader(rare_cases(), [mt.RandCropByLabelClassesd(KEYS, "label", 1, num_classes=4)], balance=True)


def test_a_batch_that_is_held_is_not_overwritten():
    cases = [dict(zip(KEYS, blobs((40, 40, 40))))]
    own = loader(cases, [mt.RandSpatialCropSamplesd(KEYS, 32, 2)], steps=30)
    views, copies = zip(*((batch["image"].numpy()[1], batch["image"].numpy()[1].copy()) for batch in own))
    np.testing.assert_array_equal(views, copies)


def test_steps_that_write_in_place_change_no_case():
    def spoil(sample):
        sample["image"] += 1
        return sample

    for steps in ([spoil, *light_chain()], light_chain(spoil), [mt.RandAffined(KEYS, prob=0), *light_chain(spoil)]):
        with warnings_are("ignore"):
            own = loader(CASES[:2], steps, fixed=True)
        assert_same(*([batch["image"] for batch in own] for _ in range(2)))


@pytest.mark.parametrize("how", ["end", "break", "error", "interrupt", "last batch"])
@pytest.mark.slow
def test_the_threads_stop(how):
    gc.collect()
    own = loader(steps=3 if how in ("end", "last batch") else 10_000, num_threads=3)
    if how == "last batch":  # Lightning and Ignite count batches, and keep the iterator
        batches = iter(own)
        assert len([next(batches) for _ in range(3)]) == 3
    else:
        with pytest.raises(BaseException, match="left"):
            for _ in own:
                assert loader_threads() or how == "end"
                if how == "break":
                    break
                if how != "end":
                    raise {"error": ValueError, "interrupt": KeyboardInterrupt}[how]("left")
            raise ValueError("left")
    assert loader_threads() == []


def test_it_stays_a_few_batches_ahead():
    seen = []
    batches = iter(
        loader(
            CASES, [mt.RandSpatialCropd(KEYS, 4), lambda sample: seen.append(1) or sample], 1, steps=99, num_threads=2
        )
    )
    next(batches)
    time.sleep(0.3)
    assert len(seen) == 3


def test_a_bad_case_names_its_file_and_the_step(tmp_path):
    class Picky(mt.Randomizable, mt.Transform):
        def __call__(self, sample):
            if "image1" in sample["image"].meta["filename_or_obj"]:
                raise ValueError("too odd")
            return sample

    cases = write_cases(tmp_path)
    with pytest.raises(RuntimeError, match="Picky failed on case 1 .*image1.nii.gz.*too odd"):
        list(loader(cases, [*preprocessing(), *light_chain(Picky())]))
    with pytest.raises(RuntimeError, match="RandCropByPosNegLabeld.* failed on case .*nii.gz.*larger than the image"):
        list(loader(cases, [*preprocessing(), mt.RandCropByPosNegLabeld(KEYS, "label", 99)]))
    os.remove(cases[2]["label"])
    for cache_dir in (None, tmp_path / "cache"):
        with pytest.raises(RuntimeError, match="label2.nii.gz.*in LoadImaged"):
            loader(cases, [*preprocessing(), *light_chain()], cache_dir=cache_dir)
    assert loader_threads() == []


def test_a_cache_that_is_pruned_during_training(tmp_path):
    own = loader(cache_dir=tmp_path, steps=20)
    found = []
    for batch in own:
        found += images([batch])
        for entry in entries(tmp_path)[:2]:
            entry.unlink(missing_ok=True)
    assert found == images(loader(steps=20))


@pytest.mark.parametrize(("as_dataset", "kept"), [(True, 5), (False, 9)])
def test_cases_that_do_not_fit_are_prepared_for_each_batch(as_dataset, kept, monkeypatch, tmp_path):
    np.save(tmp_path / "one.npy", np.random.rand(1, 500, 500).astype(np.float32))
    cases = [{"image": str(tmp_path / "one.npy"), "id": at} for at in range(12)]
    steps = [mt.LoadImaged("image"), mt.RandSpatialCropSamplesd("image", 4, 2)]
    expected = images(loader(cases, steps))
    monkeypatch.setattr(memory, "available_bytes", lambda: 10.5e6)
    with one_warning("do not fit", "cache_dir"):
        given = [md.Dataset(cases, steps), None] if as_dataset else [cases, steps]
        own = ours.PatchLoader(*given, 2, shuffle=True, seed=0, progress=False, num_threads=1)
        assert images(own) == expected
    assert (
        f"{kept} cases are in memory" in own.summary() and f"{12 - kept} cases are prepared for each" in own.summary()
    )


@pytest.mark.parametrize(
    ("listed", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/job/step\n0::/", "memory/job", "memory.limit_in_bytes", "total_rss"),
        ("4:memory:/docker/1f2e", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
@pytest.mark.parametrize("system", sorted({sys.platform, "win32"}))
def test_the_limit_of_a_container_is_seen(listed, folder, limit, used, system, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform=system))
    assert memory.available_bytes() <= psutil.virtual_memory().total
    for name, text in {
        "self/cgroup": listed,
        f"{folder}/{limit}": "9000",
        f"{folder}/memory.stat": f"{used} 2000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path), monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available_bytes() == 7000


def test_other_devices_and_the_summary(tmp_path, capsys):
    assert next(iter(loader(device="meta")))["image"].device.type == "meta"

    def dawdle(sample):
        time.sleep(0.01)
        return sample

    own = loader(CASES, light_chain(dawdle), cache_dir=tmp_path, progress=True)
    assert "7/7" in capsys.readouterr().err
    list(own)
    place, waited, longest = re.search(r"(.*cases are.*)[\s\S]*(The caller.*)\n(.*)", own.summary()).groups()
    assert (str(tmp_path) in place, "for 4 batches" in waited, longest.endswith("dawdle")) == (True, True, True)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"steps": 0},
        {"weights": [1]},
        {"weights": [-1] * 7},
        {"num_threads": 0},
        {"seed": -1},
        {"gpu_memory": "a"},
        {"cases": []},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=min(options)):
        loader(**options)


@pytest.mark.slow
def test_memory_stays_flat():
    cases = [dict(zip(KEYS, map(MetaTensor, blobs((40, 40, 40)))))]
    sizes = []
    for number, _ in enumerate(
        loader(cases, [mt.RandSpatialCropd(KEYS, 32), mt.RandFlipd(KEYS, 0.5)], 1, steps=10_000)
    ):
        if number in (1000, 9999):
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 5e6


def test_an_entry_that_is_pruned_while_it_is_opened(tmp_path, monkeypatch):
    own, sample = loader(CASES[:1], cache_dir=tmp_path, num_threads=1), Entry.sample

    def prune_first(entry, *arguments, **options):
        monkeypatch.undo()
        os.remove(entry.path)
        return sample(entry, *arguments, **options)

    monkeypatch.setattr(Entry, "sample", prune_first)
    assert images(own) == images(loader(CASES[:1]))


def test_after_an_error_in_the_first_batch_comes_the_next_epoch():
    def picky(sample):
        if sample["id"] == first:
            raise ValueError("too odd")
        return sample

    whole = loader(batch_size=1, steps=1)
    (first,), second = ids(whole), images(whole)
    own = loader(CASES, [*light_chain(), picky], 1, steps=1)
    with pytest.raises(RuntimeError, match="too odd"):
        list(own)
    assert images(own) == second


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"weights": range(7)}], ids=str)
def test_an_epoch_is_drawn_as_it_goes(options):
    """No memory holds the order of this many steps."""
    endless = loader(steps=10**15, **options)
    assert images(itertools.islice(endless, 5)) == images(loader(steps=5, **options))


def test_a_loader_can_be_pickled_between_epochs():
    own = loader()
    list(own)
    assert images(pickle.loads(pickle.dumps(own))) == images(own)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_batches_are_made():
    lock, held = threading.Lock(), threading.Event()

    def with_a_lock(sample):  # as Numba's compiler has one
        with lock:
            held.set()
            time.sleep(0.1)
        return sample

    batches = iter(loader(CASES, [mt.RandSpatialCropd(KEYS, 4), with_a_lock], 1, steps=99, num_threads=2))
    for _ in range(3):
        next(batches)
        held.clear()
        held.wait(1)
        dataset = md.Dataset(CASES[:1], ours.accelerate([*light_chain(), with_a_lock]))
        assert len(next(iter(md.DataLoader(dataset, num_workers=1, timeout=60)))["image"]) == 2


def test_arrays_are_hashed_once(tmp_path, monkeypatch):
    hashed, digest = [], array_digest.digest
    monkeypatch.setattr(array_digest, "digest", lambda value: hashed.append(type(value)) or digest(value))
    case = dict(zip(KEYS, blobs((20, 20, 20))))
    list(loader([case] * 3, cache_dir=tmp_path, steps=5, num_threads=1))
    assert hashed.count(tuple) == 1  # the others are outlines, which are lists

    dataset = ours.PatchCacheDataset([case, {"image": torch.zeros(1, 99, 99)}], [], tmp_path)
    for item, place in zip(dataset.data, (..., (0, 1, 2))):
        before = dataset[dataset.data[1] is item]["image"].sum()
        item["image"][place] += 1
        assert dataset[dataset.data[1] is item]["image"].sum() > before


@pytest.mark.slow
def test_pruning_without_a_pause(tmp_path):
    own, done = loader(cache_dir=tmp_path, batch_size=7, steps=15, num_threads=2), threading.Event()

    def prune():
        while not done.is_set():
            for entry in entries(tmp_path):
                entry.unlink(missing_ok=True)

    with ThreadPoolExecutor(1) as pool:
        pruning = pool.submit(prune)
        try:
            found = images(own)
        finally:
            done.set()
    assert pruning.result() is None and found == images(loader(batch_size=7, steps=15))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_dropped_loader_gives_its_memory_back():
    script = """
import gc
from tests.helpers import *
def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
def run(size):
    steps = [mt.RandSpatialCropSamplesd(KEYS, size, 2), mt.RandGaussianSmoothd("image", prob=1)]
    return max(resident() for _ in loader([case], steps, steps=8, num_threads=2))
case = two_channel_case((100, 100, 100))
run(8), np.ones(30 << 20, np.uint8)  # glibc now keeps blocks up to that size
before, peak, after, batch = resident(), run(96), resident(), 4 * 3 * 96**3 * 4
assert batch < peak - before < 10 * batch and after - before < batch / 2, (before, peak, after)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_mps_is_used_by_the_caller_alone_and_gets_no_float64(monkeypatch):
    moves, to = [], torch.Tensor.to

    def noting(tensor, *given, **options):
        if given[:1] == (torch.device("mps"),):
            moves.append((threading.current_thread(), tensor.dtype))
            return tensor
        return to(tensor, *given, **options)

    monkeypatch.setattr(torch.Tensor, "to", noting)
    batches = list(loader([case | {"age": 0.5} for case in CASES], device="mps", num_threads=2))
    assert images(batches) == images(loader()) and batches[0]["age"].tolist() == [0.5] * 4
    assert set(moves) == {(threading.current_thread(), dtype) for dtype in (torch.float32, torch.int64)}
