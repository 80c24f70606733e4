"""Grids, boxes, affine maps and the plan. Nothing here knows a file format or touches a voxel."""
