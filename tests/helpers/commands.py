"""Running the commands, and datasets for them."""

import csv
import json
import sys

import nibabel
import numpy as np
import pytest

from monai_fgbg.cli import main
from tests.helpers import write_cases

GOOD = np.zeros((10, 10, 10), np.float32)
GOOD[2:4, 2:4, 2:4], GOOD[7, 7, 7] = 1, 2


def check(capsys, *arguments):
    status = main(["check", "--json", *map(str, arguments)])
    return status, {case["case"].split(".")[0]: case for case in json.loads(capsys.readouterr().out)["cases"]}


def check_one(capsys, folder, image, label, *flags):
    (folder / "list.json").write_text(json.dumps([{"image": image, "label": label}]))
    (case,) = check(capsys, folder / "list.json", *flags)[1].values()
    return case


def sample(out, *flags, **files):
    return main(["sample", "--out", str(out), *(f"--{key}={path}" for key, path in files.items()), *map(str, flags)])


def rows(out):
    with open(out / "centers.csv") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def files(tmp_path):
    return write_cases(tmp_path, 1)[0]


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


def set_for_nnunet(monkeypatch, name, value):
    """Set an environment variable. Older releases read their folders at import, and each module keeps a copy."""
    monkeypatch.setenv(name, value)
    for module in [module for path, module in sys.modules.items() if path.startswith("nnunetv2.")]:
        if type(vars(module).get(name, 0)) in (str, type(None)):
            monkeypatch.setattr(module, name, value)
