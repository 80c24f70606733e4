"""Running waves of tasks on a GPU. All launches read one table, which has a row of 8-byte words for each channel."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...._core.compiled import import_kernels
from ....geometry.maps import as_whole_steps
from ...job import Displacement, Job, SamplingGrid
from ...tasks import AxisFilter, Call, Combine, Derive, Reduction, Task, inputs_of, of_channel, with_inputs
from ...transfers import is_on_host, uploaded
from ..torch import TORCH

MOVE, AFFINE, DISPLACED, GRID, VOTE, DISPLACED_VOTE = range(6)
VOTES = VOTE, DISPLACED_VOTE
PATH_WORDS = 20
_PATH_NAMES = ("move", "warp", "elastic warp", "warp on a float32 grid", "warp of labels", "elastic warp of labels")
_MOST = 2**29  # of voxels and of whole coordinates, which the kernels count in 32 bits
DTYPES = {torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_FORMATS: Any = {float: "d", np.float64: "d"}  # any other word is an int64

Words = list[int | float]


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    task: type
    source: torch.dtype
    out: torch.dtype
    path: int = MOVE
    linear: bool = False

    def __str__(self) -> str:
        names = {
            Job: "linear " * self.linear + _PATH_NAMES[self.path],
            AxisFilter: "filter",
            Combine: "intensity change",
        }
        return f"{names.get(self.task, 'statistics')} of {self.source} to {self.out}".replace("torch.", "")


def variant_of(task: Task) -> Variant | None:
    """The kernel variant that runs `task`, or None for a task that is left to torch."""
    if isinstance(task, (Derive, Call)):
        return None
    source: Any = task.out if task.source is None else task.source
    voxels = source.numel() if isinstance(task, Reduction) else math.prod(task.out.shape[1:])
    if voxels >= 2 * _MOST or source.dtype not in DTYPES or task.out.dtype not in DTYPES:
        return None
    if not isinstance(task, Job):
        return Variant(type(task), source.dtype, task.out.dtype)
    if max(*task.shape, _reach_of(task)) >= _MOST:
        return None
    return Variant(Job, source.dtype, task.out.dtype, _path_of(task), task.linear)


def _reach_of(job: Job) -> float:
    """No coordinate of `job` is further from zero."""
    x, y, z = job.out.shape[1:]
    reach = max([abs(a) * x + abs(b) * y + abs(c) * z + abs(d) for a, b, c, d in job.matrix.tolist()])
    return float(
        reach + np.abs(job.path.pull).sum() * job.path.largest if isinstance(job.path, Displacement) else reach
    )


def _path_of(job: Job) -> int:
    if job.votes:
        return VOTE if job.path is None else DISPLACED_VOTE
    if job.path is not None:
        return DISPLACED if isinstance(job.path, Displacement) else GRID
    return AFFINE if job.linear or as_whole_steps(job.matrix) is None else MOVE


def on_one_device(tasks: Sequence[Task], device: torch.device) -> list[Task]:
    """`tasks` with all that they read on `device`."""
    foreign = [
        [each for each in inputs_of(task) if isinstance(each, np.ndarray) or each.device != device] for task in tasks
    ]
    on_host = {id(each): each for each in itertools.chain(*foreign) if is_on_host(each)}
    moved = dict(zip(on_host, uploaded(list(on_host.values()), device))) if on_host else {}

    def placed(array: Any) -> Any:
        return moved[id(array)] if id(array) in moved else array if array.device == device else array.to(device)

    return [with_inputs(task, placed) if own else task for task, own in zip(tasks, foreign)]


def launch(waves: Sequence[tuple[Variant | None, Sequence[Task]]], device: torch.device) -> None:
    """Run each wave on the kernel of its variant, or in plain torch if it has none."""
    rows = [[row for task in tasks for row in _rows(task, variant)] if variant else [] for variant, tasks in waves]
    if any(rows):
        (table,) = uploaded([_table(list(itertools.chain(*rows)))], device)
    for (variant, tasks), own, first in zip(waves, rows, itertools.accumulate(map(len, rows), initial=0)):
        if variant is None:
            TORCH.run(tasks)
        else:
            _triton().launch(variant, table, first, len(own), max(math.prod(row[:3]) for row in own))


def _triton() -> Any:
    return import_kernels(f"{__package__}.launcher")


def _table(rows: Sequence[Words]) -> np.ndarray:
    """It begins with the position of each row."""
    words = [*itertools.accumulate(map(len, rows[:-1]), initial=len(rows)), *itertools.chain(*rows)]
    layout = "".join(map(_FORMATS.get, map(type, words), itertools.repeat("q")))
    return np.frombuffer(struct.pack(layout, *words), np.int64)


def _rows(task: Any, variant: Variant) -> Iterator[Words]:
    """Words 0 to 2 are the size, 3 to 6 the address and the strides of `out`, and 7 to 10 those of the source."""
    out, source = task.out, task.out if task.source is None else task.source
    if isinstance(task, Reduction):
        channels = len(source) // len(out)
        for group in range(len(out)):
            places = *_place(out, group), 0, 0, *_place(source, group)
            yield [*source.shape[1:], *places, channels, source.stride(0), task.nonzero]
        return
    shared = _job_words(task, variant.path) if isinstance(task, Job) else _pass_words(task)
    numbers = task.numbers if isinstance(task, Combine) else ()
    (channels, *size), (out_step, *out_steps), (step, *steps) = out.shape, out.stride(), source.stride()
    for channel in range(channels):
        row = [*size, out.data_ptr() + channel * out_step * out.itemsize, *out_steps]
        row += [source.data_ptr() + channel * step * source.itemsize, *steps, *shared]
        if isinstance(task, Job):
            row += [float(task.fill[channel]), len(task.point_ops)]
            for code, first, second in task.point_ops:
                row += [code, *_number(first, channel), *_number(second, channel)]
        else:
            row += [channel, *[word for number in numbers for word in _number(number, channel)]]
        yield row


def _place(block: torch.Tensor, channel: int) -> tuple[int, ...]:
    steps = block.stride()
    return (block.data_ptr() + channel * steps[0] * block.itemsize, *steps[1:])


def _number(number: Any, channel: int) -> tuple[int, float]:
    """Its address on the device, or else zero and its value."""
    if isinstance(number, torch.Tensor):
        return _place(number, channel if len(number) > 1 else 0)[0], 0.0
    return 0, of_channel(number, channel)


def _job_words(job: Job, path: int) -> Words:
    """From word 11: the padding, then the origin, size and shape of the source, the matrix, and the path."""
    matrix, further = np.asarray(job.matrix, np.float64), []
    if isinstance(job.path, Displacement):
        field = job.path.field
        addresses = [_place(field, max(channel + len(field) - 3, 0))[0] for channel in range(3)]
        further = [*addresses, *field.stride()[1:], *job.path.pull.astype(np.float64).ravel().tolist()]
    elif isinstance(job.path, SamplingGrid):
        order, weights = list(job.path.order), job.path.weights.astype(np.float64)
        matrix = job.path.matrix[order]
        further = [job.path.ticks[axis].data_ptr() for axis in order] + weights[:, [*order, 3]].ravel().tolist()
        further += [*map(float, job.path.scales), job.path.is_float32, job.path.align_corners]
    entries = matrix.ravel().tolist()
    entries = list(map(round, entries)) if path in (MOVE, GRID) else entries
    further += [0] * (PATH_WORDS - len(further))
    return [job.padding, *job.origin, *job.source.shape[1:], *job.shape, *entries, *further]


def _pass_words(task: Any) -> Words:
    if isinstance(task, AxisFilter):
        weights: Any = task.weights
        starts: Any = task.starts
        lengths = task.source.shape[1 + task.axis], weights.shape[-1]
        return [task.axis, *lengths, weights.data_ptr(), 0 if starts is None else starts.data_ptr()]
    addresses = [table.data_ptr() for table in task.tables] + [0, 0]
    return [task.kind, *addresses[:2], task.tables[0].shape[-1] if task.tables else 0]
