"""From a network's scores to labels on the original grid, with MONAI's results.

Begin at `scores`. Between two steps a key is a `Scores`: the network's tensor, and what the steps so far would do to
it. `inversion` finds that out for `Invertd`, and `steps` for the activations and for `AsDiscrete`, which at last makes
voxels. `argmax` makes labels without resampling every class, on the loops of `numba_kernels`.
"""
