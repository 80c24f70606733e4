"""Finding the step that gives another result each time, although it does not say that it is random."""

from __future__ import annotations

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai.transforms import Compose

from ..runtime.compose import leaves, step_name, with_steps
from ..runtime.introspection import generator_states
from .comparison import as_entry, entries_agree

REPEATS_IF_DRAWING = 16  # a coin can land on one side a few times


def random_step(front: Compose, item: Any, scratch: Path) -> str | None:
    """The name of the first step of `front` whose result changes when it is run again on the same input."""
    data = item
    for step in leaves(front):
        alone, before = with_steps(front, [step]), generator_states(step)
        result = alone(copy.deepcopy(data))
        if varies(alone, data, result, scratch, 1 if before == generator_states(step) else REPEATS_IF_DRAWING):
            return step_name(step)
        data = result
    return None


def varies(chain: Compose, data: Any, result: Any, scratch: Path, repeats: int = 1) -> bool:
    """Whether `chain`, which has made `result` of `data`, makes something else of it in one of `repeats` runs."""
    with suppress(TypeError), as_entry(result, scratch) as first:  # what lies between steps need not be storable
        for _ in range(repeats):
            with as_entry(chain(copy.deepcopy(data)), scratch) as again:
                if not entries_agree(first, again):
                    return True
    return False
