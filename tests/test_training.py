"""The training benchmark and the torchrun example, at their smallest."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

from benchmarks.spleen.report import remarks
from examples.train_ddp import make_loader
from tests.helpers import AFFINE, KEYS, blobs, in_children

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture
def folder(tmp_path):
    """Six copies of one case, so that only their seeds can make two ranks differ."""
    for key, array in zip(KEYS, blobs((24, 24, 24))):
        (tmp_path / f"{key}s").mkdir()
        for number in range(6):
            nibabel.save(nibabel.Nifti1Image(array[0], np.eye(4)), tmp_path / f"{key}s/{number}.nii.gz")
    return tmp_path


def two_ranks(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    flags = [f"--images={folder}/images", f"--labels={folder}/labels", f"--cache-dir={folder}/cache", "--size=8"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, *launcher, ROOT / "examples/train_ddp.py", *flags]
    lines = subprocess.check_output(command, env=environment, text=True, timeout=300).splitlines()
    return sorted((json.loads(line) for line in lines if line.startswith("{")), key=lambda rank: rank["rank"])


def test_two_ranks_share_one_cache(folder):
    def die_while_preparing():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        make_loader(folder / "images", folder / "labels", folder / "cache", 8, torch.device("cpu"), 0)

    assert in_children(die_while_preparing) == [-signal.SIGKILL]
    assert list(folder.rglob("*.part"))

    first = two_ranks(folder)
    stored = {path: path.stat().st_mtime_ns for path in folder.rglob("*.fgbg")}
    again = two_ranks(folder)
    assert len(stored) == 6 and stored == {path: path.stat().st_mtime_ns for path in stored}
    assert first[0]["first_centers"] != first[1]["first_centers"]
    assert again == first
    assert not list(folder.rglob("*.part"))


def test_every_mode_of_the_benchmark_has_the_same_batches(folder):
    shutil.move(folder / "images", folder / "imagesTr")
    shutil.move(folder / "labels", folder / "labelsTr")
    flags = [
        f"--data={folder}",
        f"--out={folder}/out",
        "--preset=hippocampus",
        "--steps=4",
        "--patch=12",
        "--device=cpu",
    ]
    subprocess.run([sys.executable, "-m", "benchmarks.spleen", *flags], cwd=ROOT, check=True)
    modes = json.loads((folder / "out/results.json").read_text())["modes"]
    assert len(set(modes["monai"]["losses"])) == 4
    assert modes["monai"]["losses"] == modes["drop-in"]["losses"] == modes["tuned"]["losses"]
    checksums = [mode["batch_checksums"] for name, mode in modes.items() if name != "loader"]
    assert checksums == [checksums[0]] * 3
    assert len({image for image, _ in checksums[0]}) == 4
    assert np.isfinite(modes["loader"]["losses"]).all()
    assert (folder / "out/results.png").stat().st_size > 5000


def test_a_run_that_learned_nothing_is_called_so():
    runs = {"good": (0.9, 0.1), "blank": (0.0, 1.0), "diverged": (np.nan, np.nan)}
    said = list(remarks({mode: {"dice_before": 0.02, "dice": d, "losses": [loss]} for mode, (d, loss) in runs.items()}))
    assert [("learned nothing" in line, "blank" in line) for line in said] == [
        (True, True),
        (False, False),
        (True, False),
    ]


@pytest.mark.slow
def test_the_decathlon_example_predicts_on_the_original_grid(tmp_path):
    for number in range(3):
        label = blobs((9, 12, 7), number)[1][0]
        noise = np.random.default_rng(number).normal(7, 2, label.shape)
        for kind, voxels in (("imagesTr", label * 50 + noise), ("labelsTr", label)):
            (tmp_path / kind).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), tmp_path / kind / f"case{number}.nii.gz")
    flags = [tmp_path, "--out", tmp_path / "out", "--size", "12", "--spacing", "1.4", "--steps", "80"]
    said = subprocess.check_output([sys.executable, "examples/decathlon.py", *flags], cwd=ROOT, text=True)
    found, expected = (nibabel.load(tmp_path / kind / "case0.nii.gz") for kind in ("out", "labelsTr"))
    np.testing.assert_allclose(found.affine, AFFINE, atol=1e-5)
    # On any other grid, a third of the voxels would agree.
    assert (found.get_fdata() == expected.get_fdata()).mean() > 0.6 and float(said.split()[-1]) > 0.55
