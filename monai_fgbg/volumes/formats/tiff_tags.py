"""What a TIFF file says of its images: which is the main one, its axes, and the size of its pixels."""

from __future__ import annotations

import math
import re
from typing import Any
from xml.etree import ElementTree

from .calibration import MICROMETER, Axis
from .reader import OTHER_AXIS

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: MICROMETER}
_SCREEN_DPI = (72, 96)  # what programs write when they know no size
_THUMBNAIL_SHARE = 0.25


def series_number(series: list[Any], wanted: str | int | None) -> int:
    """Which series of a TIFF is its image.

    Slides have a thumbnail, a label and a photograph beside their image. Between equals, the user must choose.
    """
    names = [each.name for each in series]
    if isinstance(wanted, str) and wanted in names:
        return names.index(wanted)
    if wanted is not None and str(wanted).isdecimal() and int(wanted) < len(series):
        return int(wanted)
    areas = [each.keyframe.imagelength * each.keyframe.imagewidth for each in series]
    if wanted is None and (series[0].kind == "svs" or max(areas[1:], default=0) <= _THUMBNAIL_SHARE * areas[0]):
        return 0
    listed = ", ".join(f"{number} {each.name or ''}{each.shape}" for number, each in enumerate(series[:20]))
    problem = f"it holds {len(series)} images" if wanted is None else f"it has no image {wanted!r}"
    raise ValueError(f"{problem}; set dataset to the number or the name of one: {listed}")


def axes_of(file: Any, series: Any) -> str:
    """Which axes of a series are channels, time and space.

    Samples, such as red, green and blue, are channels. Pages with no stated meaning are slices.
    """
    if file.is_ome and series.kind != "ome" and len(series) > 1:  # the meaning is stated, but cannot be read
        return ""
    axes = series.axes.replace("S", "C")
    if "Z" not in axes and len(unnamed := re.findall("[IQ]", axes)) == 1:
        return re.sub("[^TCZYX]", OTHER_AXIS, axes.replace(unnamed[0], "Z"))
    return re.sub("[^TCZYX]", OTHER_AXIS, axes) if "I" not in axes and "Q" not in axes else ""


def why_not_the_set(file: Any, series: Any) -> str | None:
    """Why a series is not all of the set of files that its metadata describes, if it is not.

    Where it cannot put the files of a set together, tifffile gives the pages of this one, and says nothing.
    """
    if not file.is_ome or series.kind == "ome":
        return None
    if found := re.search(r"MetadataFile=\"([^\"]*)", file.ome_metadata):
        return f"the set is described in {found[1]}. Open that file if it is a TIFF, or convert the set to one file"
    has_others = len(set(re.findall(r"FileName=\"([^\"]*)", file.ome_metadata))) > 1
    return "its other files cannot be found or read. Put them into its folder" if has_others else None


def calibration_of(file: Any, number: int, level: int) -> tuple[Axis, ...] | None:
    """The voxel size and offset of each axis of a level.

    All levels cover the same extent, so their outer edges coincide.
    """
    series = file.series[number]
    if series.kind == "ome":
        sizes = _tagged_sizes(series.keyframe) | _ome_sizes(file.ome_metadata, number)
    elif series.kind == "imagej":
        sizes = _imagej_sizes(file.imagej_metadata, series.keyframe)
    elif found := re.search(r"\|\s*MPP\s*=\s*([\d.]+)", series.keyframe.description if file.is_svs else ""):
        sizes = dict.fromkeys("YX", Axis(float(found[1]), unit=MICROMETER)) if number == 0 else {}
    else:
        sizes = _tagged_sizes(series.keyframe)
    sizes = {letter: axis.in_micrometers() for letter, axis in sizes.items() if 0 < axis.scale < math.inf}
    if not (sizes or level):
        return None
    full, axes = dict(zip(series.axes, series.shape)), []
    for letter, length in zip(series.levels[level].axes, series.levels[level].shape):
        axis, ratio = sizes.get(letter, Axis()), full[letter] / length if letter in "ZYX" else 1
        axes.append(Axis(axis.scale * ratio, axis.scale * (ratio - 1) / 2, axis.unit))
    return tuple(axes)


def _ome_sizes(xml: str, number: int) -> dict[str, Axis]:
    stored = [each for each in ElementTree.fromstring(xml).findall(".//{*}Pixels") if each.findall("{*}TiffData")]
    stated = stored[number].attrib
    return {
        letter: Axis(float(stated[name]), unit=stated.get(f"{name}Unit", MICROMETER))
        for letter in "ZYX"
        if (name := f"PhysicalSize{letter}") in stated
    }


def _imagej_sizes(stated: dict[str, Any], page: Any) -> dict[str, Axis]:
    """ImageJ leaves centimeters and inches to the tag of the resolution."""
    tagged = _tagged_sizes(page).get("X", Axis()).unit

    def unit(name: str) -> str | None:
        text = str(stated.get(name) or stated.get("unit") or tagged or "pixel")
        text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), text)  # as ImageJ spells µ
        return None if text.startswith("pixel") else text

    across, down = _pixel_size(page)
    sizes = {"X": Axis(across, unit=unit("unit")), "Y": Axis(down, unit=unit("yunit"))}
    if "spacing" in stated or "unit" in stated:  # with a unit, it leaves out a spacing of 1
        sizes["Z"] = Axis(abs(float(stated.get("spacing", 1))), unit=unit("zunit"))
    return sizes if any(axis != Axis() for axis in sizes.values()) else {}


def _tagged_sizes(page: Any) -> dict[str, Axis]:
    unit = _RESOLUTION_UNITS.get(page.resolutionunit)
    if page.resolution == (1, 1) or (unit == "inch" and round(page.resolution[0]) in _SCREEN_DPI):
        return {}
    return {letter: Axis(size, unit=unit) for letter, size in zip("XY", _pixel_size(page))} if unit else {}


def _pixel_size(page: Any) -> list[float]:
    return [1 / per_unit if per_unit else 1.0 for per_unit in page.resolution]
