"""Applies the rules to a chain: its steps become `Link`s, and the values of a sample `Voxels`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch

from .._core.arrays import Array, numpy_if_on_host, plain
from .._core.interop import edit_count
from .._core.names import Naming
from .._core.warnings import is_check_due
from ..arrays.lazy_array import LazyArray
from ..arrays.renderer import values_of
from ..arrays.views import View, whole
from ..arrays.volumes import stored
from ..arrays.whole import stand_in
from ..geometry.plan import Window
from ..rules import labels, moves, predictions, values
from ..rules.chain import Case, Change, Check, Link, Site, never, placed
from ..rules.rule import allowing
from ..rules.voxels import Voxels
from ..runtime.fused import Fused
from ..runtime.hidden_draws import Uncached
from ..runtime.introspection import is_users_code
from ..transforms.compose import runs_in_order
from ..volumes.agreement import lie_apart, require_same_place
from ..volumes.formats.calibration import assumed_axes
from ..volumes.inspection import FEW_VOXELS, MOST_READ_VOXELS, voxels_of_source, window_of
from ..volumes.sources import header_of
from ..volumes.volume import Volume


def links_of(stage: Any, lazy: bool | None = False, overrides: Any = None, is_certain: bool = True) -> Iterator[Link]:
    """The user's steps in a `stage` of a chain that has these settings. A stage of ours has them as `users_steps`."""
    if isinstance(stage, mt.Compose):
        lazy = stage.lazy if lazy is None else lazy
        for step in stage.transforms:
            yield from links_of(step, lazy, stage.overrides, is_certain and runs_in_order(stage))
    elif isinstance(stage, Fused):
        for group in stage.groups:
            for step in group.steps:
                merges = group.resample_once and group.crop_at is not None and bool(step.op and step.op.is_affine)
                for link in links_of(step.transform, lazy if step.is_lazy else False, overrides, is_certain):
                    yield Link(link.step, link.is_users_code, link.is_certain, link.overrides, merges)
    elif isinstance(stage, Uncached) or hasattr(type(stage), "users_steps"):
        for step in [stage.step] if isinstance(stage, Uncached) else stage.users_steps:
            yield from links_of(step, False, overrides, is_certain)
    else:
        is_lazy = isinstance(stage, mt.LazyTrait) and (stage.lazy if lazy is None else lazy)
        yield Link(stage, is_users_code(stage), is_certain, (overrides or {}) if is_lazy else None)


def undone_by(link: Link) -> list[Link]:
    """The steps that the `Invertd` or `Invert` of `link` undoes."""
    return list(links_of(link.step.transform, None))


def voxels_of(key: Hashable, value: Any, most_read: int = MOST_READ_VOXELS) -> Voxels | None:
    """`value` for the rules, or None if it is no array of real numbers. Of a file they read `most_read` voxels."""
    if type(value) is LazyArray:
        return _voxels_of_lazy(key, value)
    if not isinstance(value, (np.ndarray, torch.Tensor, Volume)) or header_of(value).pending_operations:
        return None
    array = plain(value)
    if array.ndim < 2 or (array.dtype.kind not in "biuf" if isinstance(array, np.ndarray) else array.dtype.is_complex):
        return None
    return voxels_of_source(key, value, most_read)


def _voxels_of_lazy(key: Hashable, array: LazyArray) -> Voxels:
    view, has_metadata = array.view, array.metadata.has_metadata
    header = stand_in(array) if array.records else array.metadata.header
    if (found := stored(view)) is not None and not found[1]:
        voxels, table = found[0]
        return Voxels(
            key, header, view.shape, view.dtype, partial(window_of, voxels), whole(view.size), table, has_metadata
        )
    return Voxels(
        key, header, view.shape, view.dtype, partial(_window_of_view, view), whole(view.size), None, has_metadata
    )


def _window_of_view(view: View, window: Window) -> Array:
    return numpy_if_on_host(values_of(view.within(window)))


def case_of(data: Any, most_read: int = MOST_READ_VOXELS) -> Case:
    """One sample for the rules. A bare array has the key None."""
    sample = data if isinstance(data, Mapping) else {None: data}
    return Case(sample, cache(lambda key: voxels_of(key, sample.get(key), most_read)))


def _checks_of_grids(site: Site) -> Iterator[Check]:
    """Those that need to know how two keys lie in the world, or what their files say of that."""
    link = site.link
    reference = next((key for name in ("label_key", "w_key", "source_key") if (key := link.option(name))), None)
    is_crop = (link.is_spatial or isinstance(link.step, mt.MultiSampleTrait)) and "Crop" in link.family
    if link.family == "Spacing":
        yield from (Check(partial(_require_voxel_size, link), (key,), _stays_in_place) for key in link.keys)
    if link.shares_one_grid or not link.can_fire or len(link.keys) < 2 - (reference is not None):
        return
    if is_crop and "Pad" not in link.family and (link.is_random or link.family == "CropForeground"):
        require, reference = _require_same_place, reference or link.keys[0]
    elif link.is_random and link.is_spatial and labels.stated_mode(link, link.keys[0]) is not None:
        require, reference = _require_one_grid, link.keys[0]
    else:
        return
    for key in (key for key in link.keys if key != reference):
        yield Check(partial(require, link), (key, reference), partial(_moves_both, {key, reference}))


def _stays_in_place(link: Link, key: Hashable) -> bool | None:
    return None if link.change is Change.UNKNOWN else link.family != "Spacing"


