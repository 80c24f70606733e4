"""No half entry is ever served, and no source is touched."""

import errno
import gc
import multiprocessing
import os
import signal
import time
from pathlib import Path

import monai.transforms as mt
import numpy as np
import pydicom
import pytest
import torch
from pydicom.uid import UID
from pydicom.valuerep import IS, DSfloat

import monai_fgbg as ours
from monai_fgbg.cache import comparison, entry_writer, freshness
from monai_fgbg.cache.entry_format import read_header
from tests.helpers import assert_same, entries, in_children, indexed_crop, preprocessing, write_cases

pytestmark = pytest.mark.slow
fcntl, resource = map(pytest.importorskip, ("fcntl", "resource"))


class Logged(mt.Transform):
    def __init__(self, log):
        self.log = log

    def __call__(self, item):
        with open(self.log.with_suffix(".txt"), "a") as file:
            print(item["image"], file=file)
        time.sleep(0.05)
        return item


@pytest.fixture
def dataset(tmp_path):
    cases = write_cases(tmp_path, 4)
    sources = {path: Path(path).read_bytes() for case in cases for path in case.values()}
    steps = [Logged(tmp_path / "log"), *preprocessing(), *indexed_crop(compact=True)]
    yield ours.PatchCacheDataset(cases, steps, tmp_path / "cache")
    assert sources == {path: Path(path).read_bytes() for path in sources}


def assert_serves_right(dataset):
    for number, case in enumerate(dataset.data):
        dataset.transform.set_random_state(0)
        expected = mt.Compose(preprocessing() + indexed_crop()).set_random_state(0)(case)
        assert_same(dataset[number], expected)
    assert not list(dataset.cache_dir.rglob("*.part"))


def test_killed_while_writing(dataset):
    def die_after_the_voxels():
        entry_writer.checksum_of = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        dataset[0]

    assert in_children(die_after_the_voxels) == [-signal.SIGKILL]
    assert [part.stat().st_size > 0 for part in dataset.cache_dir.rglob("*.part")] == [True]
    assert entries(dataset.cache_dir) == []
    assert_serves_right(dataset)


def test_full_disk(dataset):
    def run_out_of_space():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with pytest.raises(OSError, match="Cannot write to the patch cache in .*cache"):
            dataset[0]

    assert in_children(run_out_of_space) == [0]
    assert entries(dataset.cache_dir) == list(dataset.cache_dir.rglob("*.part")) == []
    assert_serves_right(dataset)


@pytest.mark.parametrize("length", [0, 10, 20, 5000, -1])
def test_truncated_entry(dataset, length):
    dataset[0]
    (entry,) = entries(dataset.cache_dir)
    os.truncate(entry, length % entry.stat().st_size)
    with pytest.warns(UserWarning, match=f"{entry.name}.*built again"):
        assert_serves_right(dataset)


def test_damaged_header(dataset):
    dataset[0]
    (entry,) = entries(dataset.cache_dir)
    entry.write_bytes(entry.read_bytes().replace(b'"float32"', b'"float64"'))
    with pytest.warns(UserWarning, match="damaged"):
        assert_serves_right(dataset)


def test_several_processes_fill_it_at_once(dataset, tmp_path):
    jobs = [lambda: dataset.prepare(2, progress=False)] * 2 + [lambda: [dataset[number] for number in range(4)]] * 2
    assert in_children(*jobs) == [0] * 4
    assert_serves_right(dataset)
    assert sorted((tmp_path / "log.txt").read_text().split()) == [case["image"] for case in dataset.data]


def test_a_newer_entry_is_refused_and_left_alone(dataset):
    dataset[0]
    (entry,) = entries(dataset.cache_dir)
    newer = b"FGBGPTCH" + (99).to_bytes(4, "little") + b"another layout"
    entry.write_bytes(newer)
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        dataset[0]
    with pytest.raises(RuntimeError, match="format 99"):
        dataset.prepare(progress=False)
    assert entry.read_bytes() == newer


