"""The loops that fill patches, on the CPU and on a GPU.

Begin at `operations`, which has all that ops ask for, and at `job`. A job fills one patch from a box of a volume, by a
copy or a warp, and applies point operations to each voxel on the way. `tasks` has the other kinds of work: filters,
elementwise changes and reductions. `backend` says what a backend must do and picks one of those in `backends/`.

`runs` and `surfaces` stand apart. They work on whole labels, on the host.
"""
