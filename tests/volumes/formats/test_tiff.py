import os

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import monai_fgbg as ours
from monai_fgbg.volumes.formats import jpeg, tiff
from tests.helpers import blobs, seeds

STACK = (60 * blobs((20, 32, 30), classes=4)[1][0]).astype(np.uint8)
SLIDE = (60 * blobs((300, 400, 3), classes=4)[1][0]).astype(np.uint8)


def voxels(path, **options):
    return ours.Volume(path, dtype=None, **options).load().numpy()


def spacing(path, **options):
    volume = ours.Volume(path, **options)
    return volume.affine.diagonal()[: volume.ndim - 1].tolist(), volume.meta.get("spatial_unit")


def write_svs(path, image=SLIDE):
    """The pages of an Aperio file: the image, a thumbnail, the levels, a label and a photograph."""
    options = {"photometric": "rgb", "metadata": None}
    tiles = options | {"tile": (64, 64), "compression": "jpeg"}
    with tifffile.TiffWriter(path) as file:
        file.write(image, description="Aperio Image Library v12\r\n400x300 (64x64) JPEG/RGB|MPP = 0.2500", **tiles)
        file.write(image[::8, ::8], description="Aperio Image Library v12\r\n400x300 -> 50x38", **options)
        file.write(image[::4, ::4], description="Aperio Image Library v12\r\n400x300 -> 100x75", **tiles)
        file.write(image[:40, :40], description="Aperio Image Library v12\r\nlabel 40x40", subfiletype=1, **options)
        file.write(image[:30, :90], description="Aperio Image Library v12\r\nmacro 90x30", subfiletype=9, **options)


@given(
    st.sampled_from(["YX", "ZYX", "YXS", "SYX", "ZYXS", "ZCYX", "CZYX"]),
    st.sampled_from([{}, {"rowsperstrip": 7}, {"tile": (16, 32)}]),
    st.sampled_from([None, "zlib", "lzw", "packbits", "zstd"]),
    st.sampled_from(["u1", "<i2", ">u2", "f4"]),
    seeds,
)
def test_any_window_of_any_layout(tmp_path_factory, axes, segments, compression, dtype, seed):
    random, path = np.random.default_rng(seed), tmp_path_factory.mktemp("tiff") / "a.tif"
    shape = [{"S": 3, "C": 2, "Z": 5}.get(axis) or random.integers(2, 50) for axis in axes]
    array = random.integers(0, 200, shape).astype(dtype)
    colors = {"photometric": "minisblack"}
    if "S" in axes:
        colors = {"photometric": "rgb", "planarconfig": "contig" if axes[-1] == "S" else "separate"}
    tifffile.imwrite(path, array, compression=compression, metadata={"axes": axes}, **segments, **colors)
    channel = axes.replace("S", "C").find("C")
    expected = array[None] if channel < 0 else np.moveaxis(array, channel, 0)
    window = [slice(*np.sort(random.choice(length + 1, 2, replace=False))) for length in expected.shape[1:]]
    np.testing.assert_array_equal(ours.CropByROI(window)(ours.Volume(path))[0], expected[(slice(None), *window)])


@pytest.mark.parametrize("writer", ["pillow", "page by page", "3d tiles", "bits"])
def test_a_stack_is_more_than_its_first_page(tmp_path, writer):
    path, stack = tmp_path / "a.tif", STACK > 60 if writer == "bits" else STACK
    if writer == "pillow":
        Image.fromarray(stack[0]).save(path, save_all=True, append_images=map(Image.fromarray, stack[1:]))
    elif writer == "page by page":
        for page in stack:
            tifffile.imwrite(path, page, append=True)
    else:
        tifffile.imwrite(path, stack, **{"volumetric": True, "tile": (8, 16, 16)} if writer == "3d tiles" else {})
    np.testing.assert_array_equal(voxels(path), stack[None])


