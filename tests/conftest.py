import gc
import inspect
import os
import re
import sys
from itertools import groupby
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from monai.data import set_track_meta

from monai_fgbg._core.compiling import compile_at_first_use
from monai_fgbg.index import blocks, content, fgbg
from monai_fgbg.loader import summary
from tests.helpers.commands import files, raw  # noqa: F401 (fixtures)
from tests.helpers.rules import any_size  # noqa: F401
from tests.helpers.scans import folds_small_cases  # noqa: F401

FORKING = re.compile(r'"fork"|os\.fork|in_children|num_fds|def test_\w*fork')

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=80, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=15)
settings.load_profile("seeded")
compile_at_first_use()  # the cases of tests are so small that plain code would stand in for the kernels


def pytest_addoption(parser):
    parser.addoption("--max-parameter-sets", type=int, help="run at most so many for each test, evenly spaced")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if most := config.getoption("--max-parameter-sets"):
        tests = [list(sets) for _, sets in groupby(items, lambda item: (item.path, item.originalname))]
        kept = dict.fromkeys(sets[at * len(sets) // most] for sets in tests for at in range(most))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # else each full garbage collection walks through all that torch and MONAI have imported


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device; ./runtests.sh --simulated-gpu runs it on a simulated one")
    if sys.platform != "linux" and FORKING.search(inspect.getsource(item.function)):
        pytest.skip("it forks, which Windows cannot do, and macOS not safely")


@pytest.fixture(autouse=True)
def metadata_is_tracked():
    yield
    set_track_meta(True)


@pytest.fixture(autouse=True)
def a_summary_counts_the_classes_of_one_batch(monkeypatch):
    monkeypatch.setattr(summary, "_MOST_SECONDS", 0)


@pytest.fixture
def real_data():
    if not os.environ.get("MONAI_FGBG_DATA"):
        pytest.skip("MONAI_FGBG_DATA does not name the folder of real scans")
    return Path(os.environ["MONAI_FGBG_DATA"])


@pytest.fixture(
    params=[False, True, pytest.param("compiled", marks=pytest.mark.slow)], ids=["one block", "many blocks", "compiled"]
)
def any_block_size(request, monkeypatch):
    """Sends small inputs down the threaded, block by block path too, and through the Numba kernels."""
    monkeypatch.setattr(blocks, "COMPILED_VOXELS", 0 if request.param == "compiled" else 2**62)
    if request.param:
        monkeypatch.setattr(blocks, "BLOCK_VOXELS", 37)
        monkeypatch.setattr(content, "BLOCK_VOXELS", 150)
        monkeypatch.setattr(fgbg, "SMALL_VOXELS", 0)
