"""One sampler per file: each turns an index and a random state into a plan, on the host.

Begin at `pos_neg`, the usual one. The *candidates* are the voxels that a center may be drawn from, a *request* has the
number and the size of the patches, and the *controls* are our options beyond MONAI's. `placement` turns drawn voxels
into boxes that fit.
"""
