"""An op repeats what one version of MONAI does. Before it stands in for a step, the two meet on a tiny phantom."""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.smooth_field.array import SmoothField
from monai.utils import TraceKeys, ensure_tuple

from .._core.compiled import on_plain_torch
from .._core.forks import GlobalLock
from .._core.steps import step_name
from .._core.warnings import warn_once
from ..arrays.samples import samples_in
from ..arrays.whole import folding_any_size, lifted
from ..geometry.grid import Shape
from ..ops.inversion import Invert, inverted_example
from ..ops.op import Kind
from ..ops.registry import FOLDER, REGISTRY, ReadContext, op_of
from ..runtime.autocast import without_autocast
from ..runtime.fused import Fused
from ..runtime.generators import randomizables
from ..runtime.introspection import reachable
from ..runtime.logs import StepLog
from ..runtime.program import Group, Step
from ..transforms.compose import is_cacheable, leaves, with_steps
from .frontend.copies import parts, swapped
from .frontend.reader import read

_SHAPES = (23, 6, 5), (21, 4)  # on the first axis, a zoom by a twentieth shows
_LONGEST = 8  # so that a crop cuts one axis of the phantom, and a pad widens the others
_TIES = 0.02  # the share of the voxels that may be from another nearest neighbor
_SIZES = ("spatial_size", "max_spatial_size", "roi_size", "max_roi_size", "spatial_border", "k", "holes", "max_holes")
_FOR_CROPPERS = dict.fromkeys(("fg_indices_key", "bg_indices_key", "indices_key", "ratios"))
_FOR_CROPPERS |= {"num_samples": 2, "num_classes": 3, "allow_smaller": True, "_lazy": False}
_AFFINE = [[0, -1.5, 0, 10], [2, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]]


Folding = Callable[[Sequence[Any]], Callable[[Any], Any]]  # makes a chain that folds these fixed steps

_one_at_a_time = GlobalLock()


def why_op_differs(step: Step) -> str | None:
    """How the op of `step` differs from the installed transform, if it does. That also gives a warning."""
    return _reported(step.transform, _first(_op_differences(step)))


def why_cropper_differs(transform: Any) -> str | None:
    """How our cropper differs from MONAI's dictionary `transform`, if it does. That also gives a warning."""
    return _reported(transform, _first(_cropper_differences(transform)))


def why_exact_op_differs(transform: Any, log: StepLog, folding: Folding) -> str | None:
    """How the examples of the class of a fixed `transform` differ from the installed MONAI, if they do.

    That also gives a warning, and `log` keeps the answer.
    """
    with _one_at_a_time.held():
        if not log.is_compared:
            with on_plain_torch(), without_autocast(), warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # not all kinds, since other threads may be at work
                found = (example_difference(chain, type(transform), folding) for chain in _fixed_examples(transform))
                log.difference = _reported(transform, next(filter(None, found), None))
            log.is_compared = True
    return log.difference


def _fixed_examples(transform: Any) -> Iterator[mt.Compose]:
    for example in (make(3) for make in REGISTRY[type(transform)].examples.values()):
        if isinstance(transform, mt.Invertd) or is_cacheable(example):
            yield mt.Compose(example)
    if isinstance(op := op_of(transform), Invert):
        for kind in dict.fromkeys(map(type, op.traced_steps())):
            made = (make(3) for make in REGISTRY[kind].examples.values())
            yield inverted_example(next(example for example in made if kind in map(type, leaves(example))))


def whole_trials() -> Iterator[tuple[str, mt.Compose, type]]:
    """Each fixed example, and each inverse: its name, its chain and the class that it tries on whole volumes."""
    seen = set()
    for kind, entry in REGISTRY.items():
        for name in [name for name in entry.examples if name not in seen and not issubclass(kind, mt.Compose)]:
            seen.add(name)
            if is_cacheable(example := entry.examples[name](3)):
                yield name, mt.Compose(example), kind
            steps = [step for step in leaves(example) if REGISTRY.get(type(step)) is entry]
            if any(op_of(step).is_traceable for step in steps):
                yield f"{name}, inverted", inverted_example(entry.examples[name](3)), mt.Invertd


