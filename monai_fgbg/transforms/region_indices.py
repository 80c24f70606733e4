"""Indexing foreground by region."""

from __future__ import annotations

from collections.abc import Sequence

from monai.config import KeysCollection

from ..index.components import check_connectivity
from ..index.region_index import RegionIndex
from ..index.regions import region_indices
from ..index.voxel_index import VoxelIndex
from ..rules.rule import Allow, allowing
from ..volumes.sources import Source
from .indexer import Indexer, PairIndexerd, check_inputs


class RegionsToIndices(Indexer):
    """Index the regions of a label, and its background, for `RandCropByRegions`.

    Args:
        image_threshold: with an image, background is only where the image exceeds it.
        connected: regions are the connected components of each label value; with False, the values are instance ids.
        connectivity: on how many axes two neighbors may differ; by default on all.
        ignore_values: label values that are neither region nor background.
        label_channels: the channels that are foreground. Each has components of its own.

    Example:
        >>> label = np.eye(8)[None]
        >>> regions, background = RegionsToIndices(connectivity=1)(label)
        >>> len(regions.region_ids)
        8
    """

    def __init__(
        self,
        image_threshold: float = 0.0,
        *,
        connected: bool = True,
        connectivity: int | None = None,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(image_threshold, ignore_values, label_channels, allow)
        check_connectivity(connected, connectivity)
        self.connected = connected
        self.connectivity = connectivity

    def __call__(self, label: Source, image: Source | None = None) -> tuple[RegionIndex, VoxelIndex]:
        with allowing(self._allowed):
            check_inputs(self, label, image)
            return region_indices(label, image, self.image_threshold, self._rule, self.connected, self.connectivity)


class RegionsToIndicesd(PairIndexerd):
    """`RegionsToIndices` for dictionaries. It writes the same two keys as `FgBgToIndicesd`.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> RegionsToIndicesd("label")(case)["label_fg_indices"].region_sizes.tolist()
        [8]
    """

    def __init__(
        self,
        keys: KeysCollection,
        fg_postfix: str = "_fg_indices",
        bg_postfix: str = "_bg_indices",
        image_key: str | None = None,
        image_threshold: float = 0.0,
        *,
        allow_missing_keys: bool = False,
        connected: bool = True,
        connectivity: int | None = None,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(keys, fg_postfix, bg_postfix, image_key, allow_missing_keys)
        self.converter = RegionsToIndices(
            image_threshold,
            connected=connected,
            connectivity=connectivity,
            ignore_values=ignore_values,
            label_channels=label_channels,
            allow=allow,
        )


RegionsToIndicesD = RegionsToIndicesDict = RegionsToIndicesd