def _moves_both(keys: set[Hashable], link: Link, key: Hashable) -> bool | None:
    """Two keys lie apart after a step if they did before, unless it places them anew or moves only one."""
    if link.is_users_code or link.family in ("LoadImage", "ToVolume", "EnsureChannelFirst", "Transpose", "SqueezeDim"):
        return None
    regrids = link.is_spatial and not link.is_random and link.family not in ("Flip", "Rotate90", "SpatialPad")
    return None if regrids or (link.is_spatial and not keys <= set(link.keys)) else True


def _require_voxel_size(link: Link, voxels: Voxels) -> None:
    moves.unknown_voxel_size(link, assumed_axes(voxels.header.meta), voxels)


def _require_same_place(link: Link, voxels: Voxels, reference: Voxels) -> None:
    role = "source" if link.family == "CropForeground" else "label" if link.option("label_key") else "input "
    if voxels.is_placed and reference.is_placed:
        with Naming({}, {"input": voxels.key, role: reference.key}):
            require_same_place(voxels.stand_in, "input", reference.stand_in, role)


def _require_one_grid(link: Link, voxels: Voxels, reference: Voxels) -> None:
    if voxels.is_placed and reference.is_placed and lie_apart(voxels.stand_in, reference.stand_in):
        moves.different_grids(link, reference, voxels)


def _checks_of_inversion(site: Site) -> Iterator[Check]:
    if site.link.family == "Invert":
        undone = undone_by(site.link)
        for key in site.link.keys:
            yield from predictions.inversion_checks(site, key, site.link.option("orig_keys", key), undone)


def _with_allowance(finder: Callable[[Site], Iterator[Check]], site: Site) -> list[Check]:
    """The checks of `finder`, under the `allow` of the step if that is one of ours."""
    names = site.link.option("_allowed") if type(site.link.step).__module__.startswith("monai_fgbg.") else None

    def allowed(apply: Callable[..., None], *given: Any) -> None:
        with allowing(names or ()):
            apply(*given)

    with allowing(names or ()):
        return [check._replace(apply=partial(allowed, check.apply)) if names else check for check in finder(site)]


_FINDERS = [
    partial(_with_allowance, finder)
    for finder in (
        moves.checks,
        _checks_of_grids,
        labels.checks,
        values.checks,
        predictions.checks,
        _checks_of_inversion,
    )
]


class ChainChecks:
    """The checks for the `links` of a chain from `first` on, at the `free` and `spare` positions; see `placed`.

    Finding them raises for a chain that is refused whatever its data. Copies of a chain share one such object.
    """

    __slots__ = ("_found", "_passed", "first", "free", "links", "spare")

    def __init__(
        self,
        links: Sequence[Link],
        first: int,
        free: frozenset[int],
        spare: frozenset[int] = frozenset(),
        are_applied: bool = True,
    ) -> None:
        self.links, self.first, self.free, self.spare = tuple(links), first, free, spare
        self._found: dict[int, list[Check]] | None = None if are_applied else {}
        self._passed: dict[Any, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChainChecks, (self.links, self.first, self.free, self.spare)

    def __deepcopy__(self, _: Any) -> ChainChecks:
        return self

    @property
    def found(self) -> dict[int, list[Check]]:
        """The checks by the position of the step before which they run."""
        if self._found is None:
            self._found = placed(self.links, _FINDERS, self.first, self.free, self.spare)
        return self._found

    def site(self, position: int) -> Site:
        """The step at `position`, with those around it."""
        return Site(self.links[:position], self.links[position], self.links[position + 1 :])

    def apply(self, position: int, data: Any, reads_voxels: bool = True) -> None:
        """Run the checks at `position` on a sample; unless it `reads_voxels`, only those that need just its shapes."""
        if checks := self.found.get(position):
            case = case_of(data)
            for check in checks if reads_voxels else [check for check in checks if check.passing is never]:
                check(case)

    def apply_once(self, position: int, data: Any, is_cached: bool) -> None:
        """`apply`, but not again to arrays that have passed. Unless the case `is_cached`, little of a file is read."""
        if not (checks := self.found.get(position)):
            return
        case = case_of(data, MOST_READ_VOXELS if is_cached else FEW_VOXELS)
        arrays = [
            value for value in case.sample.values() if isinstance(value, (np.ndarray, torch.Tensor, Volume, LazyArray))
        ]
        name = (is_cached, *map(_identity, arrays))
        if name in self._passed:
            return
        for check in checks:
            check(case)
        if not any(type(value) is LazyArray for value in arrays):  # an id is valid while its object lives
            forget = partial(_forget, self._passed, name)
            held = [value._reader if isinstance(value, Volume) else value for value in arrays]
            self._passed[name] = [
                weakref.ref(value, forget) for value, part in zip(held, name[1:]) if type(part) is tuple
            ]


def _identity(value: Any) -> Hashable:
    """What tells an array from all others, and from itself after torch has changed it."""
    if isinstance(value, Volume):
        return repr(value._reader.state()) if value._in_memory() is None else (id(value._reader), 0)
    return id(value), edit_count(value) if isinstance(value, torch.Tensor) else 0


def _forget(passed: dict[Any, Any], name: Any, _: Any) -> None:
    passed.pop(name, None)


class Checked(mt.Transform):
    """Runs the checks at `position`, for steps whose input only exists at a fetch, since a user's own step makes it.

    If it gets `patches`, it reads the voxels of only the first few, and then of one now and again.
    """

    users_steps, __name__ = (), "(rules)"

    def __init__(self, checks: ChainChecks, position: int, patches: bool) -> None:
        self.checks, self.position, self.patches = checks, position, patches

    def __call__(self, data: Any) -> Any:
        self.checks.apply(self.position, data, not self.patches or is_check_due(self, "voxels"))
        return data
