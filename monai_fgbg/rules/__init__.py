"""The input that is refused, because its result would be wrong. ``docs/rules.md`` lists it for users.

Begin at `rule`. Each other module has the rules of one subject, and each rule is one function that holds its name, its
test and its message. A rule takes plain facts, such as arrays, affines and MONAI's steps, so that every package below
can apply it. Every module with rules is imported here, so that `allow` knows all names.
"""

from . import files, indices, labels, metrics, moves, places, predictions, scans, values  # noqa: F401
