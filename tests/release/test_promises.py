"""A program written against a release keeps working, with the same seeded results and the same cache entries."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import monai_fgbg as ours
from tests.helpers import OLD_MONAI, unless_old_monai, warnings_are
from tests.release import loaders, snapshot

HERE = Path(__file__).parent
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("*.json"))}
EMPTY = repr(inspect.Parameter.empty)
# None stands for the dataset's own. With a chain it is True, which the seeded batches and the tests of ranks show.
WIDENED = {
    ("PatchLoader.__init__", f"{name} {kind} {default}"): f"{name} {kind} None"
    for name, kind, default in [
        ("cases", "POSITIONAL_OR_KEYWORD", EMPTY),
        ("chain", "POSITIONAL_OR_KEYWORD", EMPTY),
        ("shuffle", "KEYWORD_ONLY", True),
        ("shard", "KEYWORD_ONLY", True),
    ]
} | {("accelerate", f"chain POSITIONAL_OR_KEYWORD {EMPTY}"): "chain POSITIONAL_OR_KEYWORD None"}
CHANGED_DEFAULTS = {"copy KEYWORD_ONLY False": "copy KEYWORD_ONLY None"}  # of all croppers; see the changelog

every_release = pytest.mark.parametrize("release", RELEASES.values(), ids=list(RELEASES))


def releases_with(part):
    return pytest.mark.parametrize("name", [name for name in RELEASES if part in RELEASES[name]])


same_monai = unless_old_monai("gives its steps other attributes, which cache keys hash")


def assert_close(found, recorded, what=""):
    np.testing.assert_allclose(found, recorded, rtol=2e-6, atol=2e-3, err_msg=what)


@every_release
def test_signatures_only_gain_optional_keywords(release):
    current = snapshot.signatures()
    for name, parameters in release["signatures"].items():
        parameters = [WIDENED.get((name, each), CHANGED_DEFAULTS.get(each, each)) for each in parameters]
        added = [parameter for parameter in current[name] if parameter not in parameters]
        assert [parameter for parameter in current[name] if parameter not in added] == parameters, name
        optional = [each for each in added if " VAR_" in each or ("KEYWORD_ONLY" in each and EMPTY not in each)]
        assert added == optional, name


@every_release
def test_attributes_and_traits_stay(release):
    current = snapshot.members()
    assert {name: set(members) - set(current[name]) for name, members in release["members"].items()} == {
        name: set() for name in release["members"]
    }


@every_release
@pytest.mark.parametrize("part", ["seeded_results", "cache_keys"])
@pytest.mark.slow
def test_values_stay(release, part):
    with warnings_are("ignore"):
        current = getattr(snapshot, part)()
    assert {name: current[name] for name in release[part]} == release[part]


@releases_with("loader_state")
@pytest.mark.slow
def test_seeded_chains_stay(name):
    with warnings_are("ignore"):
        current = loaders.chain_results()
    for what, recorded in RELEASES[name]["chain_results"].items():
        if not (OLD_MONAI and "containers" in what):  # which get each patch there, and a list of them in MONAI 1.6
            assert_close(current[what], recorded, what)


@releases_with("loader_state")
def test_a_saved_state_loads(name):
    saved, resumed = RELEASES[name]["loader_state"], loaders.loader(steps=4, seed=None)
    resumed.load_state_dict(saved["state"])
    unbroken = loaders.loader(steps=4)
    batches = [*unbroken, *unbroken, *unbroken][5:]
    assert loaders.projections([*resumed, *resumed]) == loaders.projections(batches)


@same_monai
@releases_with("loader_state")
@pytest.mark.slow
def test_accelerated_chains_keep_their_cache_keys(name):
    with warnings_are("ignore"):
        assert snapshot.chain_cache_keys() == RELEASES[name]["chain_cache_keys"]


@same_monai
@releases_with("loader_state")
@pytest.mark.parametrize("chain", loaders.DEFERRING)
def test_an_entry_with_a_deferred_view_is_used_as_it_is(name, chain, tmp_path):
    shutil.copytree(HERE / name, tmp_path, dirs_exist_ok=True)
    with warnings_are("error"):
        dataset = loaders.deferring_dataset(chain, tmp_path)
        assert dataset.prepare(progress=False) == 0
    with warnings_are("ignore"):
        assert_close(loaders.projections(dataset[0]), RELEASES[name]["chain_results"][chain])


@same_monai
@pytest.mark.parametrize("stored", sorted(HERE.glob("*/loader")), ids=lambda folder: folder.parent.name)
def test_a_loader_resumes_on_the_patch_cache_of_a_release(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    saved = json.loads((stored / "state.json").read_text())
    with warnings_are("error"):
        resumed = loaders.cached_loader(tmp_path)
        resumed.load_state_dict(saved["state"])
        assert [batch["id"].tolist() for batch in (*resumed, *resumed)] == saved["then"]
    used, written = ({path.name: path.read_bytes() for path in each.glob("*.fgbg")} for each in (tmp_path, stored))
    assert used == written and len(used) == 3


def test_stored_classes_keep_their_paths():
    assert [kind.__module__ for kind in (ours.VoxelIndex, ours.RegionIndex, ours.Volume)] == [
        "monai_fgbg.index.voxel_index",
        "monai_fgbg.index.region_index",
        "monai_fgbg.volumes.volume",
    ]


def test_a_region_cropper_is_a_pos_neg_cropper():
    assert issubclass(ours.RandCropByRegions, ours.RandCropByPosNegLabel)
