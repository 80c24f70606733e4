import json

import pytest

from monai_fgbg.cli import main, trials
from monai_fgbg.compiler.verify import whole_trials
from monai_fgbg.kernels.backends.numba import backend, batches
from monai_fgbg.ops.registry import examples
from tests.helpers import IS_SIMULATED, needs_cuda


@pytest.fixture
def brief(monkeypatch):
    steps = trials.examples
    monkeypatch.setattr(trials, "examples", lambda rank: {name: steps(rank)[name] for name in ("rotation", "smooth")})
    flip = [trial for trial in whole_trials() if trial[0] == "flip"]
    monkeypatch.setattr(trials, "whole_trials", lambda: flip)
    for name, value in {"TIMED_SHAPE": (24, 24, 16), "TIMED_PATCH": 4, "SECONDS": 0, "DRAWS": 2}.items():
        monkeypatch.setattr(trials, name, value)


@pytest.mark.slow
def test_all_agrees_on_the_cpu(capsys):
    assert main(["selftest", "--device", "cpu"]) == 0
    said = capsys.readouterr().out
    count = 2 * len(examples(3)) + len([*whole_trials()]) + 2
    assert f"{count} of {count} checks pass on cpu." in said and "Numba" in said and "rotated" in said


@needs_cuda
def test_all_agrees_on_a_gpu(capsys, request):
    if IS_SIMULATED:
        request.getfixturevalue("brief")
    assert main(["selftest", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["device"].startswith("cuda:0") and report["differences"] == {}
    assert report["kernels"]["filter of float32 to float32"] == "Triton"
    assert report["kernels"]["linear warp of labels of int8 to int16"] == "Triton"
    assert min(report["peak GPU megabytes"].values()) > 0
    assert all(min(own.values()) > 0 for own in report["milliseconds"].values())


@pytest.mark.slow
def test_a_wrong_kernel_is_named(brief, monkeypatch, capsys):
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda jobs: run([job._replace(linear=False) for job in jobs]))
    assert main(["selftest", "--device", "cpu", "--json"]) == 1
    wrong = ["rotation, 3D", "rotation, 2D", "the loader", "the kernels for nnU-Net"]
    assert list(json.loads(capsys.readouterr().out)["differences"]) == wrong


@pytest.mark.slow
def test_a_wrong_kernel_for_nnunet_is_named(brief, monkeypatch, capsys):
    monkeypatch.setattr(batches, "warp_label", lambda block, matrix, fill, out: out.fill(1))
    assert main(["selftest", "--device", "cpu", "--json"]) == 1
    assert list(json.loads(capsys.readouterr().out)["differences"]) == ["the kernels for nnU-Net"]


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there(name, capsys):
    assert main(["selftest", "--device", name]) == 2
    assert capsys.readouterr().err.count("\n") == 1
