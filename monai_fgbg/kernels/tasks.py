"""What a device is asked to do besides a `Job`. Blocks are channel-first with three spatial axes, in any layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.arrays import Array
from ..geometry.grid import Shape
from ..geometry.plan import Window
from .job import Displacement, Job, PointOp, SamplingGrid

Numbers = Any  # float64 with a row for each group of channels: a NumPy array, or a tensor on the device of the block


class AxisFilter(NamedTuple):
    """Each voxel of the float32 `out` from a run of voxels along one `axis` of `source`.

    Without `starts`, the run lies around the voxel, has zeros beyond the block, and the `weights` are those of a
    filter. Otherwise each voxel has a start and a row of weights, by which the later voxels pull it off the first.
    """

    source: Array
    out: torch.Tensor
    axis: int
    weights: Array
    starts: Array | None = None


# What becomes of a voxel v, where s is the same voxel of the source:
PLUS = 0  # v + s
SHARPEN = 1  # s + (s - v) * numbers[0]
SPREAD = 2  # s of the way from numbers[0] to numbers[1]
FILL = 3  # numbers[0]
POWER = 4  # v ** numbers[0], for v from 0 to 1
PIECEWISE = 5  # the broken line through the evenly spaced heights in tables[0], over the range of the two numbers
BIAS = 6  # v * exp(tables[0] @ tables[1])
NOISE = 7  # v plus counted noise; see `counted`


class Combine(NamedTuple):
    """Change the float32 `out` in place. Each of `numbers` is a float, or a tensor of one."""

    kind: int
    out: Any
    source: Any = None
    numbers: Sequence[Any] = ()
    tables: Sequence[Array] = ()  # contiguous float32


COUNT, MEAN, VARIANCE, LOW, HIGH = range(5)


class Reduction(NamedTuple):
    """The count, mean, deviation, minimum and maximum, of each channel or of all.

    With `nonzero`, the first three leave out the zeros.
    """

    source: Array
    out: torch.Tensor
    nonzero: bool


Formula = Callable[..., Sequence[Any]]  # of NumPy or torch, and then of the columns of each input


class Derive(NamedTuple):
    """Compute a `formula` of a few numbers into `out`, on the device where they are, so that nothing waits for them."""

    formula: Formula
    inputs: Sequence[Numbers]
    out: torch.Tensor


class Call(NamedTuple):
    """Run ``function(out, *inputs)`` in plain torch, in its turn among the tasks. It is for work that has no kernel."""

    function: Callable[..., None]
    inputs: Sequence[Array]
    out: torch.Tensor


Task = Job | AxisFilter | Combine | Reduction | Derive | Call


def with_inputs(task: Task, change: Callable[[Any], Any]) -> Task:
    """`task` with a `change` of each array that it reads on its device."""

    def number(value: Any) -> Any:
        return change(value) if isinstance(value, torch.Tensor) else value

    if isinstance(task, (Derive, Call)):
        return task._replace(inputs=list(map(change, task.inputs)))
    source: Any = None if task.source is None else change(task.source)
    if isinstance(task, Job):
        path = task.path
        if isinstance(path, Displacement):
            path = path._replace(field=change(path.field))
        elif isinstance(path, SamplingGrid):
            path = path._replace(ticks=tuple(map(change, path.ticks)))
        point_ops = tuple([PointOp(code, number(first), number(second)) for code, first, second in task.point_ops])
        return task._replace(source=source, path=path, point_ops=point_ops)
    if isinstance(task, AxisFilter):
        starts = None if task.starts is None else change(task.starts)
        return task._replace(source=source, weights=change(task.weights), starts=starts)
    if isinstance(task, Combine):
        numbers, tables = list(map(number, task.numbers)), list(map(change, task.tables))
        return task._replace(source=source, numbers=numbers, tables=tables)
    return task._replace(source=source)


def inputs_of(task: Task) -> list[Any]:
    """The arrays that `task` reads on its device."""
    if type(task) is Job and task.path is None and not task.point_ops:
        return [task.source]
    found: list[Any] = []
    with_inputs(task, found.append)
    return found


def of_channel(number: Any, channel: int) -> Any:
    """A float, or a tensor with no axes, from one `number` for all channels or one for each."""
    if getattr(number, "ndim", isinstance(number, (list, tuple))):
        number = number[channel if len(number) > 1 else 0]
    return number if isinstance(number, torch.Tensor) else float(number)


MIXERS = (0x21F0AAAD, 0x735A2D97)  # odd multipliers that spread each bit of a word over all others


def counted(window: Window, size: Shape, keys: np.ndarray, mean: float, std: float) -> list[float]:
    """The numbers of normal noise for the `window` of a volume of `size`.

    Two hashes of `keys` and a voxel's place give its radius and its angle in the method of Box and Muller. The place
    is the number of its line, from the first and the steps of a channel and a plane, and its position in that.
    """
    (planes, lines, _), (x, y, z) = (1, *size)[-3:], [0, *(axis.start for axis in window)][-3:]
    return list(map(float, (mean, std, *keys, x * lines + y, planes * lines, lines, z)))


def line_numbers(shape: Shape, numbers: Sequence[float], arange: Any) -> Any:
    """The number of each line of a block of `shape`, from the `numbers` of `counted`. It uses the given `arange`."""
    (first, channel_step, plane_step), (channels, planes, lines) = map(int, numbers[4:7]), map(arange, shape[:3])
    return (first + channels[:, None, None] * channel_step + planes[:, None] * plane_step + lines).reshape(-1)
