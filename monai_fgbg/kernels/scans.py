"""The kernels that find the voxels of a label, and the rows of bits that they give."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from .._core.compiled import has_numba, import_kernels, is_compilable

ROW_BITS = 2048
ROW_BYTES = ROW_BITS // 8

_SCANS = f"{__package__}.backends.numba.scans"


class BitRows(NamedTuple):
    """Rows of bits, with the flat position at which each starts and the number that are set."""

    starts: np.ndarray
    bits: np.ndarray
    counts: np.ndarray


def scan_kernels(voxels: int, least: int, arrays: Sequence[Any]) -> Any:
    """The module of Numba scans, if they can read `arrays` and are worth using for so many `voxels`; else None.

    They pay from `least` voxels on, and from eight times that if they must be loaded first. A loader's worker may live
    for only one epoch, so it uses them only if it has inherited them.
    """
    if voxels < (least if _SCANS in sys.modules else math.inf if get_worker_info() else 8 * least):
        return None
    usable = all(is_compilable(array) and array.ndim <= 4 and array.strides[-1] == array.itemsize for array in arrays)
    return import_kernels(_SCANS) if usable and has_numba() else None
