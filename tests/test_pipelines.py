"""The transforms inside MONAI's and torch's datasets, loaders and bundles."""

import importlib
import os
import pkgutil
import sys

import monai.data as md
import monai.transforms as mt
import numpy as np
import psutil
import pytest
import torch
from monai.bundle import ComponentLocator, ConfigParser

import monai_fgbg as ours
from monai_fgbg._core.threads import map_in_threads
from tests.helpers import INDEX_KEYS, KEYS, assert_same, blobs, dress, small_case

CASES = [dict(zip(KEYS, (dress(array, "meta") for array in blobs((16, 17, 9), seed)))) for seed in range(4)]
CROPPERS = {
    "pos_neg": lambda: ours.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=4),
    "classes": lambda: ours.RandCropByLabelClassesd(KEYS, "label", 8, num_classes=2, num_samples=4),
    "regions": lambda: ours.RandCropByRegionsd(KEYS, "label", 8, num_samples=4),
    "weighted": lambda: ours.RandWeightedCropd(KEYS, "image", 8, num_samples=4),
}


def chain(module, **options):
    crop = module.RandCropByPosNegLabeld(KEYS, "label", 5, num_samples=16, **INDEX_KEYS)
    return mt.Compose([module.FgBgToIndicesd("label", image_key="image", **options), crop]).set_random_state(0)


def pixels(samples):
    return [np.asarray(sample["image"]) for sample in samples]


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda steps: md.CacheDataset(CASES, steps, progress=False),
        lambda steps: md.CacheDataset(CASES, steps, progress=False, copy_cache=False, num_workers=2),
        lambda steps: md.SmartCacheDataset(CASES, steps, 0.5, 2, progress=False, shuffle=False),
    ],
)
def test_memory_caches(make, compact):
    mine, theirs = make(chain(ours, compact=compact)), make(chain(mt))
    assert isinstance(mine._cache[0]["label_fg_indices"], ours.VoxelIndex) == compact
    assert_same([mine[0], mine[1], mine[0]], [theirs[0], theirs[1], theirs[0]])


def test_smart_cache_replacement():
    results = []
    for steps in (chain(ours, compact=True), chain(mt)):
        dataset = md.SmartCacheDataset(CASES, steps, 0.5, 2, progress=False, shuffle=False)
        dataset.start()
        dataset.update_cache()
        results.append([dataset[0], dataset[1]])
        dataset.shutdown()
    assert_same(*results)


class Load(mt.Transform):
    calls = 0

    def __call__(self, item):
        Load.calls += 1
        return CASES[item]


@pytest.mark.parametrize(
    ("indexer", "cropper"),
    [
        (ours.FgBgToIndicesd("label", compact=True), ours.RandCropByPosNegLabeld),
        (ours.FgBgToIndicesd("label"), ours.RandCropByPosNegLabeld),
        (mt.FgBgToIndicesd("label"), ours.RandCropByPosNegLabeld),
        (ours.RegionsToIndicesd("label"), ours.RandCropByRegionsd),
        (ours.ClassesToIndicesd("label", num_classes=3, compact=True), ours.RandCropByLabelClassesd),
        (ours.ClassesToIndicesd("label", num_classes=3), ours.RandCropByLabelClassesd),
        (ours.ToVolumed(KEYS), ours.RandCropByPosNegLabeld),
    ],
)
def test_a_persistent_hit_recomputes_nothing(tmp_path, indexer, cropper):
    keys = {"indices_key": "label_cls_indices"} if cropper is ours.RandCropByLabelClassesd else INDEX_KEYS
    keys = {} if isinstance(indexer, ours.ToVolumed) else keys
    steps = mt.Compose([Load(), indexer, cropper(KEYS, "label", 5, num_samples=16, **keys)])
    dataset, results = md.PersistentDataset([0], steps, tmp_path), []
    Load.calls = 0
    for _ in range(3):
        steps.set_random_state(0)
        results.append(pixels(dataset[0]))
    assert Load.calls == 1
    assert_same(results[0], results[2])


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_monai_loader_keeps_monai_stream(context):
    results = []
    for steps, start in ((chain(ours, compact=True), context), (chain(mt), context and "fork")):
        torch.manual_seed(0)
        dataset = md.CacheDataset(CASES, steps, progress=False)
        loader = md.DataLoader(dataset, batch_size=2, num_workers=2 if start else 0, multiprocessing_context=start)
        results.append([md.decollate_batch(batch) for batch in loader])
    assert_same(*results)