@pytest.mark.parametrize("how", [{}, {"metadata": None, "compression": "zlib"}, {"imagej": True}, {"ome": True}])
def test_a_stack_that_is_cut_anywhere_is_refused(tmp_path, how):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, **how)
    for share in (0.97, 0.9, 0.7, 0.5, 0.1, 0.001):
        os.truncate(path, int(share * path.stat().st_size))
        with pytest.raises(OSError, match="a.tif"):
            voxels(path)


def test_svs(tmp_path):
    write_svs(path := tmp_path / "a.svs")
    for level, size in enumerate((0.25, 1)):
        np.testing.assert_array_equal(voxels(path, level=level), np.moveaxis(tifffile.imread(path, level=level), -1, 0))
        assert spacing(path, level=level) == ([size] * 2, "micrometer")
    assert np.abs(voxels(path) - np.moveaxis(SLIDE, -1, 0).astype(int)).mean() < 15  # JPEG, but the colors are RGB
    assert ours.Volume(path, level=1).affine[0, 3] == 0.375  # the middle of four pixels
    assert ours.Volume(path, dataset="Macro").shape == (3, 30, 90)
    with pytest.raises(OSError, match="no level 2, only levels 0 to 1"):
        ours.Volume(path, level=2)


@pytest.mark.parametrize("how", ["420", "444", "rgb", "strips", "pillow"])
def test_a_jpeg_that_is_decoded_in_part_gives_the_same_pixels(tmp_path, how, monkeypatch):
    tops = []
    monkeypatch.setattr(tiff, "CACHE_BYTES", 0)  # so that this counts as a large slide
    monkeypatch.setattr(tiff, "shortened", lambda *given: tops.append(jpeg.shortened(*given)) or tops[-1])
    path, noise = tmp_path / "a.tif", np.random.default_rng(0).integers(0, 255, (70, 50, 3), np.uint8)
    options = {"rowsperstrip": 32} if how == "strips" else {"tile": (32, 32)}
    options |= {"444": {"subsampling": (1, 1)}, "rgb": {"compressionargs": {"outcolorspace": "rgb"}}}.get(how, {})
    if how == "pillow":  # with tables that all strips share
        Image.fromarray(noise).save(path, compression="jpeg")
    else:
        tifffile.imwrite(path, noise, compression="jpeg", **options)
    expected = np.moveaxis(tifffile.imread(path), -1, 0)
    for rows, patch in enumerate(ours.CropByROI([[0, 0, rows, 50] for rows in range(1, 71)])(ours.Volume(path)), 1):
        np.testing.assert_array_equal(patch, expected[:, :rows])
    assert sum(top is not None for top in tops) > 20


def test_only_the_tiles_of_a_patch_are_read(tmp_path):
    write_svs(path := tmp_path / "a.svs")
    expected = tifffile.imread(path)[70:130, 10:60]
    with tifffile.TiffFile(path) as file:
        tiles = list(zip(file.pages[0].dataoffsets, file.pages[0].databytecounts))
    data = bytearray(path.read_bytes())
    for offset, length in tiles[:7] + tiles[8:14] + tiles[15:]:
        data[offset : offset + length] = bytes(length)
    path.write_bytes(data)
    np.testing.assert_array_equal(ours.CropByROI([70, 10, 130, 60])(ours.Volume(path))[0], expected.transpose(2, 0, 1))
    with pytest.raises(OSError, match="a.svs"):
        voxels(path)


