"""What is in one case, and what about it would break or skew training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from .._core.arrays import to_numpy
from ..index.blocks import flatten, map_blocks
from ..index.fgbg import compact_fgbg
from ..index.masks import LabelRule
from ..index.runs import find_runs
from .datalist import Case
from .loading import grid_mismatch, load, one_line


@dataclass
class Report:
    """Its fields are those of the JSON output."""

    case: str
    images: list[str]
    labels: list[str]
    shape: list[int] | None = None
    class_counts: dict[str, int] = field(default_factory=dict)
    index_bytes: int | None = None
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def inspect_case(case: Case, size: Sequence[int] | None, padded: bool, rule: LabelRule) -> Report:
    report = Report(case.title, list(map(str, case.images)), list(map(str, case.labels)))
    if case.problem:
        report.errors.append(case.problem)
    image, label = (_try_to_load(paths, report) for paths in (case.images, case.labels))
    if image is not None and not np.isfinite(to_numpy(image)).all():
        report.errors.append("the image holds NaN or infinite values")
    if image is not None and label is not None and (mismatch := grid_mismatch(image, label)):
        report.errors.append(f"mismatched grids: {mismatch}")
    if (either := image if label is None else label) is not None:
        report.shape = list(either.shape[1:])
    if label is not None:
        try:
            _inspect_label(label, rule, report)
        except ValueError as error:
            report.errors.append(one_line(error))
        if size:
            _compare_with_patch(list(label.shape[1:]), list(size), padded, report)
    return report


def _try_to_load(paths: Sequence[Path], report: Report) -> MetaTensor | None:
    try:
        return load(paths) if paths else None
    except OSError as error:
        report.errors.append(f"unreadable: {one_line(error)}")
        return None


def _inspect_label(label: MetaTensor, rule: LabelRule, report: Report) -> None:
    def count(_: int, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths, values = find_runs(flatten(block))[1:]
        return _totals(values, lengths)

    values, counts = _totals(*map(np.concatenate, zip(*map_blocks(count, (label,)))))
    values = values.astype(np.float64)
    whole = np.isfinite(values) & (values == np.floor(values))
    if len(label) == 1:
        report.class_counts = {str(int(value)): int(n) for value, n in zip(values[whole], counts[whole])}
    else:
        report.class_counts = {str(at): int(np.count_nonzero(channel)) for at, channel in enumerate(to_numpy(label))}

    heeded = ~rule.is_ignored(values) if rule.ignored else np.ones(len(values), bool)
    nan = np.isnan(values) & heeded
    fractional = ~whole & ~nan & heeded
    if fractional.any():
        report.errors.append(f"fractional label values, such as {values[fractional][0]:g}; resample with 'nearest'")
    if (negative := values[whole & heeded & (values < 0)]).size:
        report.warnings.append(f"the label value {negative[0]:g} counts as foreground; see --ignore-values")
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


def _compare_with_patch(shape: list[int], size: list[int], padded: bool, report: Report) -> None:
    size = size * len(shape) if len(size) == 1 else size
    if len(size) != len(shape):
        report.errors.append(f"the patch {size} and the shape {shape} differ in their number of axes")
    elif any(patch > length for patch, length in zip(size, shape)):
        (report.warnings if padded else report.errors).append(f"smaller than the patch {size}; it needs pad_mode")
