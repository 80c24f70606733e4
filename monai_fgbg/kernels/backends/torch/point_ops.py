"""The `PointOps` of jobs in plain torch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...job import ADD, CLIP, DIVIDE, IS_CLASS, MULTIPLY, STANDARDIZE_NONZERO, PointOps
from ...tasks import of_channel
from ...transfers import uploaded


def apply_point_ops(out: torch.Tensor, point_ops: PointOps) -> None:
    """Change the channel-first `out` in place."""
    for (number, channel), (code, *numbers) in itertools.product(enumerate(out), point_ops) if point_ops else ():
        own = [of_channel(each, number) for each in numbers]
        _apply(
            channel,
            code,
            *(each.float() if isinstance(each, torch.Tensor) else float(np.float32(each)) for each in own),
        )


def apply_point_ops_to_each(outs: torch.Tensor, point_ops: Sequence[PointOps]) -> None:
    """Change each row of `outs` by its own `point_ops`. Neighbors with the same codes share each operation."""
    first = 0
    for codes, alike in itertools.groupby(point_ops, lambda own: [point.code for point in own]):
        group = list(alike)
        rows, first = outs[first : first + len(group)], first + len(group)
        if len(group) == 1:
            apply_point_ops(rows[0], group[0])
            continue
        for code, column in zip(codes, zip(*group)):
            _apply(rows, code, *(_table([point[at] for point in column], rows) for at in (1, 2)))


def _table(numbers: Sequence[Any], rows: torch.Tensor) -> torch.Tensor:
    """For each of `rows` and each of its channels, one of `numbers` as float32 that broadcasts over the voxels."""
    channels = rows.shape[1]
    on_host = [np.broadcast_to(own, channels).astype(float) for own in numbers if not isinstance(own, torch.Tensor)]
    sent = iter(uploaded(on_host, rows.device) if on_host else ())
    table = torch.stack([own.expand(channels) if isinstance(own, torch.Tensor) else next(sent) for own in numbers])
    return table.float()[..., None, None, None]


def _apply(values: torch.Tensor, code: int, first: Any, second: Any) -> None:
    if code in (ADD, MULTIPLY, DIVIDE):
        values.add_(first) if code == ADD else values.mul_(first) if code == MULTIPLY else values.div_(first)
    elif code == CLIP:
        values.clamp_(min=first).clamp_(max=second)
    elif code == STANDARDIZE_NONZERO:
        values.copy_(torch.where(values != 0, (values - first) / second, values))
    else:
        values.copy_(values.trunc() == first if code == IS_CLASS else values >= first)
