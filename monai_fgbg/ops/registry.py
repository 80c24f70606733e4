"""The one table of the steps that can be folded. A function with `folds` above it, beside its op, makes an entry."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import torch
from monai.utils import TraceKeys

from .._core.arrays import torch_dtype
from .._core.checks import UnsupportedError
from .._core.steps import with_missing_keys_allowed
from ..arrays.metadata import TraceId
from .op import Op

Example = Callable[[int], Any]  # makes a step for cases with so many spatial axes
Read = TypeVar("Read", bound=Callable[..., Op])

KEYS, MODES = ["image", "label"], ("bilinear", "nearest")  # of the examples
FOLDER = "folder"  # the key of an empty folder, in the case of a whole example
NOT_FLOAT32 = "its dtype is not float32"
HAS_DEVICE = "it has a device; leave that out, and give the device to PatchLoader"


class ReadContext(NamedTuple):
    """What it takes to read a step into an op, beside the step."""

    user_ids: Mapping[int, int]  # for the id of each of our copies, that of the user's object
    fast_noise: bool = False

    def basics(self, step: Any, *traced: Any) -> dict[str, Any]:
        """The fields of every op. `traced` are the steps that leave a record, or the names of passing ones."""
        trace_ids = tuple(
            TraceId(part, TraceKeys.NONE)
            if isinstance(part, str)
            else TraceId(type(part).__name__, self.user_ids.get(id(part), id(part)))
            for part in traced
        )
        is_traced = all(isinstance(part, str) or part.tracing for part in traced)
        return {
            "keys": getattr(step, "keys", (None,)),
            "prob": getattr(step, "prob", None),
            "trace_ids": trace_ids if is_traced else (),
        }


class Entry(NamedTuple):
    """What `folds` was given for one class, with the function that `read`s it."""

    read: Callable[[Any, ReadContext], Op]
    generators: tuple[str, ...]
    examples: Mapping[str, Example]


REGISTRY: dict[type, Entry] = {}  # a subclass is not in it, since it may do anything
EXAMPLES: dict[str, Example] = {}


def folds(
    *classes: type,
    examples: Mapping[str, Example] = {},
    whole_examples: Mapping[str, Example] = {},
    generators: tuple[str, ...] = (),
) -> Callable[[Read], Read]:
    """Register a function that reads a step of one of these `classes` into an op, or raises an `UnsupportedError`.

    The `examples`, by their names, are steps or chains whose arguments take the branches of the op, for a case with the
    `KEYS`. `whole_examples` are those that fold only on whole volumes. The self-check, `monai-fgbg selftest` and the
    tests compare each with MONAI. `generators` are the attribute paths of the inner steps from which a random step
    draws, in the order in which its op takes them.
    """
    assert examples or whole_examples, f"{classes[0].__name__} needs an example"

    def register(read: Read) -> Read:
        REGISTRY.update(dict.fromkeys(classes, Entry(read, generators, {**examples, **whole_examples})))
        EXAMPLES.update(examples)
        return read

    return register


def examples(rank: int) -> dict[str, Callable[[], Any]]:
    """For the name of each example for patches, a function that makes its step for cases with `rank` spatial axes."""
    return {name: partial(make, rank) for name, make in EXAMPLES.items()}


def op_of(step: Any, context: ReadContext | None = None) -> Op:
    """The op of `step`, or an `UnsupportedError` that says why it has none."""
    if type(step) not in REGISTRY:
        base = next((known.__name__ for known in REGISTRY if isinstance(step, known)), None)
        raise UnsupportedError(
            f"it is a subclass of {base}, which may do anything" if base else "we have no faster code for it"
        )
    try:
        return REGISTRY[type(step)].read(step, context or ReadContext({}))
    except (AttributeError, TypeError, ValueError) as error:  # MONAI says what is wrong when the step runs
        raise UnsupportedError(f"its arguments are not as we know them ({error})") from error


def for_one_key(step: Any, key: Hashable, value: Any, **options: Any) -> Any:
    """What the dictionary transform `step` makes of the `value` at one of its keys."""
    return with_missing_keys_allowed(step)({key: value}, **options)[key]


def linear_mode(rank: int) -> str:
    """The name of linear interpolation in torch's `interpolate`."""
    return "bilinear" if rank == 2 else "trilinear"


def numbers(*values: object) -> bool:
    """Whether all `values` are plain real numbers."""
    return all(isinstance(value, Real) for value in values)


def is_float32(dtype: Any) -> bool:
    """Whether a step's `dtype` argument, of NumPy or of torch, means float32."""
    return dtype is not None and torch_dtype(dtype) is torch.float32
