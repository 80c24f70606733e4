"""Finding the step that gives another result each time, although it does not say that it is random."""

from __future__ import annotations

import copy
import pickle
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose

from ..chains.splitting import leaves, step_name, with_steps
from .comparison import as_entry, entries_agree

REPEATS_IF_DRAWING = 16  # a coin can land on one side a few times


def random_step(front: Compose, item: Any, scratch: Path) -> str | None:
    """The name of the first step of `front` whose result changes when it is run again on the same input."""
    data = item
    for step in leaves(front):
        alone = with_steps(front, [step])
        generators = _global_generators()
        result = alone(copy.deepcopy(data))
        repeats = 1 if generators == _global_generators() else REPEATS_IF_DRAWING
        with suppress(TypeError), as_entry(result, scratch) as first:  # what lies between steps need not be storable
            for _ in range(repeats):
                with as_entry(alone(copy.deepcopy(data)), scratch) as again:
                    if not entries_agree(first, again):
                        return step_name(step)
        data = result
    return None


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
