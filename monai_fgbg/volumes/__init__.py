"""`Volume`, and what the package needs to know about any source of voxels."""
