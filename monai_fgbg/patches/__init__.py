"""From a plan to patches: their voxels, their affine and trace records, and the way back.

Begin at `cutter`, which serves the croppers, and at `views`, which serves folded steps. A *view* describes a patch that
has not been made yet, and `renderer` makes it. A *pass* is work that no view can express, such as a filter. A step is
*deferred* if it is only noted on a Volume, for the crop to carry out. `metadata` and `records` give a patch MONAI's.
"""
