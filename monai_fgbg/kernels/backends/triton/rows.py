"""Reading a row of the table of `launching`.

The kernels keep to what Triton 3.0 compiles: no tuple on the left of a loop or of a tuple, and no `tl.pointer_type`.
An address becomes a pointer by taking the type of an argument that is there only for that.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

# Triton evaluates the annotations of arguments when it compiles, so those must be its own types.


@triton.jit
def own_row(table: tl.tensor, first: tl.tensor) -> Any:
    return table + tl.load(table + first + tl.program_id(1))


@triton.jit
def whole(word: tl.tensor) -> Any:
    return tl.load(word).to(tl.int32)


@triton.jit
def real(word: tl.tensor) -> Any:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def number(words: tl.tensor) -> Any:
    """From the address in the first of two words, or from the second."""
    address = tl.load(words)
    return tl.where(address != 0, tl.load(address.to(words.dtype), mask=address != 0, other=0), tl.load(words + 1)).to(
        tl.float64, bitcast=True
    )


@triton.jit
def voxel_count(row: tl.tensor) -> Any:
    return whole(row) * whole(row + 1) * whole(row + 2)


@triton.jit
def voxels_at(row: tl.tensor, positions: tl.tensor) -> Any:
    lines = positions // whole(row + 2)
    planes = lines // whole(row + 1)
    return planes, lines - planes * whole(row + 1), positions - lines * whole(row + 2)


@triton.jit
def offsets_of(strides: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    return (
        i.to(tl.int64) * tl.load(strides)
        + j.to(tl.int64) * tl.load(strides + 1)
        + k.to(tl.int64) * tl.load(strides + 2)
    )


@triton.jit
def pointers(place: tl.tensor, like: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    """Into the block whose address and strides are at `place`."""
    return tl.load(place).to(like.dtype) + offsets_of(place + 1, i, j, k)
