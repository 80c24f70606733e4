"""Which voxels are candidates: the index types and the scans that build them."""
