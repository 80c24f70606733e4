import json
import os

import nibabel
import numpy as np
import pytest

from monai_fgbg.cli import main
from tests.helpers.commands import GOOD, check

LABELS = {
    "blank": GOOD * 0,
    "cut": GOOD,
    "fraction": GOOD / 2,
    "goodé": GOOD,
    "moved": GOOD,
    "nan": np.where(GOOD == 2, np.nan, GOOD),
    "shape": GOOD[:9],
    "sparse": GOOD - 1,
}
EXPECTED = {"cut": "unreadable", "fraction": "fractional", "moved": "affines", "nan": "NaN", "shape": "(9, 10, 10)"}


@pytest.fixture
def root(tmp_path):
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "._goodé.nii.gz").write_bytes(b"resource fork")
    for name, label in LABELS.items():
        nibabel.save(nibabel.Nifti1Image(GOOD, np.eye(4)), tmp_path / f"imagesTr/{name}.nii.gz")
        affine = np.diag([-1, 1, 1, 1]) if name == "moved" else np.eye(4)
        nibabel.save(nibabel.Nifti1Image(label, affine), tmp_path / f"labelsTr/{name}.nii.gz")
    os.truncate(tmp_path / "labelsTr/cut.nii.gz", 60)
    return tmp_path


def datalist(names):
    return [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in names]


def test_every_problem_is_found(root, capsys):
    status, cases = check(capsys, "--images", root / "imagesTr", "--labels", root / "labelsTr")
    assert (status, list(cases)) == (1, list(LABELS))
    for name, case in cases.items():
        assert [EXPECTED[name] in error for error in case["errors"]] == [True] * (name in EXPECTED)
    assert (cases["blank"]["warnings"], len(cases["sparse"]["warnings"])) == (["no foreground"], 1)
    good = cases["goodé"]
    assert (good["shape"], good["class_counts"], good["warnings"]) == ([10] * 3, {"0": 991, "1": 8, "2": 1}, [])
    assert 0 < good["index_bytes"] < 1000

    (root / "dataset.json").write_text(json.dumps({"labels": {"0": "a"}, "training": datalist([*LABELS, "._goodé"])}))
    assert check(capsys, root) == (status, cases)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("/", "\\\\").encode(),
        lambda text: json.dumps(json.loads(text)["training"]).encode(),
    ],
)
def test_a_datalist_reads_the_same_however_it_was_saved(root, capsys, save):
    text = json.dumps({"training": datalist(["goodé", "blank"])}, indent=2, ensure_ascii=False)
    (root / "clean.json").write_bytes(text.encode())
    (root / "saved.json").write_bytes(save(text))
    clean = check(capsys, root / "clean.json")
    assert (clean[0], len(clean[1])) == (0, 2)
    assert check(capsys, root / "saved.json") == clean


def test_patch_size_and_the_table(root, capsys):
    (root / "list.json").write_text(json.dumps({"validation": datalist(["goodé"]), "test": ["imagesTr/blank.nii.gz"]}))
    assert main(["check", str(root / "list.json"), "--size", "8", "8", "12"]) == 1
    out, err = capsys.readouterr()
    assert all(text in out for text in ("10x10x10", "1: 8", "smaller than the patch", "2 cases: 1 with errors"))
    assert "2/2" in err
    assert main(["check", str(root / "list.json"), "--size", "12", "--padded"]) == 0


def test_unpaired_files_and_bad_entries(root, capsys):
    os.rename(root / "imagesTr/goodé.nii.gz", root / "imagesTr/goodé_0000.nii.gz")
    os.remove(root / "labelsTr/blank.nii.gz")
    _, cases = check(capsys, "--images", root / "imagesTr", "--labels", root / "labelsTr")
    assert (cases["goodé_0000"]["errors"], "no label" in cases["blank"]["errors"][0]) == ([], True)
    (root / "list.json").write_text(json.dumps({"training": [{"img": "a"}, *datalist(["sparse"])]}))
    status, cases = check(capsys, root / "list.json", "--ignore-values", -1)
    assert (status, len(cases["training[0]"]["errors"]), cases["sparse"]["warnings"]) == (1, 1, [])


@pytest.mark.parametrize(("text", "message"), [('{"training": [,]}', "line 1"), ("{}", "lists no cases")])
def test_bad_datalists(tmp_path, capsys, text, message):
    (tmp_path / "list.json").write_text(text)
    assert main(["check", str(tmp_path / "list.json")]) == 2
    assert message in capsys.readouterr().err


def test_real_hippocampus(real_data, capsys):
    folder = real_data / "hippocampus"
    status, cases = check(capsys, "--images", folder / "images", "--labels", folder / "labels")
    assert (status, len(cases)) == (0, 16)
    for case in cases.values():
        counts = np.bincount(np.asarray(nibabel.load(case["labels"][0]).dataobj, int).ravel())
        assert list(case["class_counts"].values()) == counts.tolist()


def checked(root, capsys, **sections):
    (root / "list.json").write_text(json.dumps(sections))
    status = main(["check", str(root / "list.json"), "--json"])
    return status, json.loads(capsys.readouterr().out)["cases"]


@pytest.mark.parametrize(("name", "error"), [("goodé", None), ("gone", "does not exist"), ("nan", "NaN")])
def test_every_key_that_names_a_scan_is_checked(root, capsys, name, error):
    entry = datalist(["goodé"])[0] | {"image2": f"labelsTr/{name}.nii.gz", "fold": 0, "site": "St. Mary"}
    status, (case,) = checked(root, capsys, training=[entry])
    assert status == bool(error) and ['"image2"' in own and error in own for own in case["errors"]] == [True] * status


def test_a_case_in_training_and_validation(root, capsys):
    twin = {"image": "imagesTr/../imagesTr/goodé.nii.gz", "label": "labelsTr/goodé.nii.gz"}
    status, cases = checked(
        root, capsys, training=datalist(["goodé", "goodé"]), validation=[twin, *datalist(["blank"])]
    )
    assert (status, [any("in both" in own for own in case["warnings"]) for case in cases]) == (0, [0, 0, 1, 0])


@pytest.mark.parametrize("more", [{}, {"label": 1}, {"box": [[1] * 6], "label": [0]}, {"box": [], "label": ["nodule"]}])
def test_the_images_of_a_list_without_masks_are_checked(root, capsys, more):
    _, cases = checked(root, capsys, training=[{"image": f"labelsTr/{own}.nii.gz"} | more for own in ("goodé", "nan")])
    assert [case["errors"] for case in cases] == [[], ["the image holds NaN or infinite values"]]
