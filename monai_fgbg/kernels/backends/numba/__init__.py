"""The backend for the CPU: serial Numba kernels that hold no GIL, which our own threads run side by side.

Begin at `backend`, whose functions implement the protocol. `jobs` has the copies and the affine warps, `paths` the
warps whose coordinates are not affine, and `votes` nnU-Net's warp of labels. Importing any of them imports Numba.
"""
