"""A file for each family of steps: its ops, how they are read from MONAI's steps, and examples of them.

Begin at `op` and `registry`. An *op* is an immutable description of one step. It draws from its generators as MONAI's
step would, sees only the sizes, dtypes and affines of its input, and returns an *effect* for each key: *actions* on the
voxels, a record for the trace, and a matrix for the affine. A *move* copies voxels, and a *warp* interpolates them.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # which fills the registry
    importlib.import_module(f"{__name__}.{_module.name}")
