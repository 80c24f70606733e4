"""Files as microscopes and their programs write them keep their axes and voxel sizes."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import monai.transforms as mt
import numpy as np
import pytest
import tifffile

import monai_fgbg as ours
from monai_fgbg.volumes.formats import hdf5, hdf5_chunks, tiff, tiles
from tests.helpers import in_children, one_warning, warnings_are

VALUES = np.random.default_rng(0).integers(0, 900, (6, 20, 18, 2)).astype("u2")


def h5(folder, values=VALUES[..., 0], name="a.h5", **attributes):
    with h5py.File(folder / name, "w") as file:
        file.create_dataset("a", data=values).attrs.update(attributes)
    return folder / name


def tags(letters, **sizes):
    return json.dumps({"axes": [{"key": letter, "resolution": sizes.get(letter, 0)} for letter in letters]})


def spacing(volume):
    return volume.affine.diag()[: volume.ndim - 1].numpy().round(6).tolist(), volume.meta.get("spatial_unit")


def respaced(path, size=1.0, **options):
    steps = [ours.ToVolumed("image", **options), mt.Spacingd("image", size), mt.RandSpatialCropd("image", -1)]
    return ours.accelerate(steps, resample_once=True)({"image": path})["image"]


@pytest.mark.parametrize(
    ("values", "attributes", "options", "expected"),
    [
        (VALUES[..., 0], {}, {}, [2, 0.5, 0.25]),
        (VALUES[0, ..., 0], {}, {}, [0.5, 0.25]),
        (VALUES, {}, {"channel_dim": -1}, [2, 0.5, 0.25]),
        (VALUES.T, {}, {"channel_dim": 0}, [2, 0.5, 0.25]),
        (VALUES, {"axistags": tags("xyzc")}, {}, [0.25, 0.5, 2]),
    ],
)
def test_element_sizes(tmp_path, values, attributes, options, expected):
    path = h5(tmp_path, values, element_size_um=[2, 0.5, 0.25], **attributes)
    assert spacing(ours.Volume(path, **options)) == (expected, "micrometer")


@pytest.mark.parametrize("stored", [str, np.bytes_])
def test_axistags(tmp_path, stored):
    volume = ours.Volume(path := h5(tmp_path, VALUES, axistags=stored(tags("zyxc", z=3))))
    np.testing.assert_array_equal(volume.load(), np.moveaxis(VALUES, -1, 0))
    assert spacing(volume) == ([3, 1, 1], None)
    assert ours.Volume(path, channel_dim=0).shape == VALUES.shape


def test_the_labels_of_dimensions(tmp_path):
    with h5py.File(path := h5(tmp_path, VALUES), "r+") as file:
        for axis, letter in zip(file["a"].dims, "tyxc"):
            axis.label = letter
    np.testing.assert_array_equal(ours.Volume(path, time=2).load(), np.moveaxis(VALUES[2], -1, 0))


@pytest.mark.parametrize("unclear", ["zyx", tags("yx")])
def test_with_unclear_axistags_the_axes_must_be_named(tmp_path, unclear):
    with pytest.raises(ValueError, match="a.h5.*Name them with axes"):
        ours.Volume(path := h5(tmp_path, axistags=unclear))
    np.testing.assert_array_equal(ours.Volume(path, axes="ZYX").load()[0], VALUES[..., 0])


@pytest.mark.parametrize("unclear", [[0, 1, 1], "big"])
def test_an_unclear_voxel_size_is_named_and_not_used(tmp_path, unclear):
    with one_warning("element_size_um", "is not used"):
        assert spacing(ours.Volume(h5(tmp_path, element_size_um=unclear))) == ([1, 1, 1], None)


def test_real_hdf5_files(real_data):
    with warnings_are("error"):
        assert respaced(real_data / "formats/sample_ovule.h5", (0.5, 0.3, 0.3), dataset="raw").shape == (1, 16, 64, 64)
    assert ours.Volume(real_data / "formats/ilastik_axes.h5", dataset="exported_data").shape == (1, 256, 256, 256)


@pytest.fixture(params=["small", "large"])
def small_or_large(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(hdf5_chunks, "_SMALL_BYTES", 0)


def test_threads_decode_the_chunks_that_they_touch_and_no_others(tmp_path, small_or_large, monkeypatch):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=VALUES[..., 0], chunks=(4, 3, 4), compression="gzip")
    decoded, decode = set(), hdf5_chunks._decode
    monkeypatch.setattr(hdf5_chunks, "_decode", lambda chunks, at: decoded.add(at) or decode(chunks, at))
    volume, size = ours.Volume(path), (2, 5, 6)
    ours.CropByROI()(volume, np.s_[3:5, 0:2, 17:18])[0].fill_(-1)
    assert decoded == {4, 39}
    starts = np.random.default_rng(0).integers(np.subtract(volume.shape[1:], size) + 1, size=(200, 3))
    windows = [tuple(map(slice, start, start + size)) for start in starts]
    with ThreadPoolExecutor(4) as threads:
        for window, (patch,) in zip(windows, threads.map(partial(ours.CropByROI(), volume), windows)):
            np.testing.assert_array_equal(patch[0], VALUES[..., 0][window])
    np.testing.assert_array_equal(volume.load()[0], VALUES[..., 0])


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "f8", "?"])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"chunks": (4, 7, 8)},
        *(
            {"chunks": (4, 7, 8), "compression": own, "shuffle": shuffle}
            for own in ("gzip", "lzf")
            for shuffle in (False, True)
        ),
        {"chunks": (4, 7, 8), "fletcher32": True},
    ],
    ids=str,
)
def test_each_way_to_store_a_dataset(tmp_path, how, dtype, small_or_large):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (9, 20, 18), dtype, fillvalue=1, **how)
        dataset[:4] = VALUES[:4, ..., 0].astype(dtype)  # noise, which LZF leaves as it is
        dataset[4:6, :9] = 0
        expected = dataset[1:9, 3:19, 5:]
    reader = (volume := ours.Volume(path, dtype=None))._reader
    np.testing.assert_array_equal(ours.CropByROI()(volume, [np.s_[1:9, 3:19, 5:18]])[0][0], expected)
    assert (hdf5._direct(reader.path, reader.stamp, "/a") is None) == ("fletcher32" in how)


@pytest.mark.parametrize("how", [{}, {"fletcher32": True}])
def test_a_file_that_is_open_without_locking(tmp_path, how):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=VALUES, **how)
    dataset = h5py.File(path, locking=False)["a"]
    for source in (dataset, path):
        np.testing.assert_array_equal(ours.Volume(source, channel_dim=0).load(), VALUES)


@pytest.mark.parametrize("name", ["a.qptiff", "a.scn", "no suffix"])
@pytest.mark.parametrize("how", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_a_tiff_under_any_name(tmp_path, name, how):
    tifffile.imwrite(tmp_path / name, VALUES[..., 0], **how)
    np.testing.assert_array_equal(ours.Volume(tmp_path / name).load()[0], VALUES[..., 0])


def test_hdf5_under_any_name(tmp_path):
    assert ours.Volume(h5(tmp_path, name="a.nxs")).shape == (1, 6, 20, 18)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_resolution_in_centimeters(tmp_path, kind):
    how = {"resolution": (1 / 0.00052,) * 2, "resolutionunit": "centimeter", "photometric": "minisblack"}
    described = {"description": "ImageJ=1.52a\n", "metadata": None} if kind == "imagej" else {"ome": True}
    tifffile.imwrite(tmp_path / "a.tif", VALUES[0, ..., 0], **how, **described)
    assert spacing(ours.Volume(tmp_path / "a.tif")) == ([5.2, 5.2], "micrometer")


def ome_set(folder, described_in=None):
    uuids = [f"urn:uuid:00000000-0000-0000-0000-00000000000{at}" for at in range(5)]
    planes = "".join(
        f'<TiffData FirstZ="{at}" IFD="0" PlaneCount="1"><UUID FileName="z{at}.ome.tif">{own}</UUID></TiffData>'
        for at, own in enumerate(uuids)
    )
    sizes = 'SizeX="18" SizeY="20" SizeZ="5" SizeC="1" SizeT="1" DimensionOrder="XYZCT" Type="uint16"'
    image = f'<Image ID="Image:0"><Pixels ID="Pixels:0" {sizes}><Channel ID="Channel:0:0"/>{planes}</Pixels></Image>'
    for at, own in enumerate(uuids):
        body = f'<BinaryOnly MetadataFile="{described_in}" UUID="{uuids[0]}"/>' if described_in and at else image
        text = f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{own}">'
        tifffile.imwrite(
            folder / f"z{at}.ome.tif", VALUES[at, ..., 0], description=f"{text}{body}</OME>", metadata=None
        )


def test_one_file_of_a_set_gives_the_set_or_says_why_not(tmp_path):
    ome_set(tmp_path)
    np.testing.assert_array_equal(ours.Volume(tmp_path / "z2.ome.tif").load()[0], VALUES[:5, ..., 0])
    ome_set(tmp_path, described_in="set.companion.ome")
    allowed = ours.accelerate([ours.ToVolume()], allow="partial-set")
    assert allowed(tmp_path / "z2.ome.tif").shape == (1, 20, 18)
    with pytest.raises(ValueError, match="part of an OME-TIFF set.*set.companion.ome"):
        ours.Volume(tmp_path / "z2.ome.tif")
    ome_set(tmp_path)
    for at in range(1, 5):
        (tmp_path / f"z{at}.ome.tif").unlink()
    with pytest.raises(OSError, match="needs all its files"):
        ours.Volume(tmp_path / "z0.ome.tif")


def test_spacing_refuses_a_size_that_was_assumed(tmp_path):
    np.save(tmp_path / "a.npy", VALUES[..., 0])
    tifffile.imwrite(tmp_path / "a.tif", VALUES[..., 0], resolution=(5000, 5000), resolutionunit="centimeter")
    for path, axes in ((h5(tmp_path), "any axis"), (tmp_path / "a.npy", "any axis"), (tmp_path / "a.tif", "axis 0,")):
        with pytest.raises(ValueError, match=f"{path.name}.* no voxel size in its file for {axes}"):
            respaced(path, 2.0)
    with warnings_are("error"):
        assert respaced(h5(tmp_path, name="b.h5", element_size_um=[1, 1, 1])).shape == (1, 6, 20, 18)


def test_decoded_tiles_are_kept_up_to_a_bound_and_never_stale(tmp_path, monkeypatch):
    reads, read = [], tiff.stored_bytes
    monkeypatch.setattr(tiff, "stored_bytes", lambda *given: reads.append(given) or read(*given))
    monkeypatch.setattr(tiles, "CACHE_BYTES", 4 << 14)
    tiles._cache_for.cache_clear()
    for value in (1, 2):
        tifffile.imwrite(path := tmp_path / "a.tif", np.full((32, 48), value, "u1"), tile=(16, 16), compression="zlib")
        volume, small = ours.Volume(path), [np.s_[:32, :32]]
        reads.clear()
        assert [ours.CropByROI()(volume, small)[0].unique().tolist() for _ in range(2)] == [[value]] * 2
        assert len(reads) == 4
    assert in_children(lambda: np.testing.assert_array_equal(volume.load(), 2)) == [0]
    reads.clear()
    volume.load(), volume.load()
    assert len(reads) > 6
    tiles._cache_for.cache_clear()
