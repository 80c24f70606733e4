"""The results as a table and as a plot."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..measure import HEADER, Row

Results = dict[str, dict[str, Any]]

LEAST_GAIN = 0.05
COLUMNS = {
    "median_step_s": ("median step (s)", ".3f"),
    "peak_host_mb": ("peak memory (MB)", ",.0f"),
    "peak_gpu_mb": ("peak GPU memory (MB)", ",.0f"),
    "waiting_share": ("share spent waiting", ".1%"),
    "dice_before": ("Dice before", ".3f"),
    "dice": ("Dice", ".3f"),
}


def stage_table(results: Results) -> str:
    """The time outside the network in each stage and in all, for each mode beside the first."""
    (peer, theirs), *others = ((mode, _with_sum(result["outside_s"])) for mode, result in results.items())
    rows = [
        Row(f"{stage}, {mode}", peer, theirs[stage], seconds, "s")
        for mode, own in others or [(peer, theirs)]
        for stage, seconds in own.items()
    ]
    return "\n".join([HEADER, *map(str, rows)])


def _with_sum(stages: dict[str, float]) -> dict[str, float]:
    return stages | {"all": sum(stages.values())}


def table(results: Results) -> str:
    first_mode, first = next(iter(results.items()))
    columns = {name: column for name, column in COLUMNS.items() if first[name] is not None}
    rows = [
        [
            "mode",
            *(title for title, _ in columns.values()),
            f"batches equal {first_mode}'s",
            "largest difference in loss",
        ]
    ]
    rows.append(["---", *["--:"] * len(columns), "---", "--:"])
    for mode, result in results.items():
        same = "yes" if result["batch_checksums"] == first["batch_checksums"] else "NO"
        difference = f"{np.abs(np.subtract(result['losses'], first['losses'])).max():.2g}"
        if "loader" in (mode, first_mode):
            same, difference = "it has its own seeds", ""
        figures = [format(result[name], style) for name, (_, style) in columns.items()]
        rows.append([mode, *figures, *(("", "") if result is first else (same, difference))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def remarks(results: Results) -> Iterator[str]:
    """What a reader must know before comparing the Dice of the modes."""
    for mode, result in results.items():
        if not np.isfinite(result["losses"]).all():
            yield f"The loss of {mode} became NaN or infinite: the training diverged."
        if not result["dice"] >= result["dice_before"] + LEAST_GAIN:
            yield (
                f"The {mode} run has learned nothing: Dice went from {result['dice_before']:.3f} to "
                f"{result['dice']:.3f}. Its times are valid, but its Dice compares nothing. Try more --steps."
            )


def plot(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(15, 3.6), layout="constrained")
    figure.suptitle(title)
    loss_panel, stage_panel, *panels = figure.subplots(1, 4, width_ratios=(2, 2, 1, 1))
    for (mode, result), style in zip(results.items(), ("-", "--", ":", "-.")):
        loss_panel.plot(result["losses"], style, label=mode)
    loss_panel.set(xlabel="step", title="loss")
    loss_panel.legend()
    starts = np.zeros(len(results))
    for stage in next(iter(results.values()))["outside_s"]:
        seconds = [result["outside_s"][stage] for result in results.values()]
        stage_panel.barh(list(results), seconds, left=starts, label=stage)
        starts += seconds
    stage_panel.set_title("time outside the network (s)")
    stage_panel.legend()
    for panel, name in zip(panels, COLUMNS):
        panel.bar(list(results), [result[name] for result in results.values()], color=["C0", "C1", "C2", "C3"])
        panel.set_title(COLUMNS[name][0])
    figure.savefig(path, dpi=90)