def example_difference(chain: mt.Compose, kind: type, folding: Folding) -> str | None:
    """How the `chain` of an example differs from MONAI on whole volumes, if it does.

    The steps before the first that shares the op of `kind` only make the input, so MONAI runs those.
    """
    steps, shape = list(leaves(chain)), _SHAPES[0]
    first = next(at for at, step in enumerate(steps) if REGISTRY.get(type(step)) is REGISTRY[kind])
    case = {"image": _image(2, shape), "label": _on_a_grid((_pattern(1, shape) % 3).float())}
    with tempfile.TemporaryDirectory() as folder, folding_any_size():
        case = with_steps(chain, steps[:first])(case | {FOLDER: folder})

        def folded(sample: Any) -> Any:
            arrays = {key: lifted(value) for key, value in sample.items() if isinstance(value, MetaTensor)}
            return folding(steps[first:])(sample | arrays)

        has_ties = op_of(steps[first]).kind in (Kind.WARP, Kind.FILTER, Kind.SAMPLE)
        return _difference(with_steps(chain, steps[first:]), folded, case, _TIES * has_ties, [], [])


def _first(differences: Iterator[str | None]) -> str | None:
    with warnings.catch_warnings(), on_plain_torch(), without_autocast():
        warnings.simplefilter("ignore")
        return next(filter(None, differences), None)


def _reported(transform: Any, difference: str | None) -> str | None:
    if difference is None:
        return None
    reason = f"on a test input, the installed MONAI gives {difference} than our code for it"
    message = f"{step_name(transform)} runs as it is, and is not folded, because {reason}. Please report this."
    warn_once(transform, "self-check", message)
    return reason


def _op_differences(step: Step) -> Iterator[str | None]:
    assert step.op is not None
    small = _shrunk(step.transform, step.kind is Kind.CHOICE)
    for shape, prob in [(_SHAPES[0], 1.0), (_SHAPES[1], 1.0), *[(_SHAPES[0], 0.0)] * (step.op.prob is not None)]:
        if step.op.prob is not None:
            small.prob = prob
        theirs, mine = _twins(small)
        own = replace(read(mine, ReadContext({})), is_lazy=step.is_lazy and len(shape) == 3)
        sample = _phantom(own, shape)
        data = [sample, copy.deepcopy(sample)] if step.kind is Kind.CHOICE and len(shape) == 2 else sample
        chain = mt.Compose(lazy=own.is_lazy)
        # A converter is folded only on patches, which an earlier step must have made.
        earlier = [mt.Flipd(step.keys)] if step.kind is Kind.CONVERT else []
        chain.transforms = (*earlier, theirs)
        ours = copy.copy(chain)
        ours.transforms = (Fused([Group((*(read(each, ReadContext({})) for each in earlier), own))]),)
        ties = _TIES if step.op.kind in (Kind.WARP, Kind.FILTER) else 0
        yield _difference(chain, ours, data, ties, randomizables(theirs), randomizables(mine))


def _cropper_differences(transform: Any) -> Iterator[str | None]:
    small = _shrunk(transform, False)
    for part in reachable(small):
        if isinstance(part, mt.Transform):
            vars(part).update({name: value for name, value in _FOR_CROPPERS.items() if name in vars(part)})
    named = [getattr(small, name, None) for name in ("label_key", "image_key", "w_key")]
    for shape in _SHAPES:
        theirs, other = _twins(small)
        if (mine := swapped(other, {})) is not None:
            sample = {key: _label(shape) for key in (*small.keys, *filter(None, named))}
            depth = 1 if isinstance(theirs, mt.RandSpatialCropSamplesd) else 2  # it seeds its inner step at each call
            yield _difference(theirs, mine, sample, 0, parts(theirs)[:depth], parts(mine)[:depth])


def _shrunk(transform: Any, is_container: bool) -> Any:
    """A copy whose results are tiny. In a container, small flips take the place of its steps."""
    if is_container:
        small = copy.copy(transform)
        small.transforms = tuple(mt.Flipd("image", at % 2) for at in range(len(transform.transforms)))
        return small
    grids = [part._cached_grid for part in reachable(transform) if isinstance(part, mt.RandAffine)]
    small = copy.deepcopy(transform, {id(grid): None for grid in grids})
    for part in reachable(small):
        if isinstance(part, mt.RandAffineGrid):
            part.affine = torch.eye(4, dtype=torch.float64)
        if isinstance(part, mt.MedianSmooth):
            part.radius = np.minimum(part.radius, 2).tolist()
        if isinstance(part, SmoothField) and part.spatial_size is not None:
            part.set_spatial_size([min(length, _LONGEST) for length in part.spatial_size])
        if isinstance(part, mt.RandSmoothDeform):
            ticks = [torch.linspace(-1, 1, min(length, _LONGEST), device="cpu") for length in part.grid.shape[2:]]
            part.grid = torch.stack(torch.meshgrid(ticks, indexing="ij"))[None]
        if isinstance(part, mt.SpatialCrop):
            vars(part)["slices"] = tuple(map(_small_slice, part.slices))
        for name, size in vars(part).items() if isinstance(part, mt.Transform) else ():
            if name in _SIZES and size is not None:
                sizes = tuple(own and min(own, _LONGEST) for own in ensure_tuple(size))
                setattr(part, name, sizes[0] if np.ndim(size) == 0 else sizes)
    return small


