"""``monai-fgbg compile`` leaves no kernel for a later run."""

import importlib
import os
import pkgutil
import subprocess
import sys

import pytest
from numba.core.dispatcher import Dispatcher

from monai_fgbg.kernels.backends import numba as kernels


@pytest.mark.slow
def test_each_kernel_is_on_disk_afterwards(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "monai_fgbg", "compile"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert str(tmp_path) in done.stdout and "does this ahead" not in done.stderr
    wanted = {
        f"{module.name}.{name}"
        for module in pkgutil.iter_modules(kernels.__path__)
        for name, value in vars(importlib.import_module(f"{kernels.__name__}.{module.name}")).items()
        if isinstance(value, Dispatcher)
        and value.py_func.__module__.endswith(module.name)
        and value.targetoptions.get("inline") != "always"
    }
    assert len(wanted) > 40
    assert wanted - {path.name.partition("-")[0] for path in tmp_path.rglob("*.nbc")} == set()
