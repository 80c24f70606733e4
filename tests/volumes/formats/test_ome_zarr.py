import json
import os

import numpy as np
import pytest

import monai_fgbg as ours
from tests.helpers.pyramids import COLORS, CYX, pyramid, scale, version_6, volume


@pytest.mark.parametrize(
    ("attributes", "stored"),
    [
        ({"multiscales": [{"datasets": [{"path": "0"}]}]}, COLORS[None, :, None]),
        ({"multiscales": [{"version": "0.1", "datasets": [{"path": "0"}]}]}, COLORS[None, :, None]),
        ({"multiscales": [{"version": "0.2", "datasets": [{"path": "0"}]}]}, COLORS[None, :, None]),
        ({"multiscales": [{"version": "0.3", "axes": list("czyx"), "datasets": [{"path": "0"}]}]}, COLORS[:, None]),
    ],
)
def test_early_versions(tmp_path, attributes, stored):
    np.testing.assert_array_equal(volume(tmp_path, attributes, stored).load(), COLORS[:, None])


def test_version_6_with_a_scale_on_the_step_to_its_physical_system(tmp_path):
    attributes = version_6()
    (image,) = attributes["ome"]["multiscales"]
    image["coordinateSystems"].append({"name": "physical", "axes": CYX})
    image["coordinateTransformations"].append(scale(1, 10, 10) | {"input": "own", "output": {"name": "physical"}})
    plain, scaled = volume(tmp_path / "plain", version_6()), volume(tmp_path / "scaled", attributes)
    np.testing.assert_allclose(scaled.affine[:2], 10 * plain.affine[:2])
    image["coordinateSystems"][-1]["axes"] = [axis | {"name": axis["name"] + "'"} for axis in CYX]
    np.testing.assert_allclose(volume(tmp_path / "renamed", attributes).affine, scaled.affine)
    image["coordinateSystems"].pop()
    with pytest.raises(OSError, match="scaled on to the coordinate system 'physical'"):
        volume(tmp_path / "elsewhere", attributes)


def test_version_6(tmp_path):
    opened = volume(tmp_path, version_6())
    np.testing.assert_array_equal(opened.load(), COLORS)
    assert (opened.affine[:2].tolist(), opened.meta["spatial_unit"]) == ([[2, 0, 0, 4], [0, 3, 0, 5]], "micrometer")


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        (["micrometer", "nanometer", "nanometer"], ([0.5, 0.25, 0.25], "micrometer")),
        (["nanometer"] * 3, ([0.5, 250, 250], "nanometer")),
        ([None] * 3, ([0.5, 250, 250], None)),
    ],
)
def test_one_unit(tmp_path, units, expected):
    axes = [{"name": name, "type": "space", "unit": unit} for name, unit in zip("zyx", units)]
    opened = volume(tmp_path, pyramid(axes, scale(0.5, 250, 250)))
    assert (opened.affine.diagonal()[:3].tolist(), opened.meta.get("spatial_unit")) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 2, 3]),
        ({"axes": "TYX", "time": 0}, [2, 3, 1]),
        ({"channel_dim": 0}, [2, 3, 1]),
        ({"axes": "YXC"}, [5, 2, 1]),
    ],
)
def test_the_spacing_follows_the_axes_that_the_user_names(tmp_path, options, expected):
    assert volume(tmp_path, pyramid(list("zyx"), scale(5, 2, 3)), **options).affine.diagonal()[:3].tolist() == expected


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (pyramid(CYX, version="1.0"), "version '1.0'"),
        (pyramid(CYX, scale(1, 2)), "each of its 3 axes"),
        (pyramid(CYX, scale(1, 0, 1)), "zero"),
        (pyramid(CYX, {"type": "rotation"}), "rotation"),
        (pyramid(CYX, {"type": "scale", "path": "scales"}), "'scale' must be a list"),
        (pyramid(CYX[1:]), "names 2 axes"),
        (pyramid([CYX[0], {"name": "angle", "type": "angle"}, CYX[2]]), "Name them with axes"),
        (pyramid([*CYX[:2], CYX[2] | {"unit": "cubit"}]), "cubit"),
        ({"multiscales": [{"version": "0.2", "datasets": [{"path": "0"}]}]}, "Name them with axes"),
        ({"multiscales": [{"datasets": pyramid(CYX, scale(1, 2, 3))["multiscales"][0]["datasets"]}]}, "do not name"),
        ({"plate": {}}, "plate.zarr/A/1/0"),
        ({"bioformats2raw.layout": 3}, "add /0"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, attributes, message):
    with pytest.raises((OSError, ValueError), match=message):
        volume(tmp_path, attributes)


def test_chunks_in_folders_that_the_metadata_does_not_state(tmp_path):
    volume(tmp_path, {"multiscales": [{"version": "0.2", "datasets": [{"path": "0"}]}]}, COLORS[None, :, None])
    for chunk in list(tmp_path.glob("0/0.*")):
        os.renames(chunk, chunk.parent / chunk.name.replace(".", "/"))
    with pytest.raises(OSError, match="dimension_separator"):
        ours.Volume(tmp_path)
    metadata = tmp_path / "0/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"dimension_separator": "/"}))
    np.testing.assert_array_equal(ours.Volume(tmp_path).load(), COLORS[:, None])
