"""The options that change how voxels are drawn and how patches sit around them."""

from __future__ import annotations

from dataclasses import dataclass

from .._checks import number


@dataclass(frozen=True)
class Controls:
    """With all at their defaults, draws are MONAI's."""

    padded: bool = False
    keep_center: bool = False
    jitter: float = 0.0
    exact_ratio: bool = False
    uniform: float = 0.0
    on_empty: str = "raise"

    def __post_init__(self) -> None:
        number(self.jitter, "jitter", 0, 1)
        number(self.uniform, "uniform")
        if self.on_empty not in ("raise", "uniform"):
            raise ValueError(f"on_empty must be 'raise' or 'uniform', got {self.on_empty!r}.")

    def uniform_share(self, other_weights: float) -> float:
        """The share of patches that are placed anywhere."""
        return self.uniform / (self.uniform + other_weights) if self.uniform else 0.0


NO_CONTROLS = Controls()
