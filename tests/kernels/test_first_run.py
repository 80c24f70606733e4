"""Plain code stands in for a kernel until compiling pays, and no result shows which of the two has run."""

import importlib
import os
import pickle
import subprocess
import sys
import types

import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from monai_fgbg._core import compiled, compiling
from monai_fgbg.index import blocks, fgbg
from monai_fgbg.kernels import coded, grid_sample
from monai_fgbg.kernels.backends.numba import backend
from tests.helpers import KEYS, ROOT, assert_same
from tests.helpers.scans import AFFINES, write_case

KERNEL = """
from monai_fgbg._core.compiled import kernel

__name__ = "monai_fgbg.doubling"

@kernel()
def doubled(value):
    return 2 * value
"""


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Gives a function that says whether a kernel has done its work, of which plain code takes 0.1 s by the clock."""
    (tmp_path / "doubling.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    clock = [0.0]
    monkeypatch.setattr(compiling, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(compiling, "PLAIN_SECONDS", 0.25)
    assert compiled.has_numba()

    def start():
        monkeypatch.setattr(compiling, "_seconds_spent", {})
        monkeypatch.setattr(compiling, "_firsts", {})
        module = importlib.import_module("doubling")
        monkeypatch.setitem(sys.modules, module.__name__, sys.modules.pop("doubling"))

        def work(value, on_kernel):
            clock[0] += 0.1
            assert not on_kernel or module.doubled(value) == 2 * value
            return on_kernel

        return lambda value=1: compiling.on_kernels_if(True, lambda on_kernel: work(value, on_kernel))

    return start


def test_a_kernel_is_compiled_once_plain_code_has_cost_enough_and_is_then_used_at_once(new_process, caplog):
    used_kernel = new_process()
    assert [used_kernel() for _ in range(2)] == [False, False] and not caplog.text
    assert [used_kernel() for _ in range(3)] == [False, True, True]
    assert caplog.text.count("monai-fgbg compile") == 1
    assert not used_kernel(1.5)  # each signature has to pay by itself
    assert new_process()()


def test_short_runs_add_up(new_process):
    assert [new_process()() for _ in range(5)] == [False, False, False, True, True]


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"\xff"), lambda path: (path.unlink(), path.mkdir())])
def test_a_note_that_cannot_be_read_or_written_only_puts_off_the_compiling(new_process, tmp_path, damage):
    new_process()()
    (note,) = tmp_path.glob("__pycache__/*.seconds")
    damage(note)
    used_kernel = new_process()
    assert [used_kernel() for _ in range(4)] == [False, False, False, True]


def training_chain(padding="border"):
    steps = [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.ScaleIntensityRangePercentilesd("image", 2, 98, -1, 1, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        mt.Orientationd(KEYS, "RAS", labels=("LR", "PA", "IS")),
        mt.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=("bilinear", "nearest"), padding_mode=padding),
        mt.NormalizeIntensityd("image"),
        mt.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=16, image_key="image"),
        mt.RandFlipd(KEYS, 0.5, 0),
        mt.RandRotate90d(KEYS, 0.5),
        mt.RandScaleIntensityd("image", 0.3, 0.5),
        mt.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]
    return ours.accelerate(steps).set_random_state(0)


@pytest.mark.parametrize("padding", ["border", "zeros"])
@pytest.mark.parametrize("dtype", ["<i2", "<f4"])
@pytest.mark.parametrize("grid", AFFINES)
def test_plain_code_gives_the_bits_of_the_kernels(grid, dtype, padding, tmp_path, monkeypatch, folds_small_cases):
    monkeypatch.setattr(blocks, "COMPILED_VOXELS", 0)
    case = write_case(tmp_path, grid, dtype)
    expected, stood_in = training_chain(padding)(case), set()
    for module in (coded, grid_sample, fgbg, backend):

        def plain(can_use_kernels, work, module=module):
            stood_in.update([module] if can_use_kernels else [])
            return work(False)

        monkeypatch.setattr(module, "on_kernels_if", plain)
    found = training_chain(padding)(case)
    assert stood_in >= {coded, backend} and (grid_sample in stood_in or grid_sample._fuses(torch.float64) is None)
    for key in KEYS:
        assert all(torch.equal(mine[key], theirs[key]) for mine, theirs in zip(found, expected, strict=True))


@pytest.mark.parametrize("is_fused", [True, False])
def test_the_rounding_of_torchs_grid_is_told_without_a_kernel(is_fused, monkeypatch):
    exact = torch.nn.functional.affine_grid

    def affine_grid(theta, size, align_corners):
        if len(size) == 4:
            return exact(theta, size, align_corners)
        base = exact(torch.eye(3, 4)[None], size, align_corners)
        total = torch.zeros_like(base)
        for axis in range(3):  # a product of two float32 is exact in float64
            product = base[..., axis, None].double() * theta[0, :, axis].double()
            total = (total + (product if is_fused else product.float())).float()
        return total + theta[0, :, 3]

    def blend(cell, places, sampling):
        shares = [(1 - share, share) for share in (((places + 1) * 2 - 1) / 2).unbind(-1)]
        weights = (shares[0][i] * shares[1][j] * shares[2][k] for k, j, i in np.ndindex(2, 2, 2))
        return sum(weight * value for weight, value in zip(weights, cell.ravel()))[None]

    monkeypatch.setattr(torch.nn.functional, "affine_grid", affine_grid)
    monkeypatch.setattr(grid_sample, "_grid_sample", blend)  # the installed one may round in a third way
    assert grid_sample._fuses.__wrapped__(torch.float32) is is_fused


@pytest.mark.slow
def test_a_first_run_compiles_nothing_and_gives_the_same_patches(tmp_path, folds_small_cases):
    case = write_case(tmp_path, "flipped", shape=(70, 60, 40))
    script = f"""
import pickle, sys
from monai_fgbg._core import compiling
from {__name__} import training_chain
compiling.PLAIN_SECONDS = 1000  # whatever the load on this machine
with open(sys.argv[1], "wb") as file:
    pickle.dump(training_chain()({case!r}), file)
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    subprocess.run([sys.executable, "-c", script, tmp_path / "patches"], check=True, env=environment, cwd=ROOT)
    assert [*tmp_path.rglob("*.seconds")]
    assert not [*tmp_path.rglob("*.nbc")] or grid_sample._fuses(torch.float64) is None
    assert_same(pickle.loads((tmp_path / "patches").read_bytes()), training_chain()(case))
