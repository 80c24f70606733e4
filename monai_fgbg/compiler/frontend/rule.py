"""What it takes to read one class of step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from monai.utils import TraceKeys

from ..._core.arrays import torch_dtype
from ...arrays.metadata import TraceId
from ...ops.op import Op


class ReadContext(NamedTuple):
    """What a rule needs beside its transform: the ids of the user's objects by those of our copies, and options."""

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
            "keys": getattr(step, "keys", ()),
            "prob": getattr(step, "prob", None),
            "trace_ids": trace_ids if is_traced else (),
        }


class Rule(NamedTuple):
    """One row of the table: how to `read` a transform into an op.

    `generators` are the attribute paths of the parts that it draws from, in the op's order. If it `joins`, it draws
    along with the crop before it, unless its op needs all of its input.
    """

    read: Callable[[Any, ReadContext], Op]
    generators: tuple[str, ...] = ()  # the attributes that lead to the inner steps which draw
    joins: bool = False  # see `Group`; a new row must leave it off, or seeded loaders would give other batches


def numbers(*values: object) -> bool:
    """Whether all `values` are plain real numbers."""
    return all(isinstance(value, Real) for value in values)


def is_float32(dtype: Any) -> bool:
    """Whether a step's `dtype` argument, of NumPy or of torch, means float32."""
    return dtype is not None and torch_dtype(dtype) is torch.float32
