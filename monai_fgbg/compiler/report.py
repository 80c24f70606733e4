"""What `accelerate` did with each step of a chain."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from monai.transforms import Compose

from ..runtime.compose import is_cacheable, with_steps
from .frontend.copies import own_copy

CACHED, FOLDED, AS_IT_IS = "cached", "folded", "run as it is"
_REPEATS = 3


class Line(NamedTuple):
    """One step. `stage` is the position of the step that does its work in the accelerated chain."""

    name: str
    status: str
    reason: str
    stage: int
    whole_volume: bool = False  # it passes over a whole volume at each fetch
    milliseconds: float | None = None
    leaves_boxes: bool = False  # it moves the image, and the detection boxes do not follow
    is_unavoidable: bool = False  # no other order of the steps would spare that pass over a whole volume

    @property
    def is_added(self) -> bool:
        """Whether the step is one that `accelerate` has added, and not one of the user's."""
        return self.name.startswith("(")


class Report:
    """Print it, or go through its `lines`. Call it with a case for a report with times."""

    def __init__(self, lines: Sequence[Line], chain: Compose) -> None:
        self.lines, self._chain = tuple(lines), chain

    def __call__(self, case: Any) -> Report:
        """Time each step on `case`. The random state of the chain stays as it is."""
        chain = own_copy(self._chain, {})
        data, times = case, []
        for step in chain.transforms:
            alone, taken = with_steps(chain, [step]), []
            for _ in range(1 if is_cacheable(step) else _REPEATS):  # the first call may compile a kernel
                given = copy.deepcopy(data)  # a step may work in place
                start = time.perf_counter()
                result = alone(given)
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                taken.append(1000 * (time.perf_counter() - start))
            data = result
            times.append(min(taken))
        first_lines = {line.stage: line for line in reversed(self.lines)}
        timed = [
            line._replace(milliseconds=times[line.stage]) if first_lines[line.stage] is line else line
            for line in self.lines
        ]
        return Report(timed, self._chain)

    def __str__(self) -> str:
        timed = any(line.milliseconds is not None for line in self.lines)
        width = max([len(line.name) for line in self.lines], default=0)
        rows = []
        for line in self.lines:
            time_taken = f"{'same pass':>12}  " if line.milliseconds is None else f"{line.milliseconds:9.2f} ms  "
            rows.append(
                f"{line.name:{width}}  {line.status:{len(AS_IT_IS)}}  {time_taken if timed else ''}{line.reason}"
            )
        return "\n".join(rows) or "The chain has no steps."

    __repr__ = __str__
