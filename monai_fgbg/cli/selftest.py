"""Check each folded step and the loader against MONAI on this machine, and time a few recipes."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import platform
import sys
from contextlib import suppress

import torch

from .. import __version__
from .._core.compiling import compile_at_first_use
from .._core.tables import aligned
from ..kernels.backend import kernels_in_use
from ..loader.devices import checked_device
from .trials import loader_differences, nnunet_differences, step_differences, timings, whole_differences


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu, cuda or cuda:1 (default: cuda if there is one)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(arguments: argparse.Namespace) -> int:
    device = _device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    compile_at_first_use()
    print("This takes about two minutes if the kernels have yet to be compiled.", file=sys.stderr)
    checks = dict(
        [*step_differences(device), *whole_differences(), *loader_differences(device), *nnunet_differences(device)]
    )
    kernels_in_use(device)  # which validates them, so that the timings leave that out
    measured = dict(timings(device))
    times = {name: own.milliseconds for name, own in measured.items()}
    peaks = {name: own.gpu_megabytes for name, own in measured.items() if own.gpu_megabytes is not None}
    kernels, faults = kernels_in_use(device)
    checks |= {f"the kernel for each {variant}": fault for variant, fault in faults.items()}
    differences = {name: difference for name, difference in checks.items() if difference}
    versions = _versions(device)
    if arguments.json:
        report = {"versions": versions, "kernels": kernels, "checks": len(checks), "differences": differences}
        print(json.dumps(report | {"milliseconds": times, "peak GPU megabytes": peaks}, indent=2))
    else:
        columns = {"ours": "ours", "host": "the host's time", "MONAI": "MONAI"}
        rows = [
            (name, *(f"{own[who]:,.1f} ms" for who in columns), *([f"{peaks[name]:,.0f} MB"] if peaks else []))
            for name, own in times.items()
        ]
        for table in (
            [*versions.items()],
            [("kernel", "in use"), *kernels.items()],
            [("batch", *columns.values(), *["our peak of reserved GPU memory"] * bool(peaks)), *rows],
        ):
            print(*aligned(table), "", sep="\n")
        for name, difference in differences.items():
            print(f"DIFFERENT: {name}: {difference}")
        print(f"{len(checks) - len(differences)} of {len(checks)} checks pass on {device}.")
    return 1 if differences else 0


def _device(name: str) -> torch.device:
    try:
        device = checked_device(name)
        assert device is not None
        torch.zeros(1, device=device).cpu()
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"--device {name} cannot be used: {str(error).splitlines()[0]:.200}") from error
    return device


def _versions(device: torch.device) -> dict[str, str]:
    versions = {"monai_fgbg": __version__, "Python": platform.python_version(), "system": platform.platform()}
    for name in ("monai", "torch", "numpy", "numba", "triton"):
        versions[name] = "not installed"
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    about = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    return versions | {"device": f"{device} ({about})"}
