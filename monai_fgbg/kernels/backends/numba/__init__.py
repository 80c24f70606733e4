"""The backend for the CPU: serial Numba kernels that hold no GIL, which our own threads run side by side.

Begin at `backend`, whose functions implement the protocol. `copies` has the crops, flips and turns,
`jobs` the pads and the affine warps, `paths` the warps whose coordinates are not affine, and `votes`
nnU-Net's warp of labels. Importing any of them imports Numba.
"""
