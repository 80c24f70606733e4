"""The loops that fill patches, on the CPU and on a GPU.

Begin at `operations`, which has all that ops ask for, and at `job`. A job fills one patch from a box of a volume, by a
copy or a warp, and applies point operations to each voxel on the way. `tasks` has the other kinds of work: filters,
elementwise changes and reductions. `backend` says what a backend must do and picks one of those in `backends/`.

Other files stand apart and work on whole arrays: `runs`, `surfaces` and `holes` on labels, `coded`, `grid_sample` and
`zoom` on volumes, `winners` on scores, and `scans` for the indices.
"""
