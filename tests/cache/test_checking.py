"""The patch cache never serves what the chain would not produce."""

import functools
import os
import shutil
import sys
import threading
import time
import warnings
from pathlib import Path

import monai.data as md
import monai.transforms as mt
import nibabel
import numpy as np
import pytest

import monai_fgbg as ours
from monai_fgbg.cache.entry_reader import Entry, open_entry
from tests.helpers import (
    AFFINE,
    KEYS,
    assert_same,
    entries,
    indexed_crop,
    one_warning,
    preprocessing,
    raises_inside_compose,
    unless_old_monai,
    warnings_are,
    write_cases,
)

ITEMS = [{"image": np.full((1, 8, 40), number + 1, np.float32)} for number in range(4)]
FORMAT_1 = Path(__file__).parents[1] / "fixtures/format1"


class Scale(mt.Transform):
    """Its factor lies in MONAI, and so stands for the behavior of a library, of which only the result tells."""

    runs = None

    def __call__(self, item):
        if Scale.runs is not None:
            with open(Scale.runs, "a") as file:
                file.write("x")
        factor = mt.factor(item) if callable(mt.factor) else mt.factor
        return {**item, "image": item["image"] * factor}


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """Tells how often the chain has run, in any process, since it was last asked."""
    monkeypatch.setattr(mt, "factor", 2, raising=False)
    monkeypatch.setattr(Scale, "runs", tmp_path / "runs")

    def count():
        Scale.runs.touch()
        found = len(Scale.runs.read_text())
        Scale.runs.unlink()
        return found

    return count


@pytest.fixture
def make(tmp_path):
    return lambda steps=None, items=ITEMS, **options: ours.PatchCacheDataset(
        items, [Scale()] if steps is None else steps, tmp_path / "cache", **options
    )


def values(dataset):
    return [float(dataset[number]["image"].max()) for number in range(len(dataset))]


def test_a_change_that_only_the_result_shows(make):
    assert values(make()) == [2, 4, 6, 8]
    mt.factor = 3
    with one_warning("stale and is built again"):
        assert values(make()) == [3, 6, 9, 12]
    with warnings_are("error"):
        assert make().prepare(progress=False) == 0
    assert len(entries(make().cache_dir)) == 4


def test_a_probe_that_fails_is_an_error(make):
    values(make())
    mt.factor = lambda _: 1 / 0
    with raises_inside_compose(ZeroDivisionError, "division"):
        make()[0]
    with pytest.raises(RuntimeError, match="4 of 4 cases.*division"):
        make().prepare(progress=False)
    assert values(make(check="none")) == [2, 4, 6, 8]


def test_the_check_costs_one_case_for_all_workers_and_epochs(make, runs):
    make().prepare(progress=False)
    assert runs() == 4
    loader = md.DataLoader(make(), num_workers=2)
    assert [float(batch["image"].max()) for _ in range(2) for batch in loader] == [2, 4, 6, 8] * 2
    assert runs() == 1
    assert (values(make(check="none")), runs()) == ([2, 4, 6, 8], 0)
    everything = make(check="all")
    assert (values(everything), values(everything), runs()) == ([2, 4, 6, 8], [2, 4, 6, 8], 4)


def test_entries_of_several_runs_still_need_one_probe(make, runs):
    for number in (2, 0, 3, 1):
        make()[number]
    runs()
    assert (values(make()), runs()) == ([2, 4, 6, 8], 1)


def test_an_edit_that_affects_one_case(make):
    values(make())
    mt.factor = functools.partial(lambda item: 5 if item["image"].max() == 3 else 2)
    assert values(make()) == [2, 4, 6, 8]  # as the manual says, a probe cannot see it
    with one_warning("stale"):
        assert make(check="all").prepare(progress=False) == 4
    assert values(make()) == [2, 4, 15, 8]


def test_an_interrupted_rebuild_serves_nothing_old(make):
    values(make())
    mt.factor = functools.partial(
        lambda item: 2 if item["image"].max() == 1 else 3
    )  # a probe of case 0 would see no change
    with one_warning("stale"):
        make()[1]
    for check in ("none", "probe"):
        assert values(make(check=check)) == [2, 6, 9, 12]


