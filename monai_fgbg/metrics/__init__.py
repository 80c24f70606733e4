"""MONAI's Dice and surface metrics, for one-hot tensors and label maps alike.

Begin at `dice` or `distances`. Their classes derive from MONAI's, which keep the buffers, gather them from all ranks
and reduce them. Only the scoring of a batch is ours. `classes` says which voxels belong to a class, and `headers` where
they lie. `overlaps` counts the voxels for Dice, and `masks` gives the distances each class as runs.
"""
