"""Decoding only the top of a JPEG tile. Half of the tiles under a patch reach below it, on average by half."""

from __future__ import annotations

_BASELINE_FRAME, _SCAN = 0xC0, 0xDA
_CONTEXT_ROWS = 4  # colors are stored at half the size and interpolated, so a row depends on the next ones


def shortened(data: bytes, rows: int) -> bytes | None:
    """A stream that decodes to the same first `rows` and few more, if this one stores its rows in order."""
    at, frame = 2, 0
    while at + 10 < len(data) and data[at] == 0xFF:
        if data[at + 1] == _BASELINE_FRAME:
            frame = at
        elif data[at + 1] == _SCAN:
            height = int.from_bytes(data[frame + 5 : frame + 7], "big")
            has_all_colors = data[at + 4] == data[frame + 9]
            if not (frame and has_all_colors and rows + _CONTEXT_ROWS < height):
                return None
            return b"".join([data[: frame + 5], (rows + _CONTEXT_ROWS).to_bytes(2, "big"), data[frame + 7 :]])
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return None
