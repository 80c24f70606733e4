"""Executes a compiled program on samples.

Begin at `program`, which has the types, and at `executor`, which runs one group. A *group* is a run of folded steps.
Each of its ops draws its random parameters and gives an *effect*, which is added to the `LazyArray` of each key, so
that no voxel is touched until `arrays.samples.materialize` renders them all. `fused` wraps groups as a MONAI transform,
`generators` says what each op draws from, and `inversion` undoes a group.
"""
