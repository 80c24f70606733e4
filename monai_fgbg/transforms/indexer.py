"""What the indexers share. None of them is `Randomizable`, so caches keep what they return."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, MultiSampleTrait, Transform
from monai.utils import TransformBackends

from .._core.names import Naming
from ..index.blended_labels import require_unblended
from ..index.masks import LabelRule, checked_threshold
from ..rules.rule import Allow
from ..volumes.agreement import require_same_place
from ..volumes.sources import Source
from ..volumes.volume import Volume
from .options import Sample, TakesAllow

BACKENDS = [TransformBackends.NUMPY, TransformBackends.TORCH]


class Indexer(Transform, MultiSampleTrait, TakesAllow):
    """The base of the array indexers."""

    backend = BACKENDS

    def __init__(
        self,
        image_threshold: float,
        ignore_values: Sequence[float] | None,
        label_channels: Sequence[int] | None,
        allow: Allow,
    ) -> None:
        self._allow(allow)
        self.image_threshold = checked_threshold(image_threshold)
        self._rule = LabelRule.from_options(label_channels, ignore_values)


class Indexerd(MapTransform, MultiSampleTrait):
    """The base of the dictionary transforms that run `converter` on each key and store the results beside it."""

    backend = BACKENDS
    converter: Any

    def __init__(self, keys: KeysCollection, image_key: str | None, allow_missing_keys: bool) -> None:
        super().__init__(keys, allow_missing_keys)
        self.image_key = image_key

    def _results(self, label: Any, image: Any, sample: Sample) -> dict[str, Any]:
        """What to store, by postfix."""
        raise NotImplementedError

    def _named_input(self, sample: Sample, key: Hashable, argument: str) -> Any:
        if key and key not in sample:
            raise KeyError(f"{argument}={key!r} of {type(self).__name__} is not among the keys {list(sample)}.")
        return sample[key] if key else None

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        sample = dict(data)
        image = self._named_input(data, self.image_key, "image_key")
        for key in self.key_iterator(data):
            with Naming(
                data, {"label": key, "image": self.image_key, "reference": getattr(self, "reference_key", None)}
            ):
                results = self._results(data[key], image, data)
            sample.update({f"{key}{postfix}": result for postfix, result in results.items()})
        return sample


class PairIndexerd(Indexerd):
    """The base of the dictionary indexers that write the two keys that a pos/neg cropper reads."""

    def __init__(
        self, keys: KeysCollection, fg_postfix: str, bg_postfix: str, image_key: str | None, allow_missing_keys: bool
    ) -> None:
        super().__init__(keys, image_key, allow_missing_keys)
        if fg_postfix == bg_postfix:
            raise ValueError(f"fg_postfix and bg_postfix must differ, but both are {fg_postfix!r}.")
        self.fg_postfix = fg_postfix
        self.bg_postfix = bg_postfix

    def _results(self, label: Any, image: Any, sample: Sample) -> dict[str, Any]:
        return dict(zip((self.fg_postfix, self.bg_postfix), self._pair(label, image, sample)))

    def _pair(self, label: Any, image: Any, sample: Sample) -> tuple[Any, Any]:
        return self.converter(label, image)


def check_inputs(transform: Any, label: Source, image: Source | None) -> None:
    """Refuse a `label` that lies elsewhere than `image`, or that lazy resampling has blended."""
    if isinstance(label, (MetaTensor, Volume)):
        require_same_place(image, "image", label, "label")
        require_unblended(transform, label, "label")


def refuse_compact_coordinates(compact: bool, output_shape: Sequence[int] | None) -> None:
    """Raise a ValueError if both `compact` and `output_shape` are given."""
    if compact and output_shape is not None:
        raise ValueError("A compact index holds flat positions, so compact=True cannot go with output_shape.")
