"""The patch cache, which keeps each case after the front of its chain in a file that patches are read from.

Begin at `patch_cache`, the dataset, and at `stored_front`, which finds or builds the file of one case. That file is an
*entry*; `entry_format` describes it. A *recipe* is the stored part of a chain, whose `fingerprint` is part of each
entry's name. An entry is *fresh* if it is what the chain would give now, which `freshness` decides, with the
`dependencies` of the user's steps. `integrity` finds an entry that was altered.
"""
