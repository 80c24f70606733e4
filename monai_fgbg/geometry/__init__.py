"""Grids, boxes, affine maps and the plan. Nothing here knows a file format or touches a voxel.

Begin at `plan`. A *plan* says where each patch lies in its source, a *box* is a start and a size, and a *window* is a
tuple of slices. A *grid* is a spatial shape with its place in the world. A *map* is a matrix that leads from a voxel of
a result to a place in its source. `corners` works on detection boxes.
"""
