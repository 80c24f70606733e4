"""The flags that `sample` and `check` share."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from ..volumes.openers import check_options

Options = dict[str, Any]

_FLAGS: dict[str, tuple[type, str]] = {
    "level": (int, "the level of a pyramid"),
    "time": (int, "the time point"),
    "dataset": (str, "the array in an HDF5 file, or the image in a TIFF of several"),
    "axes": (str, "the stored axes, such as ZYXC, where a file does not name them"),
}


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how the files of image and label are to be opened."""
    group = parser.add_argument_group("files", "Each takes one value for image and label, or one for each; - is none.")
    for name, (_, meaning) in _FLAGS.items():
        group.add_argument(f"--{name}", nargs="+", help=meaning)
    parser.add_argument("--allow", nargs="+", metavar="RULE", help="the rules whose input is not to be refused")


def file_options(arguments: argparse.Namespace) -> tuple[Options, Options]:
    """The arguments of `Volume` for the image, and for the label."""
    options: tuple[Options, Options] = ({}, {})
    for name, (kind, _) in _FLAGS.items():
        given = getattr(arguments, name) or ["-"]
        if len(given) > 2 or not all(text == "-" or kind is str or text.isdecimal() for text in given):
            raise ValueError(f"--{name} takes one or two {'names' if kind is str else 'whole numbers'}, got {given}.")
        for own, text in zip(options, given * 2):
            own.update({} if text == "-" else {name: kind(text)})
    for own in options:
        check_options(None, None, own.get("axes"), 0, None)
    return options


def check_size(size: Sequence[int] | None) -> None:
    """Raise a ValueError unless each length of ``--size`` is positive."""
    if size and min(size) < 1:
        raise ValueError(f"--size must be positive, got {size}.")
