"""Draws the README's chart from the output of the benchmark, or from a page that holds its rows."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

_ROW = re.compile(r"^\| (.+?) \| .+? \| `\w*DataLoader`.*? \| .+? \| ([\d.]+) \|$", re.MULTILINE)
_TIME_BESIDE_MONAI = r"^\| ({}) \| .+? ms \| MONAI \| .+? \| ([\d.]+) \|$"
_CLEAN_UP = "largest component|holes|saving|Dice|95% Hausdorff"


def ratios_in(text: str) -> dict[str, float]:
    """For each recipe as it is, its ratio to the faster loader of MONAI."""
    found: dict[str, float] = {}
    for work, ratio in _ROW.findall(text):
        if not work.endswith("both options"):
            found[work] = min(float(ratio), found.get(work, float("inf")))
    return found


def stages_in(text: str) -> dict[str, dict[str, float]]:
    """For each stage of a run, the ratio of each of its rows."""

    def beside_monai(work: str) -> dict[str, float]:
        return {name: float(ratio) for name, ratio in re.findall(_TIME_BESIDE_MONAI.format(work), text, re.MULTILINE)}

    return {
        "preparing a case": {
            name.partition("front of ")[2]: own for name, own in beside_monai("the front of .+?").items()
        },
        "making a batch": ratios_in(text),
        "from scores to labels": beside_monai(r"[\w ,]*(?:argmax|invert)[^|]*?"),
        "clean-up and metrics": {
            name.removesuffix(", CT"): own for name, own in beside_monai(f"(?:{_CLEAN_UP})[^|]*?, CT").items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file with what the benchmark has printed")
    parser.add_argument("--to", type=Path, default=Path("docs/pictures/stages.png"))
    arguments = parser.parse_args()
    stages = stages_in(arguments.output.read_text(encoding="utf-8"))
    if not all(stages.values()):
        raise SystemExit(f"{arguments.output} needs the groups preparation, recipes, postprocessing and labels.")
    figure = Figure(figsize=(11, 5), layout="constrained")
    panels = figure.subplot_mosaic("01;21;31", height_ratios=[len([*stages.values()][at]) + 1 for at in (0, 2, 3)])
    for at, (title, ratios) in enumerate(stages.items()):
        panel, names = panels[str(at)], sorted(ratios, key=ratios.__getitem__)
        panel.bar_label(panel.barh(names, [ratios[name] for name in names], color=f"C{at}"), fmt=" %.1f", fontsize=9)
        panel.axvline(1, color="black", linewidth=1)
        panel.set_title(f"{at + 1}. {title}: times as fast as MONAI", fontsize=10)
        panel.tick_params(labelsize=9, bottom=False, labelbottom=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.margins(x=0.12, y=0.02)
    figure.savefig(arguments.to, dpi=100)


if __name__ == "__main__":
    main()
