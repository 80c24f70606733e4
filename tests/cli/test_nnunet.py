import json

import numpy as np
import pytest
from PIL import Image

from monai_fgbg.cli import main
from tests.helpers.commands import LISTED, VERSION_1, VERSION_2, check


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