def test_a_damaged_index_is_rebuilt(dataset):
    dataset[0]
    (entry,) = entries(dataset.cache_dir)
    data = bytearray(entry.read_bytes())
    sample = read_header(str(entry), bytes(data))["sample"]
    rows = dict(dict(sample[1:])["label_fg_indices"][2][1:])["rows"][1]
    data[rows["offset"]] ^= 1
    entry.write_bytes(data)
    with pytest.warns(UserWarning, match="do not match their checksum"):
        assert_serves_right(dataset)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks(dataset, code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert dataset.prepare(2, progress=False) == 4
    assert_serves_right(dataset)


def test_ranks_whose_locks_do_not_reach_each_other(dataset):
    both_have_written = multiprocessing.get_context("fork").Barrier(2)

    def rank(delay):
        def meet_once(_):
            os.fsync = lambda _: None
            both_have_written.wait(60)
            time.sleep(delay)

        fcntl.flock, os.fsync = lambda *_: None, meet_once
        own = ours.PatchCacheDataset(dataset.data, dataset.transform, dataset.cache_dir)
        own.prepare(progress=False)
        assert [len(samples) for samples in own] == [16] * 4

    assert in_children(lambda: rank(0), lambda: rank(0.2)) == [0, 0]
    assert_serves_right(dataset)


@pytest.mark.parametrize("compression", [None, "blosc2"])
def test_an_entry_that_is_removed_during_a_fetch(tmp_path, compression):
    class Pruning(ours.CropByROId):
        def __call__(self, data, lazy=None):
            if not removed:
                removed.extend(entry.unlink() for entry in entries(tmp_path))
            return super().__call__(data, lazy)

    removed = []
    crop = Pruning("image", [0, 0, 2, 2])
    dataset = ours.PatchCacheDataset([{"image": torch.eye(30)[None]}], crop, tmp_path, compression=compression)
    assert (dataset[0][0]["image"].tolist(), len(removed)) == ([[[1, 0], [0, 1]]], 1)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads the maps of the process from Linux")
@pytest.mark.filterwarnings("ignore::monai_fgbg.FgBgWarning")
@pytest.mark.parametrize("change", ["sources", "result", "entry"])
def test_a_stale_entry_is_unmapped_before_it_is_replaced(change, tmp_path, monkeypatch, request):
    def replace_as_on_windows(source, target, replace=os.replace):
        if str(target) in Path("/proc/self/maps").read_text():
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        replace(source, target)

    def dataset():
        return ours.PatchCacheDataset(cases, [*preprocessing(), *indexed_crop(compact=True)], tmp_path / "cache")

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    cases = write_cases(tmp_path, 2)
    gc.disable(), request.addfinalizer(gc.enable)
    assert_serves_right(dataset())
    if change == "sources":
        write_cases(tmp_path, 2, seed=1)
    elif change == "result":
        monkeypatch.setattr(comparison, "_values_agree", lambda *_: False)
        monkeypatch.setattr(freshness, "random_step", lambda *_: None)
    for path in entries(tmp_path / "cache") if change == "entry" else ():
        with open(path, "r+b") as file:
            file.seek(200), file.write(b"altered")
    assert dataset().prepare(progress=False) == 2
    assert_serves_right(dataset())


def test_subclasses_of_strings_and_numbers_are_stored_as_their_plain_values(tmp_path):
    values = {"uid": UID("1.2.3"), "count": IS("4"), "thickness": DSfloat("2.5")}
    found = ours.PatchCacheDataset([{"id": 0}], [mt.Lambda(lambda _: values)], tmp_path)[0]
    assert_same(found, {"uid": "1.2.3", "count": 4, "thickness": 2.5})


@pytest.mark.parametrize("prune", [True, False])
def test_a_multi_frame_dicom_file(tmp_path, prune):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.EnhancedCTImageStorage, "1.2.3"
    scan.PatientName, scan.PixelSpacing, scan.SliceThickness = "A^B", [0.5, 0.5], 2
    scan.set_pixel_data(np.arange(4 * 6 * 5, dtype=np.int16).reshape(4, 6, 5), "MONOCHROME2", 16)
    scan.save_as(tmp_path / "scan.dcm", enforce_file_format=True)
    load = mt.LoadImaged("image", reader="PydicomReader", ensure_channel_first=True, prune_metadata=prune)
    case = {"image": str(tmp_path / "scan.dcm")}
    found, expected = ours.PatchCacheDataset([case], [load], tmp_path / "cache")[0]["image"], load(case)["image"]
    assert found.equal(expected) and found.affine.equal(expected.affine) and set(found.meta) == set(expected.meta)
