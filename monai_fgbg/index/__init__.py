"""Which voxels a patch may be centered on: the types of index, and the scans that build them.

Begin at `fgbg`, the scan for foreground and background; `classes`, `regions`, `content` and `weights` are the others.
All go through a volume in the `blocks` of that file. A *dense* index is MONAI's array of flat positions. A *compact*
one, a `VoxelIndex`, holds the same positions as `segments`: runs of voxels, and rows of bits where runs are short.
"""
