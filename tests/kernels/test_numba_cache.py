"""Compiled kernels on disk are used again, but never when they are stale or damaged."""

import ast
import errno
import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from monai_fgbg._core import numba_cache
from tests.helpers import ROOT

KERNEL = """
from monai_fgbg._core.compiled import kernel
from kernel_constants import FACTOR

@kernel()
def scaled(value):
    return value * FACTOR
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Imports a kernel anew, as another process would, and gives its result and whether it had to be compiled."""
    (tmp_path / "kernel_module.py").write_text(KERNEL)
    (tmp_path / "kernel_constants.py").write_text("FACTOR = 2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr(numba_cache, "source_files", lambda: sorted(tmp_path.glob("*.py")))

    def run():
        numba_cache._hash_of_sources.cache_clear()
        scaled = importlib.import_module("kernel_module").scaled
        result = scaled(1), bool(scaled.stats.cache_misses)
        del sys.modules["kernel_module"], sys.modules["kernel_constants"]
        return result

    yield run
    numba_cache._hash_of_sources.cache_clear()


def test_a_change_in_another_file_compiles_again_and_removes_the_old_code(run, tmp_path):
    assert [run(), run()] == [(2, True), (2, False)]
    (tmp_path / "kernel_constants.py").write_text("FACTOR = 3")
    assert [run(), run()] == [(3, True), (3, False)]
    assert len([*tmp_path.glob("__pycache__/*")]) == 1


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-100], lambda data: bytes(len(data))])
def test_a_damaged_file_is_replaced(run, tmp_path, damage):
    run()
    (stored,) = tmp_path.glob("__pycache__/*")
    stored.write_bytes(damage(stored.read_bytes()))
    assert [run(), run()] == [(2, True), (2, False)]


def test_a_full_disk_only_costs_a_compilation(run, tmp_path, monkeypatch):
    def fail(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert [run(), run()] == [(2, True), (2, True)]
    assert not [*tmp_path.glob("__pycache__/*")]


def test_the_hash_covers_each_file_from_which_a_kernel_imports():
    with_kernels = [
        path
        for path in (ROOT / "monai_fgbg").rglob("*.py")
        if any("kernel" in [name.name for name in node.names] for node in imports_of(path))
    ]
    assert len(with_kernels) > 5
    for path in with_kernels:
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        names = [
            importlib.util.resolve_name("." * node.level + (node.module or name.name), package)
            for node in imports_of(path)
            for name in node.names
        ]
        used = {path, *(Path(importlib.util.find_spec(name).origin) for name in names)}
        assert not used - set(numba_cache.source_files()), path


def imports_of(path):
    return [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom) and node.level]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "has_kernels"),
    [
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", False),
        ("import numba.core.caching as c; c.FunctionCache.__init__ = lambda *_: None", True),
    ],
)
def test_a_numba_that_is_turned_off_or_has_another_cache(setup, has_kernels):
    script = f"""
import os
{setup}
import monai.transforms as mt, torch, monai_fgbg
from monai_fgbg._core.compiled import has_numba
chain = mt.Compose([mt.RandSpatialCropd("image", 8), mt.RandFlipd("image", 1)])
case = {{"image": torch.rand(1, 9, 9, 9)}}
assert torch.equal(monai_fgbg.accelerate(chain)(case)["image"], chain(case)["image"]) and has_numba() == {has_kernels}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
