"""Indexing by what a whole patch holds."""

from __future__ import annotations

from collections.abc import Sequence

from monai.config import KeysCollection

from .._core.checks import number, patch_size
from ..index.content import content_indices
from ..index.voxel_index import VoxelIndex
from ..rules.rule import Allow, allowing
from ..volumes.sources import Source
from .indexer import Indexer, PairIndexerd, check_inputs


class PatchContentToIndices(Indexer):
    """Find the centers of patches with enough foreground, and of those with little or none, for a pos/neg cropper.

    There is one center for each place where the patch fits. On an axis shorter than the patch, the patch covers the
    axis and the fraction is of the voxels inside the volume.

    Args:
        spatial_size: the patch size. The cropper must use the same, and no jitter.
        min_fg_fraction: the least foreground in a positive; None asks for any at all.
        max_fg_fraction: the most foreground in a negative.
        image_threshold: with an image, the center of a negative must exceed it.
        ignore_values: label values that are not foreground and cannot be the center of a negative.
        label_channels: the channels that are foreground.

    Example:
        >>> label = np.eye(8)[None]
        >>> positives, negatives = PatchContentToIndices(2, min_fg_fraction=0.5)(label)
        >>> len(positives)
        7
    """

    def __init__(
        self,
        spatial_size: Sequence[int] | int,
        min_fg_fraction: float | None = None,
        max_fg_fraction: float = 0.0,
        *,
        image_threshold: float = 0.0,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(image_threshold, ignore_values, label_channels, allow)
        patch_size(spatial_size)
        self.spatial_size = spatial_size
        self.min_fg_fraction = None if min_fg_fraction is None else number(min_fg_fraction, "min_fg_fraction", 0, 1)
        self.max_fg_fraction = number(max_fg_fraction, "max_fg_fraction", 0, 1)

    def __call__(self, label: Source, image: Source | None = None) -> tuple[VoxelIndex, VoxelIndex]:
        with allowing(self._allowed):
            check_inputs(self, label, image)
            limits = (self.min_fg_fraction, self.max_fg_fraction)
            return content_indices(label, image, self.image_threshold, self._rule, self.spatial_size, *limits)


class PatchContentToIndicesd(PairIndexerd):
    """`PatchContentToIndices` for dictionaries. It writes the same two keys as `FgBgToIndicesd`.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> len(PatchContentToIndicesd("label", 2)(case)["label_bg_indices"])
        30
    """

    def __init__(
        self,
        keys: KeysCollection,
        spatial_size: Sequence[int] | int,
        min_fg_fraction: float | None = None,
        max_fg_fraction: float = 0.0,
        *,
        fg_postfix: str = "_fg_indices",
        bg_postfix: str = "_bg_indices",
        image_key: str | None = None,
        image_threshold: float = 0.0,
        allow_missing_keys: bool = False,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(keys, fg_postfix, bg_postfix, image_key, allow_missing_keys)
        self.converter = PatchContentToIndices(
            spatial_size,
            min_fg_fraction,
            max_fg_fraction,
            image_threshold=image_threshold,
            ignore_values=ignore_values,
            label_channels=label_channels,
            allow=allow,
        )


PatchContentToIndicesD = PatchContentToIndicesDict = PatchContentToIndicesd
