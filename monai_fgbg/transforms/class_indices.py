"""Indexing every class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from monai.config import KeysCollection

from ..index.classes import check_class_options, compact_classes, dense_classes
from ..index.dense import unraveled
from ..rules.rule import Allow, allowing
from ..volumes.sources import Source
from .indexer import Indexer, Indexerd, check_inputs, refuse_compact_coordinates
from .options import Sample


class ClassesToIndices(Indexer):
    """Find the flat positions of each class in one pass, like MONAI's transform of this name.

    See `map_classes_to_indices` for the arguments. With `output_shape`, (N, D) coordinates in that shape are returned.

    Example:
        >>> label = np.eye(8)[None]
        >>> [len(index) for index in ClassesToIndices(num_classes=3)(label)]
        [56, 8, 0]
    """

    def __init__(
        self,
        num_classes: int | None = None,
        image_threshold: float = 0.0,
        output_shape: Sequence[int] | None = None,
        max_samples_per_class: int | None = None,
        *,
        compact: bool = False,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(image_threshold, ignore_values, label_channels, allow)
        check_class_options(num_classes, max_samples_per_class)
        refuse_compact_coordinates(compact, output_shape)
        self.num_classes = num_classes
        self.output_shape = output_shape
        self.max_samples_per_class = max_samples_per_class
        self._compact = compact

    def __call__(
        self, label: Source, image: Source | None = None, output_shape: Sequence[int] | None = None
    ) -> list[Any]:
        output_shape = self.output_shape if output_shape is None else output_shape
        refuse_compact_coordinates(self._compact, output_shape)
        with allowing(self._allowed):
            check_inputs(self, label, image)
            cap = self.max_samples_per_class
            scan = compact_classes if self._compact else dense_classes
            indices = scan(label, image, self.image_threshold, self._rule, self.num_classes, cap)
            return indices if output_shape is None else [unraveled(flat, output_shape) for flat in indices]


class ClassesToIndicesd(Indexerd):
    """`ClassesToIndices` for dictionaries. It writes ``{key}_cls_indices``.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> len(ClassesToIndicesd("label", num_classes=2)(case)["label_cls_indices"][1])
        8
    """

    def __init__(
        self,
        keys: KeysCollection,
        indices_postfix: str = "_cls_indices",
        num_classes: int | None = None,
        image_key: str | None = None,
        image_threshold: float = 0.0,
        output_shape: Sequence[int] | None = None,
        max_samples_per_class: int | None = None,
        allow_missing_keys: bool = False,
        *,
        compact: bool = False,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(keys, image_key, allow_missing_keys)
        self.indices_postfix = indices_postfix
        self.converter = ClassesToIndices(
            num_classes,
            image_threshold,
            output_shape,
            max_samples_per_class,
            compact=compact,
            ignore_values=ignore_values,
            label_channels=label_channels,
            allow=allow,
        )

    def _results(self, label: Any, image: Any, sample: Sample) -> dict[str, Any]:
        return {self.indices_postfix: self.converter(label, image)}


ClassesToIndicesD = ClassesToIndicesDict = ClassesToIndicesd
