"""`PatchLoader` and `PatchCollate`: cases, their order, threads, ranks, the device and collation."""
