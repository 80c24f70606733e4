"""From a cropper's plan to its patches: their voxels, their trace records and their detection boxes.

Begin at `cutter`.
"""
