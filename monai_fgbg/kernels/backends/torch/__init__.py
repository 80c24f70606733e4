"""The backend in plain torch, which serves on the host without Numba, and on a GPU for what Triton cannot do.

Begin at `runner.run`, which takes each kind of task. `warps` has the jobs that resample, `point_ops` their point
operations, and `elementwise` the `Combine` tasks.
"""

from ...lowering import TaskBackend
from .runner import run

TORCH = TaskBackend(run)
