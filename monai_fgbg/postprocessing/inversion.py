"""`Invertd` on scores. Each step's own inverse runs on a stand-in, and what it asks of torch becomes an action."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import no_collation
from monai.utils import TraceKeys
from torch.nn import functional

from .._core.arrays import plain
from .._core.checks import UnsupportedError, require
from .._core.interop import lambda_of
from .._core.names import file_name
from .._core.steps import keys_of, step_name
from ..arrays.actions import Action, Move, Warp
from ..arrays.padding import Padding
from ..geometry.grid import Shape
from ..geometry.maps import about_centers, flip_map, resize_map, shift_map, turn_map, turned_map
from ..kernels.job import BORDER, CONSTANT
from ..ops.op import Mode
from ..ops.resizing import resampling
from ..preparation.sampling_grid import Sampling, require_known
from ..preparation.scan import Sample
from ..preparation.spatial import Resamplings
from ..runtime.fused import Fused
from ..runtime.inversion import inverse_of
from ..transforms.compose import runs_in_order, with_steps
from .scores import Nearest, Scores, as_tensor, scores_of

# Their inverses change voxels only by the calls that `_Actions` knows.
_KNOWN = (
    *(mt.Spacingd, mt.SpatialResampled, mt.ResampleToMatchd, mt.Orientationd, mt.Resized),
    *(mt.CropForegroundd, mt.SpatialCropd, mt.CenterSpatialCropd, mt.CenterScaleCropd),
    *(mt.SpatialPadd, mt.BorderPadd, mt.DivisiblePadd, mt.ResizeWithPadOrCropd),
    *(mt.Flipd, mt.RandFlipd, mt.RandAxisFlipd, mt.Rotate90d, mt.RandRotate90d),
)
NO_NORMALIZATION = {"sub": [0], "div": [1], "channel_wise": False, "nonzero": False}  # what its record would hold
_ANY_SIZE = "Resize"  # the record whose inverse is right for an input of any size


class _Actions(Resamplings):
    """A context that lists the `actions` which this thread asks of torch for a stand-in of this spatial `size`."""

    def __init__(self, size: Shape) -> None:
        super().__init__()
        self.size, self.actions = size, list[Action]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if self.calls:
            action = _resampling(self.size, self.calls.pop())
        elif function in _MOVES and args[0].ndim > 2 and not args[0].numel():
            action = _MOVES[function](self.size, *args[1:], **kwargs or {})
        else:
            return result
        self.actions.append(action)
        self.size = tuple(result.shape[-len(self.size) :])
        return result


def _cropped(size: Shape, slices: Any) -> Move:
    require(isinstance(slices, tuple) and slices[0] == slice(None), "its inverse picks channels")
    kept = [range(length)[own] for length, own in zip(size, (*slices[1:], *[slice(None)] * len(size)))]
    return Move(shift_map([own.start for own in kept]), tuple(map(len, kept)))


def _padded(size: Shape, pad: Any, mode: str = "constant", value: float | None = None) -> Move:
    require(mode == "constant" and not value and len(pad) == 2 * len(size), "its inverse pads with other than zeros")
    widths = np.reshape(pad, (-1, 2))[::-1]
    return Move(shift_map((-widths[:, 0]).tolist()), tuple((widths.sum(axis=1) + size).tolist()), Padding(CONSTANT))


_MOVES: dict[Callable[..., Any], Callable[..., Move]] = {
    torch.Tensor.__getitem__: _cropped,
    functional.pad: _padded,
    torch.flip: lambda size, dims: Move(flip_map(size, tuple(int(axis) - 1 for axis in dims)), size),
    torch.rot90: lambda size, k, dims: Move(*turn_map(size, (dims[0] - 1, dims[1] - 1), k % 4)),
    torch.Tensor.permute: lambda size, dims: Move(
        *turned_map(size, tuple(axis - 1 for axis in dims[1:]), (False,) * len(size))
    ),
}


def _resampling(before: Shape, call: dict[str, Any]) -> Action:
    size, mode, align_corners = call["size"], call["mode"], bool(call["align_corners"])
    if "theta" not in call:
        require(mode != "bicubic", "its mode is bicubic")
        if mode.endswith("linear"):
            return Warp(resize_map(before, size, align_corners), size, True, BORDER)
        return resampling(before, size, Mode(mode, dtype=call["input"].dtype))
    require_known(sampling := Sampling.of(call))
    if mode == "nearest":
        return Nearest(sampling)
    # Theta works on reversed axes, in coordinates that run from -1 to 1.
    order, theta = [*range(len(size))][::-1], sampling.theta[0].double().numpy()
    matrix = np.vstack([theta[order][:, [*order, -1]], np.eye(len(size) + 1)[-1]])
    halves = [np.array([*((length - align_corners) / 2 for length in own), 1]) for own in (before, size)]
    of_voxels = halves[0][:, None] * matrix / np.where(halves[1] == 0, np.inf, halves[1])
    padding = BORDER if sampling.padding_mode == "border" else CONSTANT
    return Warp(about_centers(of_voxels, before, size), size, True, padding)


def _is_known(step: Any, key: Hashable, header: MetaTensor) -> bool:
    if isinstance(step, Fused):
        return not any(group.resample_once for group in step.groups) and all(
            _is_known(own.transform, key, header) for own in step.steps
        )
    if not isinstance(step, mt.InvertibleTransform) or (keys_of(step) and key not in keys_of(step)):
        return True
    if type(step) is mt.NormalizeIntensityd:
        records = [each for each in header.applied_operations if each.get(TraceKeys.CLASS_NAME) == "NormalizeIntensity"]
        return all(_has_no_effect(record[TraceKeys.EXTRA_INFO]) for record in records)
    return type(step) in _KNOWN or (type(step) is mt.Lambdad and lambda_of(step).inv_func is no_collation)


def _has_no_effect(info: dict[str, Any]) -> bool:
    return not (info["nonzero"] or info["channel_wise"]) and all(
        type(info[name][0]) is int and info[name] == NO_NORMALIZATION[name] for name in ("sub", "div")
    )


class _Undoing(mt.MapTransform, mt.InvertibleTransform):
    """Takes the place of `step` in the chain that `Invertd` undoes. All of them work on the one item of `state`."""

    def __init__(self, step: Any, state: list[Any], note: Callable[[str], None]) -> None:
        mt.MapTransform.__init__(self, [None])
        self.step, self.state, self.note = step, state, note

    def __call__(self, data: Any) -> Any:
        return self.step(data)

    def inverse(self, data: Any) -> Any:
        key, given = next(iter(data.items()))
        if isinstance(scores := self.state[0], Scores):
            scores = scores._replace(header=given)
            try:
                self.state[0] = self._folded(key, scores)
                return data | {key: self.state[0].header}
            except UnsupportedError as error:
                self.note(f"MONAI undid {step_name(self.step)}: {error}")
            given = as_tensor(scores)
        result = inverse_of(self.step, data | {key: given}, allow_missing_keys=True)
        try:
            self.state[0] = scores_of(result[key])
            return result | {key: self.state[0].header}
        except UnsupportedError:
            self.state[0] = None
            return result

    def _folded(self, key: Hashable, scores: Scores) -> Scores:
        require(_is_known(self.step, key, scores.header), "we do not know its record")
        stand_in = scores.stand_in()
        stand_in.applied_operations = copy.deepcopy(stand_in.applied_operations)  # an inverse edits its record
        try:
            with _Actions(tuple(stand_in.shape[1:])) as found:
                header = inverse_of(self.step, {key: stand_in}, allow_missing_keys=True)[key]
        except (RuntimeError, TypeError, ValueError) as error:  # if it fails on the scores too, MONAI says why
            raise UnsupportedError(f"it needs voxels ({error!r:.100})") from error
        require(header.shape == (0, *found.size), "it changes the axes")
        return scores._replace(header=header, spatial=(*scores.spatial, *found.actions))


def invert(step: mt.Invertd, sample: Sample, note: Callable[[str], None]) -> Sample:
    """`Invertd`. It calls `note` for each step that MONAI has to undo on the voxels."""
    given = {key: scores_of(_detached(sample[key])) for key in step.key_iterator(sample)}
    require(all(isinstance(sample[key], (Scores, MetaTensor)) for key in given), "its input is not a MetaTensor")
    sample = {key: value if key in given else as_tensor(value) for key, value in sample.items()}
    for at, key in enumerate(step.keys):
        if key in given:
            sample = _inverted(step, at, sample | {key: given[key]}, note)
    return sample


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _inverted(step: mt.Invertd, at: int, sample: Sample, note: Callable[[str], None]) -> Sample:
    """`sample` with the key at this position of `step` inverted. MONAI's own step sees to all metadata."""
    key, original, device, post_func = step.keys[at], step.orig_keys[at], step.device[at], step.post_func[at]
    scores = scores_of(as_tensor(sample[key])) if sample[key].spatial else sample[key]
    state: list[Any] = [scores._replace(before=(*scores.before, *scores.after), after=())]
    one = for_one_key(step, at)
    one.device = one.post_func = (None,)
    if isinstance(chain := step.transform, mt.Compose) and runs_in_order(chain):
        steps = [own for own in chain.flatten().transforms if isinstance(own, mt.InvertibleTransform)]
        one.transform = with_steps(chain, [_Undoing(own, state, note) for own in steps]) if steps else chain
    else:
        one.transform = _Undoing(chain, state, note)
    headers = {name: sample[name].stand_in() for name in (original,) if isinstance(sample.get(name), Scores)}
    result = one(sample | headers | {key: scores.stand_in()}) | {name: sample[name] for name in headers if name != key}
    if state[0] is None:
        inverted = result[key].to(device=device) if isinstance(result[key], torch.Tensor) else result[key]
    else:
        inverted = state[0]._replace(header=result[key], device=torch.device(device or scores.device))
    return result | {key: post_func(as_tensor(inverted)) if callable(post_func) else inverted}


