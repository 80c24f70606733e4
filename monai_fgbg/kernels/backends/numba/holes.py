"""The loop of `kernels.holes`."""

from __future__ import annotations

from typing import Any

from ...._core.compiled import kernel

_OUTSIDE = 2


@kernel()
def fill_holes(mask: Any) -> None:
    """Flood the zeros of `mask` from its border, a run at a time. All that stays dry becomes 1."""
    planes, lines, length = mask.shape
    spans = [(0, 0, 0, 0)][:0]  # the stretches of lines that lie beside the outside
    for first_plane in range(planes):
        for first_line in range(lines):
            is_border = first_plane in (0, planes - 1) or first_line in (0, lines - 1)
            spans.append((first_plane, first_line, 0, length if is_border else 1))
            spans.append((first_plane, first_line, length - 1, length))
            while spans:
                plane, line, at, stop = spans.pop()
                row = mask[plane, line]
                while at < stop:
                    if row[at] == 0:
                        start = at
                        while start > 0 and row[start - 1] == 0:
                            start -= 1
                        while at < length and row[at] == 0:
                            at += 1
                        for inner in range(start, at):
                            row[inner] = _OUTSIDE
                        for z, y in ((plane - 1, line), (plane + 1, line), (plane, line - 1), (plane, line + 1)):
                            if 0 <= z < planes and 0 <= y < lines:
                                spans.append((z, y, start, at))
                    at += 1
    voxels = mask.reshape(-1)
    for at in range(len(voxels)):
        voxels[at] = voxels[at] != _OUTSIDE
