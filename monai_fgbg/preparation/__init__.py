"""The fixed steps at the start of a chain, run on whole volumes with MONAI's results.

Begin at `scan`. Between two steps a key is a `Scan`: its voxels in the dtype and the order in which they were stored,
and a lookup table for what has become of their values. `loading`, `spatial` and `intensities` have a function for each
kind of step, which `compiler.fixed_steps` calls. MONAI's own step makes all metadata, by running on a *stand-in*: a
MetaTensor with next to no voxels.
"""
