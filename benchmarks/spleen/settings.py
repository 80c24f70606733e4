"""The recipe and its presets."""

from __future__ import annotations

from dataclasses import dataclass

MODES = {
    "monai": "MONAI's indexer, cropper and collation",
    "drop-in": "our indexer, cropper and Dice, with MONAI's arguments",
    "tuned": "the same with compact=True and PatchCollate",
    "loader": "accelerate for every Compose, PatchLoader for the loader, and our Dice",
}


@dataclass(frozen=True)
class Settings:
    """The defaults are the spleen recipe. `window` None scales each image by its own percentiles, as MR needs."""

    steps: int = 2400
    patch: int = 96
    channels: tuple[int, ...] = (32, 64, 128, 256, 512)
    classes: int = 2
    spacing: tuple[float, ...] = (1.5, 1.5, 2.0)
    window: tuple[float, float] | None = (-57, 164)
    learning_rate: float = 0.2
    validation_interval: int = 5  # in epochs
    augment: bool = False
    network: bool = True
    seed: int = 0
    device: str = "cpu"


PRESETS = {
    "full": Settings(),
    "small": Settings(steps=16, patch=48),
    "hippocampus": Settings(
        steps=200,
        patch=32,
        channels=(16, 32, 64),
        classes=3,
        spacing=(1, 1, 1),
        window=None,
        learning_rate=0.05,
        validation_interval=25,
    ),
}
