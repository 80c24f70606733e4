"""Typed, immutable descriptions of steps: what each draws, and what that does. None holds a transform of MONAI.

Begin at `op`. An *op* draws from its generators as MONAI's step would, sees only the sizes, dtypes and affines of its
input, and returns an *effect* for each key: *actions* on the voxels, a record for the trace, and a matrix for the
affine. The other files have the ops of one family each. A *move* copies voxels, and a *warp* interpolates them.
"""
