"""What is in one case, and what about it would break or skew training."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import nibabel
import numpy as np

from .._core.names import digits
from .._core.urls import without_secrets
from ..index.blocks import flatten, map_blocks
from ..index.fgbg import compact_fgbg
from ..index.masks import LabelRule
from ..index.runs import find_runs
from ..rules.files import sheared_affine
from ..volumes.formats.nifti import nibabel_image
from ..volumes.volume import Volume
from .dataset import CaseFiles, CaseList, name_of
from .flags import Options
from .grids import grid_mismatch
from .scans import is_read_rows_first, one_line, open_files


@dataclass
class Findings:
    """What ``monai-fgbg check`` found in one case. Its fields are those of the JSON output."""

    case: str
    images: list[str]
    labels: list[str]
    shape: list[int] | None = None
    channels: int | None = None
    class_counts: dict[str, int] = field(default_factory=dict)
    index_bytes: int | None = None
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Settings(NamedTuple):
    """The flags of ``monai-fgbg check`` that apply to each case."""

    size: Sequence[int] | None
    padded: bool
    rule: LabelRule
    image_options: Options
    label_options: Options
    is_read_by_itk: bool


def inspect_case(case: CaseFiles, settings: Settings) -> Findings:
    """Open the files of `case`, and report what they hold and what is wrong with them."""
    images, labels = ([without_secrets(name_of(path)) for path in paths] for paths in (case.images, case.labels))
    report = Findings(case.title, images, labels)
    if case.problem:
        report.errors.append(case.problem)
    image = label = None
    if case.images:
        with _noting_errors(report):
            image = open_files(case.images, settings.image_options, case.labels)
            report.shape, report.channels = list(image.shape[1:]), image.shape[0]
            _require_finite(image, "the image")
    for key, paths in case.others:
        with _noting_errors(report, f'"{key}": '):
            _require_finite(open_files(paths, settings.image_options, case.images), "it")
    if case.labels:
        with _noting_errors(report):
            label = open_files(case.labels, settings.label_options, case.images)
            report.shape = list(label.shape[1:])
            if image is not None and (mismatch := grid_mismatch(image, label)):
                report.errors.append(f"mismatched grids: {mismatch}")
            pairs = (case.images, case.labels), (case.labels, case.images)
            if image is not None and any(is_read_rows_first(*pair) for pair in pairs):
                report.warnings.append("LoadImaged would transpose the picture; read it with reverse_indexing=False")
            _inspect_label(label, settings.rule, report)
    if settings.is_read_by_itk and not any(error.startswith("unreadable") for error in report.errors):
        report.errors += filter(None, map(_why_itk_refuses, (*report.images, *report.labels)))
    if report.shape and settings.size and (label is not None or not case.section.lower().startswith("test")):
        _compare_with_patch(report.shape, list(settings.size), settings.padded, report)
    return report


def compare_with_dataset(dataset: CaseList, reports: Sequence[Findings]) -> None:
    """Add errors for the channels that a case lacks, and for label values that the dataset does not name."""
    numbers = [case.channel_numbers() for case in dataset.cases]
    expected = set(dataset.channels or ()) or set().union(*numbers)
    count = len(dataset.channels) if dataset.channels else max([report.channels or 0 for report in reports], default=0)
    for own, report in zip(numbers, reports):
        is_complete = report.channels == count and own == set(range(len(own)))  # one picture can hold three channels
        if own and (lacking := sorted(expected - own)) and not is_complete:
            report.errors.append(f"it lacks the channels {lacking}; it has {sorted(own)}")
        elif report.channels not in (None, count):
            owner = "the dataset names" if dataset.channels else "other cases have"
            report.errors.append(f"it has {report.channels} channel(s), but {owner} {count}")
        if dataset.labels and (unnamed := [value for value in report.class_counts if int(value) not in dataset.labels]):
            report.errors.append(f"the dataset does not name the label values {', '.join(unnamed[:10])}")


def warn_of_shared_cases(cases: Sequence[CaseFiles], reports: Sequence[Findings]) -> None:
    """Add a warning to each case of a validation or test list whose images are in a training list too."""
    names = [tuple(map(os.path.realpath, case.images)) for case in cases]
    trained = {own: case.section for own, case in zip(names, cases) if case.section.lower().startswith("train")}
    for own, case, report in zip(names, cases, reports):
        if own in trained and case.section.lower().startswith(("val", "test")):
            report.warnings.append(f'it is in both "{trained[own]}" and "{case.section}", which flatters its score')


def _why_itk_refuses(name: str) -> str | None:
    if not (name.lower().endswith((".nii", ".nii.gz")) and os.path.isfile(name)):
        return None
    with nibabel.imageglobals.LoggingOutputSuppressor():
        header = nibabel_image(name).header  # MONAI's reader may replace a sheared sform
    return sheared_affine.test(name, header.get_best_affine(), bool(header["qform_code"]))


def _require_finite(scan: Volume, name: str) -> None:
    if not all(map_blocks(lambda _, block: block.dtype.kind != "f" or np.isfinite(block).all(), (scan,))):
        raise ValueError(f"{name} holds NaN or infinite values")


@contextmanager
def _noting_errors(report: Findings, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError) as error:
        report.errors.append(f"{prefix}unreadable: {one_line(error)}")
    except (ValueError, MemoryError) as error:
        report.errors.append(prefix + one_line(error))


def _inspect_label(label: Volume, rule: LabelRule, report: Findings) -> None:
    def count(_: int, block: np.ndarray) -> tuple[np.ndarray, ...]:
        lengths, values = find_runs(flatten(block))[1:]
        by_channel = [[np.count_nonzero(channel) for channel in block if len(block) > 1]]
        return (*_totals(values, lengths), np.array(by_channel, np.int64))

    *found, by_channel = map(np.concatenate, zip(*map_blocks(count, (label,))))
    values, counts = _totals(*found)
    whole = (
        np.isfinite(values) & (values == np.floor(values)) if values.dtype.kind == "f" else np.ones(len(values), bool)
    )
    if label.shape[0] == 1:
        report.class_counts = {str(int(value)): int(n) for value, n in zip(values[whole], counts[whole])}
    else:
        report.class_counts = {str(at): int(n) for at, n in enumerate(by_channel.sum(axis=0))}

    heeded = ~rule.is_ignored(values) if rule.ignored else np.ones(len(values), bool)
    nan = np.isnan(values) & heeded
    fractional = ~whole & ~nan & heeded
    if fractional.any():
        report.errors.append(
            f"fractional label values, such as {digits(values[fractional][0])}; resample with 'nearest'"
        )
    if (negative := values[whole & heeded & (values < 0)]).size:
        report.warnings.append(f"the label value {digits(negative[0])} counts as foreground; see --ignore-values")
    if nan.any():
        report.errors.append(f"the label holds NaN in {int(counts[nan].sum())} voxels")
        return
    foreground, background = compact_fgbg(label, None, 0.0, rule)
    report.index_bytes = foreground.nbytes + background.nbytes
    if not len(foreground):
        report.warnings.append("no foreground")
    if not len(background):
        report.warnings.append("no background")


def _totals(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, rows = np.unique(values, return_inverse=True)
    return distinct, np.bincount(rows, counts, len(distinct))


def _compare_with_patch(shape: list[int], size: list[int], padded: bool, report: Findings) -> None:
    size = size * len(shape) if len(size) == 1 else size
    if len(size) != len(shape):
        report.errors.append(f"the patch {size} and the shape {shape} differ in their number of axes")
    elif any(patch > length for patch, length in zip(size, shape)):
        (report.warnings if padded else report.errors).append(f"smaller than the patch {size}; it needs pad_mode")
