"""`region_table` as a transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import Transform

from ..index.components import check_connectivity
from ..index.region_table import checked_statistics, region_table
from ..rules.rule import Allow, allowing
from ..volumes.sources import Source
from .indexer import BACKENDS, Indexerd, check_inputs
from .options import Sample, TakesAllow


class RegionTable(Transform, TakesAllow):
    """Measure every region of a label; see `region_table`.

    Example:
        >>> label = np.eye(8)[None]
        >>> RegionTable()(label)["area"].tolist()
        [8.0]
    """

    backend = BACKENDS
    intensity: Sequence[str] = ("mean",)

    def __init__(
        self,
        *,
        connected: bool = False,
        connectivity: int | None = None,
        intensity: Sequence[str] | str = "mean",
        allow: Allow = None,
    ) -> None:
        self._allow(allow)
        check_connectivity(connected, connectivity)
        statistics = checked_statistics(intensity)
        if statistics != self.intensity:  # cache keys hash the attributes of the instance
            self.intensity = statistics
        self.connected = connected
        self.connectivity = connectivity

    def __call__(self, label: Source, image: Source | None = None) -> dict[str, np.ndarray]:
        with allowing(self._allowed):
            check_inputs(self, label, image)
            return region_table(
                label, image, connected=self.connected, connectivity=self.connectivity, intensity=self.intensity
            )


class RegionTabled(Indexerd):
    """`RegionTable` for dictionaries. It writes ``{key}_region_table``.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> RegionTabled("label", "image")(case)["label_region_table"]["intensity_mean"].tolist()
        [1.0]
    """

    def __init__(
        self,
        keys: KeysCollection,
        image_key: str | None = None,
        *,
        table_postfix: str = "_region_table",
        connected: bool = False,
        connectivity: int | None = None,
        intensity: Sequence[str] | str = "mean",
        allow_missing_keys: bool = False,
        allow: Allow = None,
    ) -> None:
        super().__init__(keys, image_key, allow_missing_keys)
        self.table_postfix = table_postfix
        self.converter = RegionTable(connected=connected, connectivity=connectivity, intensity=intensity, allow=allow)

    def _results(self, label: Any, image: Any, sample: Sample) -> dict[str, Any]:
        return {self.table_postfix: self.converter(label, image)}


RegionTableD = RegionTableDict = RegionTabled
