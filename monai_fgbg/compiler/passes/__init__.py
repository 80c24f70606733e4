"""The passes of the compiler: pure functions from a `Program` to a new one.

`compiler.compile.PASSES` has their order. Begin at `groups`, which decides what is folded and what is cached. `labels`,
`lazy` and `boxes` find out beforehand what that needs, and `stages` afterwards adds steps of our own.
"""
