"""What is written is no more open than its sources."""

import os
import stat
import sys
import time

import monai.transforms as mt
import numpy as np
import pytest
import zarr

import monai_fgbg as ours
from tests.helpers import entries
from tests.helpers.commands import sample

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it sets the modes of files")


@pytest.fixture
def label(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(path := tmp_path / "data/label.npy", np.eye(32))
    umask = os.umask(0o022)
    yield path
    os.umask(umask)


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


MODES = pytest.mark.parametrize(
    ("of_folder", "of_file", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o600, 0o600), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600), (0o711, 0o444, 0o644)],
)


@MODES
@pytest.mark.slow
def test_the_output_of_sample(label, tmp_path, of_folder, of_file, expected):
    label.parent.chmod(of_folder)
    label.chmod(of_file)
    assert sample(tmp_path / "out", "--num-samples", "1", label=label) == 0
    assert modes((tmp_path / "out").iterdir()) == {expected}


def fetch(label, *steps):
    return ours.PatchCacheDataset([{"label": label}], [ours.ToVolumed("label"), *steps], label.parents[1] / "cache")[0]


@MODES
@pytest.mark.parametrize("is_later", [False, True])
def test_entries(label, tmp_path, of_folder, of_file, expected, is_later):
    if is_later:
        fetch(label)
        time.sleep(0.005)  # a tick of the file system's clock
    label.parent.chmod(of_folder)
    label.chmod(of_file)
    fetch(label)
    naming_it = [path for path in tmp_path.glob("cache/**/*.*") if b"label.npy" in path.read_bytes()]
    assert modes(naming_it) == modes(entries(tmp_path / "cache")) == {expected}


def test_a_file_that_a_step_reads_counts_too(label, tmp_path):
    (names := tmp_path / "names.txt").write_text("Ann")
    names.chmod(0o600)
    assert fetch(label, mt.Lambda(lambda item: item | {"name": names.read_text()}))["name"] == "Ann"
    assert modes(entries(tmp_path / "cache")) == {0o600}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="URLs need zarr 3")
def test_an_entry_holds_no_secret_of_a_url(tmp_path):
    def dataset(first, items):
        indexer = ours.FgBgToIndicesd("mask", compact=True, reference_key="image")
        return ours.PatchCacheDataset(items, [*first, ours.ToVolumed("image"), indexer], tmp_path)

    url = "memory://ann:s3cret@host/slide.zarr"
    zarr.create_array(url, data=np.eye(64, dtype=np.uint8), overwrite=True)
    case = {"image": url, "link": f"see {url}?token=s3cret", "mask": np.ones((1, 4, 4))}
    for _ in range(2):
        found = dataset([], [case])[0]
        assert (found["link"], found["image"].sum()) == (case["link"], 64)
    (entry,) = entries(tmp_path)
    assert b'"link",[' in entry.read_bytes() and b"s3cret" not in entry.read_bytes() and modes([entry]) == {0o600}
    with pytest.raises(ValueError, match="a password or a token for memory://host/slide.zarr"):
        dataset([mt.Lambda(lambda item: item | {"image": url})], [{"mask": case["mask"]}])[0]
    with pytest.raises(RuntimeError, match="memory://host/slide.zarr") as caught:
        dataset([mt.Lambda(lambda _: 1 / 0)], [case]).prepare(progress=False)
    assert "s3cret" not in str(caught.value)
