"""Reading a row that `launch_table` has written.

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
    """The address of the row of the launch table that this program works on."""
    return table + tl.load(table + first + tl.program_id(1))


@triton.jit
def whole(word: tl.tensor) -> Any:
    """The int32 in a `word` of a row."""
    return tl.load(word).to(tl.int32)


@triton.jit
def real(word: tl.tensor) -> Any:
    """The float64 in a `word` of a row."""
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def number(words: tl.tensor) -> Any:
    """A number of a row: from the address in the first of two words, or else from the second."""
    address = tl.load(words)
    return tl.where(address != 0, tl.load(address.to(words.dtype), mask=address != 0, other=0), tl.load(words + 1)).to(
        tl.float64, bitcast=True
    )


@triton.jit
def voxel_count(row: tl.tensor) -> Any:
    """How many voxels the result of `row` has."""
    return whole(row) * whole(row + 1) * whole(row + 2)


@triton.jit
def voxels_at(row: tl.tensor, positions: tl.tensor) -> Any:
    """The three coordinates of the voxels at flat `positions` in the result of `row`."""
    lines = positions // whole(row + 2)
    planes = lines // whole(row + 1)
    return planes, lines - planes * whole(row + 1), positions - lines * whole(row + 2)


@triton.jit
def offsets_of(strides: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    """The offsets of the voxels `i`, `j`, `k` in a block whose three strides are at `strides`."""
    return (
        i.to(tl.int64) * tl.load(strides)
        + j.to(tl.int64) * tl.load(strides + 1)
        + k.to(tl.int64) * tl.load(strides + 2)
    )


@triton.jit
def pointers(place: tl.tensor, like: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> Any:
    """Pointers to voxels of the block whose address and strides are at `place`."""
    return tl.load(place).to(like.dtype) + offsets_of(place + 1, i, j, k)
