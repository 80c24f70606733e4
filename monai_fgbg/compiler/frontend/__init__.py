"""The table of MONAI's steps that have an op. A subclass is not in it, since it may do anything."""

from .bookkeeping import BOOKKEEPING
from .intensities import INTENSITIES
from .moves import MOVES
from .rule import Rule
from .warps import WARPS

TABLE: dict[type, Rule] = {**MOVES, **WARPS, **INTENSITIES, **BOOKKEEPING}
