"""Runs this package and its peers in turn, in one process, and prints the table of docs/performance.md."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import warnings

import monai
import numpy as np
import torch

from monai_fgbg._core.compiling import compile_at_first_use

from .measure import HEADER

GROUPS = (
    "recipes",
    "preparation",
    "port",
    "postprocessing",
    "labels",
    "prediction",
    "first_run",
    "nnunet",
    "chains",
    "scans",
    "crops",
    "batches",
    "regions",
    "disk",
    "zarr_masks",
    "formats",
    "slides",
    "peers",
    "gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="groups to run (default: all)")
    groups = parser.parse_args().only
    warnings.simplefilter("ignore")
    compile_at_first_use()
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads; Python "
        f"{platform.python_version()}, MONAI {monai.__version__}, torch {torch.__version__}, NumPy {np.__version__}\n"
    )
    print(HEADER)
    for group in groups:
        print(f"| **{group.replace('_', ' ')}** | | | | |")
        for row in importlib.import_module(f"benchmarks.{group}").run():
            print(row, flush=True)


if __name__ == "__main__":
    main()