def test_a_changed_chain_does_not_join_the_old_entries(make):
    values(make(items=ITEMS[:2]))
    mt.factor = 3
    assert values(make(items=ITEMS[2:])) == [9, 12]
    with one_warning("stale"):
        assert values(make(items=ITEMS[::-1])) == [12, 9, 6, 3]


def test_last_bits_do_not_rebuild_but_small_edits_do(make):
    items = [{"image": np.random.default_rng(0).normal(size=(1, 50, 50)).astype(np.float32)}]
    make(items=items).prepare(progress=False)
    mt.factor = 2 * (1 + 5e-7)
    with warnings_are("error"):
        assert make(items=items).prepare(progress=False) == 0
    mt.factor = 2.001
    with one_warning("stale"):
        assert make(items=items).prepare(progress=False) == 1


@pytest.mark.parametrize("draw", [lambda _: np.random.default_rng().random(), lambda _: np.random.randint(1, 3)])
def test_a_random_step_is_named_and_not_rebuilt(make, draw):
    steps = [mt.Identityd("image"), Scale(), mt.ShiftIntensityd("image", 1)]
    mt.factor = 7
    stored = values(make(steps))
    mt.factor = functools.partial(draw)
    np.random.seed(0)
    with one_warning("Scale gives another result each time"):
        assert values(make(steps)) == stored


def test_a_transform_that_is_changed_after_the_dataset_is_made(make):
    def steps():
        return [mt.ShiftIntensityd("image", 0)]

    dataset = make(steps())
    dataset.transform.transforms[0].shifter.offset = 100
    assert dataset[0]["image"].max() == 101
    dataset.transform.transforms[0].shifter.offset = 200
    with one_warning("was changed while the dataset was in use"):
        assert values(dataset) == [201, 202, 203, 204]
    dataset.transform = mt.Compose([mt.ShiftIntensityd("image", 300)])
    assert dataset[0]["image"].max() == 301
    assert values(make(steps(), check="none")) == [1, 2, 3, 4]


