import io
import pickle

import h5py
import numpy as np
import pytest
import zarr
from monai.data import DataLoader, Dataset

import monai_fgbg as ours
from tests.helpers.files import VALUES
from tests.helpers.pyramids import COLORS, version_6, volume


def assert_holds(opened, expected):
    for twin in (opened, pickle.loads(pickle.dumps(opened))):
        np.testing.assert_array_equal(twin.load().numpy(), expected.astype(np.float32), strict=True)


def test_zarr_in_memory():
    array = zarr.array(VALUES, chunks=(5, 5, 5))
    assert_holds(ours.Volume(array), VALUES[None])
    assert_holds(ours.Volume(array, axes="CYX"), VALUES)


def test_an_open_ome_zarr_group(tmp_path):
    by_path = volume(tmp_path, version_6())
    opened = ours.Volume(zarr.open(str(tmp_path), mode="r"))
    assert_holds(opened, COLORS)
    assert opened.affine.tolist() == by_path.affine.tolist()
    assert_holds(ours.Volume(tmp_path, dataset="0"), COLORS[None])


@pytest.mark.slow
def test_a_zip_store_in_forked_workers(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.array(VALUES, chunks=(2, 2, 2), store=store)
    opened = ours.Volume(zarr.open(zarr.storage.ZipStore(tmp_path / "a.zip", mode="r"), mode="r"))
    opened.load()
    for batch in DataLoader(Dataset([opened] * 8, ours.Volume.load), num_workers=2, timeout=60):
        np.testing.assert_array_equal(batch[0, 0], VALUES)


@pytest.mark.parametrize("place", ["being written", "in memory"])
def test_hdf5_that_is_not_simply_a_file(tmp_path, place):
    with h5py.File(io.BytesIO() if place == "in memory" else tmp_path / "a.h5", "w") as file:
        file["raw"] = VALUES
        assert_holds(ours.Volume(file["raw"]), VALUES[None])
        assert_holds(ours.Volume(file, channel_dim=0), VALUES)


def test_image_and_label_from_one_hdf5_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["volumes/raw"], file["volumes/ids"], file["note"] = VALUES, VALUES[::-1], "text"
    case = ours.ToVolumed(["image", "label"], dataset=["volumes/raw", "volumes/ids"])({"image": path, "label": path})
    assert_holds(case["image"], VALUES[None])
    assert_holds(case["label"], VALUES[None, ::-1])
    for dataset, message in (
        (None, "volumes/ids"),
        ("volumes", "no dataset 'volumes'.*volumes/raw"),
        ("note", "dtype"),
    ):
        with pytest.raises(OSError, match=f"a.h5.*{message}"):
            ours.Volume(path, dataset=dataset)
    h5py.File(path, "w").close()  # no reader keeps it locked
