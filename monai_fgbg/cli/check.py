"""Report, for each case of a dataset, what would break or skew patch-based training."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from .._core.optional import progress_bar
from .._core.tables import aligned
from ..index.masks import LabelRule
from .datalist import read_datalist
from .dataset import CaseList
from .flags import add_file_arguments, check_size, file_options
from .folders import cases_in_folders
from .inspection import Findings, Settings, compare_with_dataset, inspect_case, warn_of_shared_cases

CLASSES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "datalist",
        type=Path,
        nargs="?",
        help="a MONAI datalist, or the folder or dataset.json of a Decathlon or nnU-Net set",
    )
    add("--root", type=Path, help="where the datalist's relative paths start (default: its folder)")
    add("--images", type=Path, help="a folder of images, in place of a datalist")
    add("--labels", type=Path, help="the folder of their labels, with the same names")
    add("--size", type=int, nargs="+", help="the patch size to compare with: one length, or one per axis")
    add("--padded", action="store_true", help="training uses pad_mode, so a small case is only a warning")
    add("--ignore-values", type=float, nargs="+", help="label values that are neither foreground nor background")
    add("--label-channels", type=int, nargs="+", help="the label channels that are foreground")
    add("--json", action="store_true", help="print JSON instead of a table")
    add_file_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_size(arguments.size)
    options, dataset = file_options(arguments), _dataset(arguments)
    ignored = [*(arguments.ignore_values or ()), *([] if dataset.ignored is None else [dataset.ignored])]
    rule = LabelRule.from_options(arguments.label_channels, ignored or None)
    settings = Settings(arguments.size, arguments.padded, rule, *options, dataset.is_read_by_itk)
    reports = [
        inspect_case(case, settings) for case in progress_bar(dataset.cases, len(dataset.cases), "Checking", "cli")
    ]
    compare_with_dataset(dataset, reports)
    warn_of_shared_cases(dataset.cases, reports)
    named = {name: names for name in ("channels", "labels") if (names := getattr(dataset, name))}
    failed, warned = (sum(bool(getattr(report, kind)) for report in reports) for kind in ("errors", "warnings"))
    if arguments.json:
        summary = {"cases_with_errors": failed, "cases_with_warnings": warned}
        print(json.dumps({"cases": [asdict(report) for report in reports], **named, **summary}, indent=2))
    else:
        for name, names in named.items():
            print(f"{name}: {', '.join(f'{number} {text}' for number, text in names.items())}")
        _print_table(reports)
        print(f"\n{len(reports)} cases: {failed} with errors, {warned} with warnings.")
    return 1 if failed else 0


def _dataset(arguments: argparse.Namespace) -> CaseList:
    if arguments.datalist and not (arguments.images or arguments.labels):
        return read_datalist(arguments.datalist, arguments.root)
    if arguments.images and arguments.labels and not arguments.datalist:
        return CaseList(cases_in_folders(arguments.images, arguments.labels))
    raise ValueError("Give either a datalist, or both --images and --labels.")


def _print_table(reports: Sequence[Findings]) -> None:
    rows = [("case", "status", "shape", "index", "voxels per class"), *map(_row, reports)]
    for line, report in zip(aligned(rows), (None, *reports)):
        print(line)
        for kind, problems in (("error", report.errors), ("warning", report.warnings)) if report else ():
            for problem in problems:
                print(f"    {kind}: {problem}")


def _row(report: Findings) -> tuple[str, ...]:
    counts = [f"{value}: {count:,}" for value, count in report.class_counts.items()]
    if len(counts) > CLASSES_SHOWN:
        counts[CLASSES_SHOWN:] = [f"and {len(counts) - CLASSES_SHOWN} more"]
    return (
        report.case,
        "ERROR" if report.errors else "warning" if report.warnings else "ok",
        "x".join(map(str, report.shape or "-")),
        "-" if report.index_bytes is None else f"{report.index_bytes / 1000:,.1f} kB",
        "  ".join(counts) or "-",
    )