@pytest.mark.parametrize("name", CROPPERS)
@pytest.mark.parametrize("composed", [False, True])
@pytest.mark.slow
def test_torch_loader_workers_differ_and_repeat(name, composed):
    class Cases(torch.utils.data.Dataset):
        def __init__(self):
            self.crop = mt.Compose(CROPPERS[name]()) if composed else CROPPERS[name]()

        def __len__(self):
            return 2

        def __getitem__(self, _):
            return tuple(float(sample["image"].sum()) for sample in self.crop(small_case(shape=(64, 64))))

    def two_epochs():
        torch.manual_seed(1)
        loader = torch.utils.data.DataLoader(Cases(), None, num_workers=2, multiprocessing_context="fork")
        return [tuple(sums) for _ in range(2) for sums in loader]

    first = two_epochs()
    assert len(set(first)) == 4
    assert two_epochs() == first


@pytest.mark.parametrize("name", CROPPERS)
@pytest.mark.slow
def test_thread_workers_cut_all_keys_at_one_place(name):
    cases = [small_case(shape=(side, side)) for side in (64, 128)] * 60
    cases = [{"image": case["image"], "label": case["label"], "twin": case["image"]} for case in cases]
    crop = CROPPERS[name]()
    crop.keys = ("image", "label", "twin")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        batches = list(md.ThreadDataLoader(md.Dataset(cases, crop), num_workers=2, use_thread_workers=True))
    finally:
        sys.setswitchinterval(interval)
    assert len(batches) == 120
    assert all(torch.equal(batch["image"], batch["twin"]) and batch["image"].shape[-1] == 8 for batch in batches)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [md.list_data_collate, ours.PatchCollate(), torch.utils.data.default_collate])
def test_indices_left_in_the_sample_collate_and_decollate(workers, collate):
    steps = [
        ours.FgBgToIndicesd("label", compact=True),
        ours.ClassesToIndicesd("label", num_classes=3, compact=True),
        ours.ToVolumed("image"),
        mt.EnsureTyped(["label", "label_fg_indices"]),
    ]
    (batch,) = md.DataLoader(md.Dataset(CASES, steps), batch_size=4, num_workers=workers, collate_fn=collate)
    for sample, case in zip(md.decollate_batch(batch), CASES, strict=True):
        np.testing.assert_array_equal(np.asarray(sample["label_fg_indices"]), np.flatnonzero(case["label"]))
        np.testing.assert_array_equal(np.asarray(sample["label_cls_indices"][2]), np.flatnonzero(case["label"] == 2))
        assert_same(sample["image"].load(), case["image"])


def test_indices_from_workers_hold_no_file_descriptors():
    dataset = md.Dataset([np.eye(8)[None]] * 100, ours.FgBgToIndices(compact=True))
    before = psutil.Process().num_fds()
    kept = list(md.DataLoader(dataset, batch_size=None, num_workers=1, collate_fn=None))
    assert list(kept[99][0]) == list(range(0, 64, 9))
    assert psutil.Process().num_fds() < before + 20


def test_threads_work_after_a_fork():
    assert map_in_threads(abs, range(-9, 0)) == list(range(9, 0, -1))
    label = blobs((160, 200, 200))[1]
    expected = len(ours.map_binary_to_indices(label, compact=True)[0])

    def count(_):
        torch.set_num_threads(2)
        return os.getpid(), len(ours.map_binary_to_indices(label, compact=True)[0])

    ((process, found),) = md.DataLoader(
        md.Dataset([0], count), num_workers=1, timeout=60, batch_size=None, collate_fn=None
    )
    assert (process != os.getpid(), found) == (True, expected)


def test_bundle_config():
    indexer = {"_target_": "monai_fgbg.FgBgToIndicesd", "keys": "label", "image_key": "image", "compact": True}
    crop = {"_target_": "monai_fgbg.RandCropByPosNegLabeld", "keys": KEYS, "label_key": "label", "spatial_size": 5}
    config = {"chain": {"_target_": "Compose", "transforms": [indexer, crop | INDEX_KEYS | {"num_samples": 16}]}}
    parsed = ConfigParser(config).get_parsed_content("chain").set_random_state(0)
    assert isinstance(parsed.transforms[1], ours.RandCropByPosNegLabeld)
    assert_same(parsed(CASES[0]), chain(mt)(CASES[0]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_bundle_finds_each_bare_name_once():
    for module in pkgutil.walk_packages(ours.__path__, "monai_fgbg."):
        if not any(word in module.name for word in ("triton", "__main__")):
            importlib.import_module(module.name)
    locator = ComponentLocator()
    table = locator._find_classes_or_functions(locator._find_module_names())
    shared = [
        name
        for name, own in table.items()
        if name[0].isupper() and {each.split(".")[0] for each in own} >= {"monai", "monai_fgbg"}
    ]
    assert shared == []
    config = {"_target_": "RandCropByPosNegLabeld", "keys": "a", "label_key": "a", "spatial_size": 2}
    assert type(ConfigParser({"crop": config}).get_parsed_content("crop")) is mt.RandCropByPosNegLabeld
    assert locator.get_component_module_name("PatchLoader") == "monai_fgbg.loader.loader"
