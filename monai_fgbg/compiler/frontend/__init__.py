"""Reads a chain into a program, whose steps have ops where `ops.registry` knows them.

Begin at `reader`. It runs after `copies` has made our own copy of the chain, with our croppers in the place of MONAI's.
"""