def for_one_key(step: mt.Invertd, at: int) -> mt.Invertd:
    """A copy of `step` for only the key at this position."""
    one = copy.copy(step)
    vars(one).update({name: values[at : at + 1] for name, values in vars(step).items() if type(values) is tuple})
    return one


def require_fitting_trace(key: Hashable, original: Hashable, sample: Sample) -> None:
    """Raise a ValueError if the scores at `key` are not on the grid at which the trace of `original` ends."""
    scores, image = header_of(sample[key]), header_of(sample[original])
    if scores.shape[1:] == image.shape[1:]:
        return
    names = [record.get(TraceKeys.CLASS_NAME, "") for record in image.applied_operations]
    spatial = [name for name in names if not name.startswith(("Normalize", "Lambda", "ToTensor"))]
    if spatial and not (spatial[-1] == _ANY_SIZE and scores.ndim == image.ndim) and not image.pending_operations:
        where = f" of {name}" if (name := file_name(image)) else ""
        raise ValueError(
            f"Invertd cannot undo the trace of {original!r}{where} on {key!r}, because that trace ends at the "
            f"spatial shape {tuple(image.shape[1:])}, and the scores have {tuple(plain(scores).shape[1:])} after "
            "their first axis. Give it the channel-first scores of that one case, as decollate_batch makes them."
        )


def header_of(value: Any) -> Any:
    """The header of `Scores`. Any other value stays as it is."""
    return value.header if isinstance(value, Scores) else value