def test_an_ome_pyramid_with_time(tmp_path):
    path, movie = tmp_path / "a.ome.tif", STACK.reshape(2, 2, 5, 32, 30)
    stated = {"axes": "TCZYX", "PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}
    with tifffile.TiffWriter(path) as file:
        file.write(movie, subifds=1, tile=(16, 16), metadata=stated)
        file.write(movie[..., ::2, ::2], subfiletype=1, tile=(16, 16))
    np.testing.assert_array_equal(voxels(path, time=1, level=1), movie[1, ..., ::2, ::2])
    assert spacing(path, time=0, level=1) == ([2, 1, 1], "micrometer")
    with pytest.raises(ValueError, match="2 time points"):
        ours.Volume(path)


def test_an_ome_image_in_two_files(tmp_path):
    planes = "".join(
        f'<Channel ID="Channel:{at}" SamplesPerPixel="1"/>' for at in range(2)
    ) + "".join(
        f'<TiffData FirstC="{at}" IFD="0" PlaneCount="1"><UUID FileName="{at}.ome.tif">urn:uuid:{at}</UUID></TiffData>'
        for at in range(2)
    )  # fmt: skip
    sizes = 'SizeX="30" SizeY="32" SizeC="2" SizeZ="1" SizeT="1"'
    pixels = f'<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" {sizes}>{planes}</Pixels>'
    for at in range(2):
        root = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{at}">'
        xml = f'<?xml version="1.0"?>{root}<Image ID="Image:0">{pixels}</Image></OME>'
        tifffile.imwrite(tmp_path / f"{at}.ome.tif", STACK[9 * at], description=xml, metadata=None)
    np.testing.assert_array_equal(voxels(tmp_path / "0.ome.tif"), STACK[[0, 9]])
    os.remove(tmp_path / "0.ome.tif")
    with pytest.raises(OSError, match="missing"):
        voxels(tmp_path / "1.ome.tif")


def test_between_images_of_one_size_the_user_chooses(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for at, name in enumerate(("left", "right")):
            file.write(STACK[9 * at], metadata={"Name": name, "PhysicalSizeX": 1 + at})
    with pytest.raises(OSError, match="2 images.*dataset.*right"):
        ours.Volume(path)
    for dataset in (1, "right"):
        np.testing.assert_array_equal(voxels(path, dataset=dataset), STACK[9:10])
        assert spacing(path, dataset=dataset)[0] == [1, 2]


def test_no_page_of_the_full_size_is_dropped_in_silence(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for at, page in enumerate(STACK):
            file.write(page.astype(np.uint16) if at == 9 else page, metadata=None)
    with pytest.raises(OSError, match="2 images"):
        ours.Volume(tmp_path / "a.tif")


def test_pages_are_not_guessed_if_the_ome_description_is_broken(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", STACK, ome=True, metadata={"axes": "CYX"})
    path.write_bytes(path.read_bytes().replace(b"</Pixels>", b"</Pixelz>"))
    with pytest.raises(ValueError, match="Name them with axes"):
        ours.Volume(path)


def test_two_axes_without_names_are_not_guessed(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK.reshape(10, 2, 32, 30))
    with pytest.raises(ValueError, match=r"\(10, 2, 32, 30\).*axes"):
        ours.Volume(tmp_path / "a.tif")
    assert ours.Volume(tmp_path / "a.tif", axes="ZCYX").shape == (2, 10, 32, 30)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, ([1, 1], None)),
        ({"resolution": (72, 72)}, ([1, 1], None)),
        ({"resolution": (40_000, 20_000), "resolutionunit": "centimeter"}, ([0.5, 0.25], "micrometer")),
        ({"resolution": (12_700, 12_700), "resolutionunit": "inch"}, ([2, 2], "micrometer")),
        ({"imagej": True}, ([1, 1], None)),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "\\u00B5m"}}, ([0.25, 0.25], "micrometer")),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "mm"}}, ([250, 250], "micrometer")),
    ],
)
def test_pixel_sizes(tmp_path, how, expected):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0], **how)
    assert spacing(tmp_path / "a.tif") == expected


def test_stacks_as_channels(tmp_path):
    paths = [tmp_path / f"{name}.tif" for name in "abc"]
    for path, size in zip(paths, (2, 2, 3)):
        tifffile.imwrite(path, STACK, imagej=True, metadata={"axes": "ZYX", "spacing": size, "unit": "um"})
    np.testing.assert_array_equal(voxels(paths[:2]), [STACK, STACK])
    assert spacing(paths[:2])[0] == [2, 1, 1]
    with pytest.raises(ValueError, match="c.tif"):
        ours.Volume(paths)


def test_real_nuclei(real_data):
    for name in ("img2d.tif", "mask2d.tif"):
        np.testing.assert_array_equal(voxels(real_data / "nuclei" / name)[0], Image.open(real_data / "nuclei" / name))
