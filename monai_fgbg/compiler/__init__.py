"""Turns a user's chain into a program, which `runtime` executes.

Begin at `compile.compile`, which lists the passes; `accelerate` is the public way to it. The `frontend` reads each
transform into a step with an op, by the registry of `ops`. The `passes` decide which steps are
cached and which are folded, `verify` compares each op with the installed MONAI, and `report` tells the user the
outcome. A step is *folded* if its op runs in its place, and otherwise it *runs as it is*. The *front* is the part of a
chain before its first random step, which a dataset or a loader caches; `front` has the steps that we add to it.
"""
