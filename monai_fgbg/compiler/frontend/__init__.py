"""Reads MONAI's transforms into steps with ops. No other part of the compiler knows their classes.

Begin at `TABLE` below, which has a `Rule` for each class that can be folded. A subclass is not in it, since it may do
anything. The rules are in `moves`, `warps`, `intensities`, `smooth_fields` and `bookkeeping`. `reader` applies them to
a chain, after `copies` has made our own copy of that, with our croppers in the place of MONAI's.
"""

from .bookkeeping import BOOKKEEPING
from .intensities import INTENSITIES
from .moves import MOVES
from .rule import Rule
from .smooth_fields import SMOOTH_FIELDS
from .warps import WARPS

TABLE: dict[type, Rule] = {**MOVES, **WARPS, **INTENSITIES, **SMOOTH_FIELDS, **BOOKKEEPING}
