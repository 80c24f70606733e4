"""How often a folded warp gives a label voxel another value than MONAI does."""

from __future__ import annotations

import monai.transforms as mt

import monai_fgbg as ours

from .cases import KEYS, PATCH
from .recipe_steps import MODES, abdomen

PATCHES = 12
WARPS = [
    mt.RandAffined(KEYS, prob=1, rotate_range=(0.5,) * 3, scale_range=(0.2,) * 3, mode=MODES),
    mt.RandRotated(KEYS, 0.5, 0.5, 0.5, 1, mode=MODES),
    mt.RandZoomd(KEYS, 1, 0.7, 1.4, ("area", "nearest")),
    mt.Rand3DElasticd(KEYS, (5, 8), (100, 200), prob=1, mode=MODES),
]


def main() -> None:
    print("| warp | label voxels that differ, per million | largest difference in the image |\n|---|--:|--:|")
    for warp in WARPS:
        chain = mt.Compose([mt.RandSpatialCropd(KEYS, PATCH), warp]).set_random_state(0)
        fast, shares, largest = ours.accelerate(chain), 0.0, 0.0
        for _ in range(PATCHES):
            mine, theirs = fast(abdomen()), chain(abdomen())
            shares += (mine["label"] != theirs["label"]).double().mean().item()
            largest = max(largest, (mine["image"] - theirs["image"]).abs().max().item())
        print(f"| `{type(warp).__name__}` | {1e6 * shares / PATCHES:.1f} | {largest:.0e} |")


if __name__ == "__main__":
    main()
