"""The passes of the compiler: pure functions from a `Program` to a new one.

`compiler.compile.PASSES` has their order. Begin at `groups`, which decides what is folded and what is cached.
`lazy` and `boxes` find out beforehand what that needs, `exact` folds the fixed steps that are left, and
 `stages` and `rules` afterwards add steps of our own.
"""
