"""Draws the README's chart from the output of the group recipes, or from a page that holds its rows."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

_ROW = re.compile(r"^\| (.+?) \| .+? \| `\w*DataLoader`.*? \| .+? \| ([\d.]+) \|$", re.MULTILINE)


def ratios_in(text: str) -> dict[str, float]:
    """For each recipe as it is, its ratio to the faster loader of MONAI."""
    found: dict[str, float] = {}
    for work, ratio in _ROW.findall(text):
        if not work.endswith("both options"):
            found[work] = min(float(ratio), found.get(work, float("inf")))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file with what the benchmark has printed")
    parser.add_argument("--to", type=Path, default=Path("docs/pictures/recipes.png"))
    arguments = parser.parse_args()
    recipes = sorted(ratios_in(arguments.output.read_text(encoding="utf-8")).items(), key=lambda item: -item[1])
    if not recipes:
        raise SystemExit(f"{arguments.output} has no rows of the group recipes.")
    figure = Figure(figsize=(9, 3), layout="constrained")
    panel, names = figure.subplots(), [name for name, _ in recipes]
    panel.bar_label(panel.bar(names, [own for _, own in recipes], label="your chain as it is"), fmt="%.1f")
    panel.axhline(1, color="black", linewidth=1, label="MONAI's fastest loader")
    panel.set_xticks(names, names, rotation=30, ha="right")
    panel.set_ylabel("times as fast")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.savefig(arguments.to, dpi=100)


if __name__ == "__main__":
    main()