def _small_slice(given: slice) -> slice:
    """One that fits the phantom, and whose ends count from the same sides."""
    start = given.start and (1 if given.start > 0 else -3)
    return slice(start, given.stop and (3 if given.stop > 0 else -1), given.step)


def _twins(transform: Any) -> list[Any]:
    """Two copies whose generators are alike, and yet each is unlike the others of its copy."""
    generators = [part.R for part in randomizables(transform)]
    twins = [copy.deepcopy(transform, {id(each): each for each in generators}) for _ in range(2)]
    for twin in twins:
        for seed, part in enumerate(randomizables(twin)):
            part.R = np.random.RandomState(seed)
    return twins


def _phantom(step: Step, shape: Shape) -> dict[Any, Any]:
    assert step.op is not None
    wanted = {key: step.op.test_input(key, shape) for key in step.keys}
    others = {"a key that it does not name": _label(shape)} if step.kind is Kind.REKEY else {}
    return others | {
        key: _label(own.shape) if own.is_label else _image(own.channels, own.shape, *own.values)
        for key, own in wanted.items()
    }


def _label(shape: tuple[int, ...]) -> MetaTensor:
    return _on_a_grid((_pattern(1, shape) % 2).float())


def _image(channels: int, shape: tuple[int, ...], *named: float) -> MetaTensor:
    """Values with zeros among them. They lie below, between and above those that the step's arguments have `named`."""
    ends = named or (0.0,)
    span = max(ends) - min(ends) or max(abs(ends[0]), 1)
    return _on_a_grid((min(ends) + (_pattern(channels, shape) - 4) / 6 * span).float())


def _pattern(channels: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Whole numbers from 0 to 16, with no symmetry that would hide a flip or a shift."""
    return torch.from_numpy(np.random.RandomState(0).randint(17, size=(channels, *shape)))


def _on_a_grid(values: torch.Tensor) -> MetaTensor:
    return MetaTensor(values, affine=torch.tensor(_AFFINE, dtype=torch.float64))


def _difference(theirs: Any, mine: Any, data: Any, ties: float, *drawers: list[Any]) -> str | None:
    try:
        expected = theirs(copy.deepcopy(data))
    except Exception:  # its arguments are for another number of axes
        return None
    try:
        found = mine(copy.deepcopy(data))
    except Exception as error:
        if any(isinstance(value, MetaTensor) and value.affine.isnan().any() for value in _values_of(expected)):
            return None  # the op names the parameter that is not finite
        return f"another outcome ({error.__cause__ or error})"
    states = [[part.R.bytes(8) for part in each] for each in drawers]
    return "other draws" if states[0] != states[1] else _unlike(found, expected, ties)


def _values_of(data: Any) -> list[Any]:
    return [value for sample in samples_in(data) for value in sample.values()]


def _unlike(found: Any, expected: Any, ties: float) -> str | None:
    unlike = partial(_unlike, ties=ties)
    if isinstance(expected, MetaTensor) and isinstance(found, MetaTensor):
        aspects = {
            "other values": lambda each: each.as_tensor(),
            "another affine": lambda each: each.affine,
            "another trace": lambda each: each.applied_operations,
        }
        return next((name for name, part in aspects.items() if unlike(part(found), part(expected))), None)
    if isinstance(expected, Mapping) and isinstance(found, Mapping) and found.keys() == expected.keys():
        return next(filter(None, (unlike(found[key], expected[key]) for key in found if key != TraceKeys.ID)), None)
    if isinstance(expected, (list, tuple)) and isinstance(found, (list, tuple)) and len(found) == len(expected):
        return next(filter(None, map(unlike, found, expected)), None)
    if isinstance(expected, (np.ndarray, torch.Tensor, float)):
        mine, theirs = (torch.as_tensor(each) for each in (found, expected))
        if (type(found), mine.dtype, mine.shape) != (type(expected), theirs.dtype, theirs.shape):
            return "other values"
        scale = float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        wrong = ~torch.isclose(mine.double(), theirs.double(), 3e-4, 1e-4 * scale + 1e-7, equal_nan=True)
        return "other values" if wrong.sum() > wrong.numel() * ties else None
    return None if found == expected else "another result"
