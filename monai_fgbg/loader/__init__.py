"""`PatchLoader` and `PatchCollate`: the cases, their order, threads, ranks, the device and collation.

Begin at `loader`, and at `worker`, which makes one batch. `datasets` takes the cases and the chain out of a MONAI
dataset. A case is *prepared* once the cached front has run on it; `storage` decides where that is kept, and `prepared`
keeps it for as long as its stamp stays the same. `epochs` and `schedule` say which cases make up each batch on each
rank, `batches` and `prefetch` make them ahead on threads, and `gpu` orders that work against the user's stream.
`preview` and `summary` show the user what the loader does.
"""
