"""The backend for CUDA. Importing this package does not import Triton.

Begin at `queue`, which collects the tasks of a batch. `scheduler` sorts them into waves, whose tasks are alike and
share one launch. `launch_table` writes a row of addresses and numbers for each channel of each task, and `launcher`
starts the kernels of `jobs` and `passes` on those rows. A variant is what one kernel is compiled for; `validation`
compares each with plain torch at its first use, and that takes the place of any that fails.
"""

from ...lowering import TaskBackend
from .queue import submit

TRITON = TaskBackend(submit)
