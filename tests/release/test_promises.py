"""A program written against a release keeps working, with the same seeded results and the same cache entries."""

import json
from pathlib import Path

import pytest

import monai_fgbg as ours
from tests.helpers import warnings_are
from tests.release import snapshot

every_release = pytest.mark.parametrize(
    "release",
    [pytest.param(json.loads(path.read_text()), id=path.stem) for path in sorted(Path(__file__).parent.glob("*.json"))],
)


@every_release
def test_signatures_only_gain_optional_keywords(release):
    current = snapshot.signatures()
    for name, parameters in release["signatures"].items():
        added = [parameter for parameter in current[name] if parameter not in parameters]
        assert [parameter for parameter in current[name] if parameter not in added] == parameters, name
        assert all("KEYWORD_ONLY" in parameter and "_empty'>" not in parameter for parameter in added), name


@every_release
def test_attributes_and_traits_stay(release):
    current = snapshot.members()
    assert {name: set(members) - set(current[name]) for name, members in release["members"].items()} == {
        name: set() for name in release["members"]
    }


@every_release
@pytest.mark.parametrize("part", ["seeded_results", "cache_keys"])
def test_values_stay(release, part):
    with warnings_are("ignore"):
        current = getattr(snapshot, part)()
    assert {name: current[name] for name in release[part]} == release[part]


def test_stored_classes_keep_their_paths():
    assert [kind.__module__ for kind in (ours.VoxelIndex, ours.RegionIndex, ours.Volume)] == [
        "monai_fgbg.index.voxel_index",
        "monai_fgbg.index.region_index",
        "monai_fgbg.volumes.volume",
    ]


def test_a_region_cropper_is_a_pos_neg_cropper():
    assert issubclass(ours.RandCropByRegions, ours.RandCropByPosNegLabel)
