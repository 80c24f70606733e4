"""From a plan to patches: their voxels, their affine and trace records, and the way back."""
