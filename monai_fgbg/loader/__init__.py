"""`PatchLoader` and `PatchCollate`: the cases, their order, threads, ranks, the device and collation.

Begin at `loader`, and at `worker`, which makes one batch. `datasets` takes the cases and the chain out of a MONAI
dataset. A case is *prepared* once the cached front has run on it, and `prepared` keeps it. `schedule` says which cases
make up each batch, `prefetch` runs the workers ahead on threads, and `gpu` orders their work against the user's stream.
`preview` and `summary` show the user what the loader does.
"""
