"""Indexing foreground and background."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from monai.config import KeysCollection

from ..index.coarse import coarse_fgbg
from ..index.dense import unraveled
from ..index.fgbg import compact_fgbg, dense_fgbg
from ..rules.rule import Allow, allowing
from ..volumes.sources import Source
from .indexer import Indexer, PairIndexerd, check_inputs, refuse_compact_coordinates
from .options import Sample

_NEEDS_COMPACT = "A reference grid needs compact=True: dense indices of it would be as large as the image."


class FgBgToIndices(Indexer):
    """Find the flat positions of foreground and background, like MONAI's transform of this name.

    See `map_binary_to_indices` for the arguments. With `output_shape`, (N, D) coordinates in that shape are returned.

    Example:
        >>> label = np.eye(8)[None]
        >>> foreground, background = FgBgToIndices(compact=True)(label)
        >>> len(foreground), foreground[1]
        (8, 9)
    """

    def __init__(
        self,
        image_threshold: float = 0.0,
        output_shape: Sequence[int] | None = None,
        *,
        compact: bool = False,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(image_threshold, ignore_values, label_channels, allow)
        refuse_compact_coordinates(compact, output_shape)
        self.output_shape = output_shape
        self._compact = compact

    def __call__(
        self,
        label: Source,
        image: Source | None = None,
        output_shape: Sequence[int] | None = None,
        *,
        reference: Source | None = None,
    ) -> tuple[Any, Any]:
        """With `reference`, `label` and `image` are coarse views of it, and positions count in its shape."""
        output_shape = self.output_shape if output_shape is None else output_shape
        refuse_compact_coordinates(self._compact, output_shape)
        with allowing(self._allowed):
            check_inputs(self, label, image)
            scan = (label, image, self.image_threshold, self._rule)
            if self._compact:
                return compact_fgbg(*scan) if reference is None else coarse_fgbg(*scan, reference)
            if reference is not None:
                raise ValueError(_NEEDS_COMPACT)
            fg, bg = dense_fgbg(*scan)
            return (fg, bg) if output_shape is None else (unraveled(fg, output_shape), unraveled(bg, output_shape))


class FgBgToIndicesd(PairIndexerd):
    """`FgBgToIndices` for dictionaries. It writes ``{key}_fg_indices`` and ``{key}_bg_indices``.

    With `reference_key`, each key is a low-resolution mask of that image, and the indices count in the image's voxels.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> len(FgBgToIndicesd("label", compact=True)(case)["label_bg_indices"])
        56
    """

    def __init__(
        self,
        keys: KeysCollection,
        fg_postfix: str = "_fg_indices",
        bg_postfix: str = "_bg_indices",
        image_key: str | None = None,
        image_threshold: float = 0.0,
        output_shape: Sequence[int] | None = None,
        allow_missing_keys: bool = False,
        *,
        compact: bool = False,
        ignore_values: Sequence[float] | None = None,
        label_channels: Sequence[int] | None = None,
        reference_key: str | None = None,
        allow: Allow = None,
    ) -> None:
        super().__init__(keys, fg_postfix, bg_postfix, image_key, allow_missing_keys)
        if reference_key is not None and not compact:
            raise ValueError(_NEEDS_COMPACT)
        self.reference_key = reference_key
        self.converter = FgBgToIndices(
            image_threshold,
            output_shape,
            compact=compact,
            ignore_values=ignore_values,
            label_channels=label_channels,
            allow=allow,
        )

    def _pair(self, label: Any, image: Any, sample: Sample) -> tuple[Any, Any]:
        return self.converter(label, image, reference=self._named_input(sample, self.reference_key, "reference_key"))


FgBgToIndicesD = FgBgToIndicesDict = FgBgToIndicesd