def test_a_step_that_counts_its_calls_keeps_its_entries(make):
    class Counting(mt.Transform):
        def __init__(self):
            self.calls = 0

        def __call__(self, item):
            self.calls += 1
            return item

    dataset = make([Counting()])
    assert values(dataset) == values(dataset) == [1, 2, 3, 4]
    assert dataset.transform.transforms[0].calls == len(entries(dataset.cache_dir)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("how", ["prepare", "thread workers"])
def test_threads_keep_all_channels(make, tmp_path, how):
    items = []
    for number in range(24):
        items.append({"image": [str(tmp_path / f"{number}_{channel}.nii") for channel in range(1 + 3 * (number % 2))]})
        for channel, path in enumerate(items[-1]["image"]):
            nibabel.save(nibabel.Nifti1Image(np.full((3, 3, 3), 10 * number + channel, np.uint8), AFFINE), path)
    dataset = make([mt.LoadImaged("image", ensure_channel_first=True)], items, check="none")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        if how == "prepare":
            dataset.prepare(4, progress=False)
        else:
            list(md.ThreadDataLoader(dataset, num_workers=4, use_thread_workers=True))
    finally:
        sys.setswitchinterval(interval)
    assert [dataset[number]["image"][:, 0, 0, 0].tolist() for number in range(24)] == [
        [10 * number + channel for channel in range(len(item["image"]))] for number, item in enumerate(items)
    ]


def test_a_chain_that_cannot_be_copied_runs_on_one_thread(make):
    class Locked(mt.Transform):
        def __init__(self):
            self.lock = threading.Lock()

        def __call__(self, item):
            return {**item, "thread": threading.get_ident()}

    dataset = make([Scale(), Locked()])
    with one_warning("Locked cannot be copied", "one thread"):
        dataset.prepare(4, progress=False)
    assert {dataset[number]["thread"] for number in range(4)} == {threading.get_ident()}


class Fixture(mt.Transform):
    """Gives what the fixtures of format 1 hold."""

    channels = 1

    def __call__(self, _):
        from tests.fixtures.write_fixtures import source_case, stored_objects

        Scale()({"image": 1})
        case = source_case()
        case["image"] = case["image"].repeat(Fixture.channels, 1, 1, 1) if Fixture.channels > 1 else case["image"]
        return case | stored_objects()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raw", "blosc2"])
@unless_old_monai("gives other metadata than the fixture holds")
def test_an_entry_of_format_1_is_verified_once(make, runs, name, monkeypatch):
    def dataset():
        return make([Fixture()], [{"case": number} for number in range(3)])

    dataset().prepare(progress=False)
    files, old = entries(dataset().cache_dir), (FORMAT_1 / f"{name}.fgbg").read_bytes()
    for file in files:
        file.write_bytes(old)
    runs()
    with warnings_are("error"):
        assert (dataset().prepare(progress=False), runs()) == (0, 3)
        assert (dataset().prepare(progress=False), runs()) == (0, 1)
    assert [file.read_bytes() for file in files] == [old] * 3

    shutil.rmtree(dataset().cache_dir / "notes")
    monkeypatch.setattr(Fixture, "channels", 4)
    with one_warning("earlier release"):
        assert [len(sample["image"]) for sample in dataset()] == [4] * 3


def test_a_read_only_cache_is_checked_and_served(make, runs, monkeypatch):
    values(make())
    runs()
    before = {path: path.stat().st_mtime_ns for path in make().cache_dir.rglob("*")}
    monkeypatch.setattr(os, "access", lambda *_: False)  # the tests may run as root, who can write anywhere
    assert (values(make()), runs()) == ([2, 4, 6, 8], 1)
    assert {path: path.stat().st_mtime_ns for path in make().cache_dir.rglob("*")} == before


def test_sources_that_no_key_names(make, tmp_path):
    class Read(mt.Transform):
        def __call__(self, item):
            return {"image": ours.Volume(item["image"]).load()}

    array = pytest.importorskip("zarr").open(str(tmp_path / "a.zarr"), mode="w", shape=(4, 4, 4), dtype="u1")
    nibabel.save(nibabel.Nifti1Pair(np.ones((4, 4, 4), np.uint8), AFFINE), tmp_path / "pair.HDR")
    items = [{"image": tmp_path / "a.zarr", "results": tmp_path}, {"image": tmp_path / "pair.HDR"}]
    for value in (3, 4):
        array[...] = value
        (tmp_path / "pair.IMG").write_bytes(bytes([value]) * 64)
        os.utime(tmp_path / "pair.IMG", (value, value))
        assert values(make([Read()], items, check="none")) == [value, value]
    assert make([Read()], items).prepare(progress=False) == 0


@pytest.mark.parametrize(
    "nest",
    [
        lambda front, rest: [*front, mt.Compose(rest)],
        lambda front, rest: [mt.Compose([mt.Compose([*front, *rest])])],
        lambda front, rest: [front[0], mt.Compose([*front[1:], mt.Compose(rest[:1]), rest[1]])],
    ],
)
def test_nested_chains_behave_as_the_flat_one(make, tmp_path, nest, monkeypatch):
    def steps(arrange):
        indexer, cropper = indexed_crop(compact=True)
        return mt.Compose(arrange([*preprocessing(), indexer], [cropper, mt.RandFlipd(KEYS, 0.5)])).set_random_state(0)

    cases = write_cases(tmp_path, 1)
    make(steps(lambda front, rest: front + rest), cases).prepare(progress=False)
    monkeypatch.setattr(ours.Volume, "load", None)
    dataset = make(steps(nest), cases)
    with warnings_are("error"):
        assert dataset.prepare(progress=False) == 0
        assert_same(dataset[0], steps(nest)(cases[0]))


@pytest.mark.parametrize(
    ("steps", "phrase"),
    [
        ([mt.RandFlipd("image"), ours.RandSpatialCropd("image", 4)], "RandFlipd comes before the crop"),
        ([mt.OneOf([ours.RandSpatialCropd("image", 4)])], "OneOf comes before"),
        ([dict, ours.RandSpatialCropd("image", 4)], "dict is not a monai.transforms.Transform"),
        ([mt.RandSpatialCropd("image", 4)], "RandSpatialCropd is not a cropper of monai_fgbg"),
        (mt.Compose([ours.RandSpatialCropd("image", 4)], lazy=True), "RandSpatialCropd is lazy"),
        ([ours.RandSpatialCropd("image", 4)], "does not crop ['label']"),
        ([ours.RandCropByPosNegLabeld(KEYS, "label", 4)], "has no indices"),
    ],
)
def test_a_full_load_is_named(make, steps, phrase):
    dataset = make(steps, [dict.fromkeys(KEYS, np.eye(1024, dtype=np.float32)[None])])
    with one_warning("reads whole volumes", phrase):
        dataset[0], dataset[0]


def test_a_chain_that_wants_whole_volumes_is_quiet(make):
    with warnings_are("error"):
        assert values(make([Scale(), mt.RandFlipd("image")])) == [2, 4, 6, 8]


def test_entries_move_with_their_data(tmp_path, runs):
    def dataset(home, **fields):
        cases = [{key: home / f"data/{key}{number}.nii.gz" for key in KEYS} | fields for number in range(3)]
        steps = mt.Compose([*preprocessing(), Scale(), *indexed_crop(compact=True)]).set_random_state(0)
        return ours.PatchCacheDataset(cases, steps, home / "cache", data_root=home / "data", case_keys=KEYS)

    here, there = tmp_path / "here", tmp_path / "there"
    (here / "data").mkdir(parents=True)
    write_cases(here / "data")
    assert dataset(here, fold=0).prepare(progress=False) == 3
    shutil.copytree(here, there, copy_function=shutil.copyfile)  # with new times
    shutil.rmtree(here)
    with warnings_are("error"):
        moved = dataset(there, fold=1, site="b")
        assert moved.prepare(progress=False) == 0
        assert_same(moved[2], dataset(there).transform(moved.data[2]))

    changed = there / "data/label1.nii.gz"
    data = bytearray(changed.read_bytes())
    data[4] ^= 1  # the time in the gzip header: the size stays
    changed.write_bytes(data)
    assert dataset(there).prepare(progress=False) == 1


def test_bad_options(make, tmp_path):
    with pytest.raises(ValueError, match="check must be"):
        make(check="sometimes")
    with pytest.raises(ValueError, match="data_root"):
        make(data_root=tmp_path / "absent")
    with pytest.raises(ValueError, match="case_keys"):
        make(case_keys="scan")[0]


def test_many_classes_are_unpacked_only_when_drawn(make, monkeypatch):
    label = (np.arange(40 * 60) // 19 % 118).reshape(1, 40, 60).astype(np.float32)
    crop = ours.RandCropByLabelClassesd("label", "label", 4, num_samples=2, indices_key="label_cls_indices")
    chain = mt.Compose([ours.ClassesToIndicesd("label", num_classes=118, compact=True), crop])
    dataset = make(chain, [{"label": label}])
    dataset[0]
    made, original = [], ours.index.segments.Segments.__init__
    with monkeypatch.context() as patch:
        patch.setattr(ours.index.segments.Segments, "__init__", lambda *given: made.append(original(*given)))
        chain.set_random_state(0)
        found = dataset[0]
    assert 2 <= len(made) < 10
    assert_same(found, chain.set_random_state(0)({"label": label}))


def test_a_restored_source_still_serves_a_persistent_volume(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(4))
    steps = [ours.ToVolumed("image"), ours.RandSpatialCropd("image", 4)]
    dataset = md.PersistentDataset([{"image": str(tmp_path / "a.npy")}], steps, tmp_path / "cache")
    dataset[0]
    os.replace(shutil.copy2(tmp_path / "a.npy", tmp_path / "b.npy"), tmp_path / "a.npy")
    assert dataset[0]["image"].sum() == 4


def test_a_flipped_bit_in_a_blosc2_frame_is_rebuilt(make):
    image = np.random.default_rng(0).integers(0, 9, (1, 40, 40, 40)).astype(np.float32)
    dataset = make([ours.CropByROId("image", [0, 0, 0, 40, 40, 40])], [{"image": image}], compression="blosc2")
    dataset[0]
    (entry,) = entries(dataset.cache_dir)
    array = open_entry(str(entry)).tree[1][1][1]
    for place in [*range(0, 200, 10), *range(array["blosc2"] - 100, array["blosc2"], 10)]:
        data = bytearray(entry.read_bytes())
        data[array["offset"] + place] ^= 1 << place % 7
        entry.unlink()
        entry.write_bytes(data)
        os.utime(entry, (place, place))
        with one_warning("built again"):
            np.testing.assert_array_equal(dataset[0][0]["image"], image)


@pytest.mark.parametrize("is_open", [True, False])
def test_altered_voxels_are_found_whatever_time_the_file_has(make, is_open):
    values(dataset := make(check="none"))
    for entry in entries(dataset.cache_dir):
        status = entry.stat()
        time.sleep(0.005)  # a tick of the file system's clock
        with open(entry, "r+b") as file:
            file.seek(70)
            file.write(b"\x63")
        os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.warns(UserWarning, match="do not match their checksum"):
        assert values(dataset if is_open else make(check="none")) == [2, 4, 6, 8]


def test_an_entry_is_verified_once_after_each_change(make, monkeypatch):
    verified, verify = [], Entry.require_intact
    monkeypatch.setattr(Entry, "require_intact", lambda *given, **named: verified.append(verify(*given, **named)))
    assert (values(make()), values(make()), len(verified)) == ([2, 4, 6, 8], [2, 4, 6, 8], 0)
    os.utime(entries(make().cache_dir)[0], (0, 0))  # its next use also sets its time of last use
    assert (values(make()), values(make()), len(verified)) == ([2, 4, 6, 8], [2, 4, 6, 8], 1)


@pytest.mark.parametrize("is_rooted", [False, True])
@pytest.mark.parametrize("how", ["files", "folders", "files in a source", "rewritten", "the same again"])
def test_sources_of_one_size_and_time_are_told_apart(make, tmp_path, how, is_rooted):
    def write(path, value):
        np.save(path, np.full((1, 2, 2), value))
        os.utime(path, (9, 9))

    paths = [tmp_path / name / "label.npy" for name in "ab"]
    for value, path in enumerate(paths):
        path.parent.mkdir()
        write(path, value)
    items = [{"image": path.parent if how == "files in a source" else path} for path in paths]
    steps = [mt.Lambdad("image", lambda path: np.load(path if path.suffix else path / "label.npy"))]
    options = {"check": "none", "data_root": tmp_path if is_rooted else None}
    assert values(make(steps, items, **options)) == [0, 1]
    time.sleep(0.005)
    if how in ("rewritten", "the same again"):
        for value, path in enumerate(paths[::-1] if how == "rewritten" else paths):
            write(path, value)
    else:
        first, second = (path.parent if how == "folders" else path for path in paths)
        for source, target in ((first, tmp_path / "x"), (second, first), (tmp_path / "x", second)):
            source.rename(target)
    expected = (0, [0, 1]) if how == "the same again" else (2, [1, 0])
    assert (make(steps, items, **options).prepare(progress=False), values(make(steps, items, **options))) == expected


def test_damaged_voxels_in_the_probed_entry_condemn_no_other(make):
    dataset = make()
    dataset[0]
    (entry,) = entries(dataset.cache_dir)
    dataset.prepare(progress=False)
    data = bytearray(entry.read_bytes())
    data[70] ^= 1
    entry.write_bytes(data)
    with warnings.catch_warnings(record=True):
        assert make().prepare(progress=False) == 1
    assert values(make()) == [2, 4, 6, 8]
