import json

import nibabel
import numpy as np
import pytest
from PIL import Image

from monai_fgbg.cli import main
from tests.cli.test_check import GOOD, check

CHANNELS = {"a": (0, 1, 2), "b": (0, 2), "c": (1,), "stray": (0, 1, 2)}
VERSION_2 = {
    "channel_names": {"0": "T1", "1": "T2", "2": "FLAIR"},
    "labels": {"background": 0, "whole": [1, 2], "core": 2},
    "numTraining": 4,
    "file_ending": ".nii.gz",
}
VERSION_1 = {
    "modality": VERSION_2["channel_names"],
    "labels": {"0": "background", "1": "whole", "2": "core"},
    "training": [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in CHANNELS],
    "test": ["./imagesTs/new.nii.gz"],
}
LISTED = VERSION_2 | {
    "dataset": {
        name: {"images": [f"imagesTr/{name}_{at:04d}.nii.gz" for at in own], "label": f"labelsTr/{name}.nii.gz"}
        for name, own in CHANNELS.items()
    }
}


@pytest.fixture
def raw(tmp_path):
    files = {f"imagesTr/{name}_{at:04d}": GOOD for name, own in CHANNELS.items() for at in own}
    files |= {f"labelsTr/{name}": GOOD * (3 if name == "stray" else 1) for name in CHANNELS}
    for name, voxels in (files | {f"imagesTs/new_{at:04d}": GOOD for at in range(3)}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / f"{name}.nii.gz")
    return tmp_path


def errors(cases):
    return {name.partition("_")[0]: case["errors"] for name, case in cases.items() if case["errors"]}


LACKING = {"b": ["it lacks the channels [1]; it has [0, 2]"], "c": ["it lacks the channels [0, 2]; it has [1]"]}


@pytest.mark.parametrize("content", [VERSION_1, VERSION_2, LISTED], ids=["1", "2", "2 with a list"])
def test_a_raw_folder(raw, capsys, content):
    (raw / "dataset.json").write_text(json.dumps(content))
    status, cases = check(capsys, raw)
    assert (status, errors(cases)) == (1, LACKING | {"stray": ["the dataset does not name the label values 3, 6"]})
    assert [case["channels"] for case in cases.values()] == [3, 2, 1, 3, 3][: 4 if content is LISTED else 5]
    main(["check", str(raw / "dataset.json")])
    assert "channels: 0 T1, 1 T2, 2 FLAIR\nlabels: 0 background, 1 whole, 2 core\n" in capsys.readouterr().out


@pytest.mark.parametrize("given", ["folders", "datalist"])
def test_missing_channels_are_found_without_a_description(raw, capsys, given):
    listed = [{"image": case["images"], "label": case["label"]} for case in LISTED["dataset"].values()]
    (raw / "list.json").write_text(json.dumps(listed))
    flags = ["--images", raw / "imagesTr", "--labels", raw / "labelsTr"] if given == "folders" else [raw / "list.json"]
    assert errors(check(capsys, *flags)[1]) == LACKING


def test_numbers_that_are_no_channels(raw, capsys):
    listed = [{"image": f"imagesTr/a_000{at}.nii.gz", "label": "labelsTr/b.nii.gz"} for at in range(3)]
    (raw / "list.json").write_text(json.dumps(listed))
    assert check(capsys, raw / "list.json")[0] == 0


def test_color_pictures_and_the_ignored_label(tmp_path, capsys):
    for name, voxels in {"imagesTr/a_0000": np.ones((6, 9, 3)), "labelsTr/a": 2 * np.eye(6, 9)}.items():
        (tmp_path / name).parent.mkdir()
        Image.fromarray(voxels.astype(np.uint8)).save(tmp_path / f"{name}.png")
    content = VERSION_2 | {"labels": {"background": 0, "road": 1, "ignore": 2}, "file_ending": ".png"}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    status, cases = check(capsys, tmp_path)
    assert (status, cases["a_0000"]["channels"], cases["a_0000"]["warnings"]) == (0, 3, ["no foreground"])


@pytest.mark.parametrize("change", [{"labels": {"a": "b"}}, {"channel_names": []}, {"file_ending": ".mha"}])
def test_a_bad_description(raw, capsys, change):
    (raw / "dataset.json").write_text(json.dumps(VERSION_2 | change))
    assert main(["check", str(raw)]) == 2
    assert ("no .mha files" if "file_ending" in change else next(iter(change))) in capsys.readouterr().err
