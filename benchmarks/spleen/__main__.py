"""Trains with MONAI's transforms and with ours from one seed, and writes a table, JSON and a plot."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import torch

from .data import find_cases, write_cases
from .report import Results, plot, remarks, stage_table, table
from .settings import MODES, PRESETS
from .training import train


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spleen", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder in the Decathlon layout (default: ten generated CTs)")
    add("--preset", choices=PRESETS, default="full" if on_gpu else "small", help="default: %(default)s")
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="; ".join(map(": ".join, MODES.items())))
    add("--device", default="cuda" if on_gpu else "cpu")
    add("--out", type=Path, default=Path("spleen_results"), help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace earlier results")
    add("--augment", action="store_true", help="rotate, scale, flip, shift and add noise after the crop")
    add("--no-network", action="store_true", help="only the work outside the network; scores come from the labels")
    overrides = ("steps", "patch", "classes", "seed")
    for name in overrides:
        add(f"--{name}", type=int, help="default: the preset's")
    arguments = parser.parse_args()
    given = {name: getattr(arguments, name) for name in overrides if getattr(arguments, name) is not None}
    given |= {"device": arguments.device, "augment": arguments.augment, "network": not arguments.no_network}
    settings = replace(PRESETS[arguments.preset], **given)
    multiple = 2 ** (len(settings.channels) - 1)
    if settings.steps < 1 or settings.patch < multiple or settings.patch % multiple:
        parser.error(f"--steps must be positive, and --patch a multiple of {multiple}")
    if (arguments.out / "results.json").exists() and not arguments.overwrite:
        parser.error(f"{arguments.out} holds earlier results; choose another --out, or add --overwrite")

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            cases = find_cases(arguments.data) if arguments.data else write_cases(Path(scratch))
        except (OSError, ValueError) as error:
            parser.error(str(error))
        source = arguments.data.name if arguments.data else "generated CTs"
        title = f"{source}: {len(cases)} case(s), {settings.steps} steps of {settings.patch}^3 on {settings.device}"
        print(title, flush=True)
        for mode in arguments.modes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[mode] = process.submit(train, cases, mode, settings).result()
            print(f"{mode} is done", flush=True)

    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.json").write_text(json.dumps({"settings": asdict(settings), "modes": results}, indent=2))
    plot(results, title, arguments.out / "results.png")
    print(stage_table(results))
    if settings.network:
        _print_training(results, settings.device, len(cases))
    print(f"Wrote results.json and results.png to {arguments.out}.")


def _print_training(results: Results, device: str, cases: int) -> None:
    print(f"\n{table(results)}")
    for remark in remarks(results):
        print(remark)
    if cases == 1:
        print("There is one case, so Dice is measured on the case that was trained on.")
    if device == "cpu":
        print("On a CPU the network takes nearly all the time, and hides that of the batches. See --no-network.")
    else:
        print("A GPU adds floats in no fixed order, so losses can differ although the batches are equal.")


if __name__ == "__main__":
    main()
