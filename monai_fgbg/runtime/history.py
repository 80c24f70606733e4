"""Noting in each sample which random steps have fired on it, for a preview. Training does not pay for this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from monai.transforms import RandomizableTransform

from .._core.steps import step_name
from ..arrays.samples import Data, samples_in
from ..transforms.compose import leaves
from .program import Step

HISTORY = "monai_fgbg_history"  # the key of a sample that holds the name of its case, and then those of the steps


class Historian(np.random.RandomState):
    """The generator of a worker whose samples keep a history. A folded step fires by its first `random_sample`."""

    _first: Any = None

    def random_sample(self, size: Any = None) -> Any:
        drawn = super().random_sample(size)
        self._first = drawn if self._first is None else self._first
        return drawn

    def folded(self, step: Step, is_chosen: bool, run: Callable[[Any], Data], sample: Any) -> Data:
        """`run` the folded `step`. One that has no chance of its own is noted if a container has chosen it."""
        assert step.op is not None
        history, prob, self._first = sample.get(HISTORY, ()), step.op.prob, None
        result = run(sample)
        fired = is_chosen if prob is None else self._first is not None and self._first < prob
        return _noted(result, [(*history, *[step.name] * fired)])

    def as_it_is(self, stage: Any, run: Callable[[Any], Data], data: Any) -> Data:
        """`run` the worker's own copy of a `stage` that is not folded. That does not get to see the history."""
        histories = [own.pop(HISTORY, ()) if isinstance(own, dict) else () for own in samples_in(data)]
        steps = [step for step in leaves(stage, any_order=True) if isinstance(step, RandomizableTransform)]
        for step in steps:
            step._do_transform = False
        result = run(data)
        return _noted(result, [(*own, *(step_name(step) for step in steps if step._do_transform)) for own in histories])


def _noted(data: Data, histories: list[tuple[str, ...]]) -> Data:
    samples = samples_in(data)
    for at, sample in enumerate(samples):
        if isinstance(sample, dict):
            sample[HISTORY] = histories[at * len(histories) // len(samples)]
    return data
