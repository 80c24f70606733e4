"""`Volume`, and what the package needs to know about any source of voxels.

Begin at `volume`. A Volume is an immutable array, in memory or in a file, that is read a window at a time. Its *header*
is a MetaTensor that has the metadata and no voxels. A *source* is a Volume, an array or a tensor, and `sources` gives
the shape, header and grid of any. `agreement` checks that two of them belong together.
"""
