"""The attributes of an OME-Zarr image, in versions 0.1 to 0.6."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from ..._core.limits import require_shallow
from .calibration import Axis
from .reader import OTHER_AXIS, require_level

NEWEST = 6  # of the versions 0.x
_LETTERS = {"time": "T", "channel": "C", "space": "X"}


class Level(NamedTuple):
    """One array of a pyramid. Without `axes`, the file does not name them."""

    path: str
    axes: str | None
    calibration: tuple[Axis, ...] | None
    version: int | None

    def axes_of(self, shape: tuple[int, ...]) -> str | None:
        """As `Opened` has them. Until 0.2, every array has five."""
        if self.axes is None:
            return "TCZYX" if len(shape) == 5 else "" if self.version and len(shape) > 2 else None
        if len(self.axes) != len(shape):
            raise ValueError(f"it names {len(self.axes)} axes, but its level {self.path!r} has the shape {shape}")
        return self.axes


def level_of(attributes: dict[str, Any], level: int) -> Level:
    """The array of this `level` in the pyramid that the `attributes` of an OME-Zarr group describe."""
    attributes = require_shallow(attributes)
    attributes = _field(attributes, "ome", dict, attributes)  # since 0.5, all is nested there
    pyramids = _objects(attributes, "multiscales")
    if not pyramids:
        raise ValueError(_what_it_is(attributes))
    pyramid = pyramids[0]
    version = _version(attributes.get("version", pyramid.get("version")))
    datasets = _objects(pyramid, "datasets")
    require_level(level, len(datasets))
    path = _field(datasets[level], "path", str)
    steps = _objects(datasets[level], "coordinateTransformations")

    if systems := _objects(pyramid, "coordinateSystems"):
        # All levels lead to one system. Steps of the pyramid lead on to others.
        target = _system_name(steps[0].get("output")) if steps else None
        named = [system for system in systems if system.get("name") == target or len(systems) == 1]
        if not named:
            raise ValueError(f"its level {level} leads to the coordinate system {target!r}, which it does not define")
        axes, onward = _onward_in_units(pyramid, named[0], systems)
        steps += onward
    elif "axes" in pyramid:
        axes = _field(pyramid, "axes", list)
        steps += _objects(pyramid, "coordinateTransformations")
    elif not steps:
        return Level(path, None, None, version)
    else:
        raise ValueError("its OME-Zarr attributes give sizes, but do not name the axes")
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in axes]  # 0.3 has only names
    axes = _objects({"axes": axes}, "axes")
    return Level(path, "".join(map(_letter, axes)), _calibration(axes, steps), version)


def _onward_in_units(
    pyramid: dict[str, Any], own: dict[str, Any], systems: list[dict[str, Any]]
) -> tuple[list[Any], list[dict[str, Any]]]:
    """The axes of the system that gives the voxel sizes, and the steps that lead there from the levels' `own`.

    That is the first system with as many axes that the pyramid reaches by scales and translations, or else their own.
    """
    axes = _field(own, "axes", list)
    for step in _objects(pyramid, "coordinateTransformations"):
        start, end = (_system_name(step.get(side)) for side in ("input", "output"))
        parts = _objects(step, "transformations") if step.get("type") == "sequence" else [step]
        if start == own.get("name") and all(part.get("type") in ("scale", "translation") for part in parts):
            for system in systems:
                if system.get("name") == end and len(onward := _field(system, "axes", list)) == len(axes):
                    return (onward if _axis_names(system) == _axis_names(own) else _in_units_of(onward, axes)), parts
            if any(part.get("type") == "scale" for part in parts):
                raise ValueError(
                    f"it is scaled on to the coordinate system {end!r}, which it does not define, so its voxel sizes "
                    "are unknown; define that system, or set dataset to the path of a level to read it without sizes"
                )
    return axes, []


def _in_units_of(onward: list[Any], axes: list[Any]) -> list[Any]:
    """A scale keeps the order of the `axes`, whatever the system that it leads to calls them."""
    units = [axis.get("unit") for axis in _objects({"axes": onward}, "axes")]
    return [axis | {"unit": unit} for axis, unit in zip(_objects({"axes": axes}, "axes"), units)]


def _system_name(reference: Any) -> Any:
    return reference.get("name") if isinstance(reference, dict) else reference


def _axis_names(system: dict[str, Any]) -> list[Any]:
    return list(map(_system_name, _field(system, "axes", list)))


def _what_it_is(attributes: dict[str, Any]) -> str:
    if labels := attributes.get("labels"):
        return f"it is a group of labels; add one of {labels} to the path"
    if "plate" in attributes or "well" in attributes:
        return "it is a plate or a well with many images; give the path of one, such as plate.zarr/A/1/0"
    if "bioformats2raw.layout" in attributes:
        return "it is a collection of images from bioformats2raw; add /0 to the path for the first"
    return "it is a group with no OME-Zarr 'multiscales'; give the path of an array inside it"


def _version(stated: Any) -> int | None:
    if stated is None:
        return None
    with suppress(InvalidVersion):
        if (version := Version(str(stated))).major == 0 and 1 <= version.minor <= NEWEST:
            return version.minor
    raise ValueError(f"it has the OME-Zarr version {stated!r}, and this release reads 0.1 to 0.{NEWEST}")


def _letter(axis: dict[str, Any]) -> str:
    name, kind = _field(axis, "name", str).upper(), _field(axis, "type", str, "")
    return _LETTERS.get(kind) or (name if name in tuple("TCZYX") else OTHER_AXIS)


def _calibration(axes: list[dict[str, Any]], steps: list[dict[str, Any]]) -> tuple[Axis, ...]:
    found = [Axis(unit=_field(axis, "unit", str, "") or None) for axis in axes]
    for kind, values in _flat_steps(steps):
        if len(values) != len(axes) or not all(type(value) in (int, float) and abs(value) < 1e100 for value in values):
            raise ValueError(f"its {kind} {values!r:.100} is not one finite number for each of its {len(axes)} axes")
        found = [
            axis._replace(scale=axis.scale * value, shift=axis.shift * value)
            if kind == "scale"
            else axis._replace(shift=axis.shift + value)
            for axis, value in zip(found, values)
        ]
    return tuple(found)


def _flat_steps(steps: list[dict[str, Any]]) -> Iterator[tuple[str, list[Any]]]:
    for step in steps:
        kind = _field(step, "type", str)
        if kind == "sequence":
            yield from _flat_steps(_objects(step, "transformations"))
        elif kind in ("scale", "translation"):
            yield kind, _field(step, kind, list)
        elif kind != "identity":
            raise ValueError(f"a level has a transformation of type {kind!r}; only scales and translations are read")


def _field(owner: dict[str, Any], name: str, kind: type, default: Any = None) -> Any:
    value = default if owner.get(name) is None else owner[name]
    if not isinstance(value, kind):
        raise ValueError(f"its OME-Zarr attribute {name!r} must be a {kind.__name__}, but is {value!r:.100}")
    return value


def _objects(owner: dict[str, Any], name: str) -> list[dict[str, Any]]:
    items = _field(owner, name, list, [])
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"its OME-Zarr attribute {name!r} must be a list of objects, but is {items!r:.100}")
    return list(items)
