"""What the croppers that draw from a label, or from indices of it, share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from .._naming import Naming, describe
from ..centers.candidates import Candidates, candidates_of
from ..grid import Shape, Source, grid_of, resolve_size
from ..index.voxel_index import is_coarse
from ..volumes.volume import with_pending_applied
from .cropper import Sample
from .random_cropper import RandomCropper, RandomCropperd


class LabelCropper(RandomCropper):
    """The base of the array croppers that draw from indices."""

    def _scan(self, label: Source, image: Source | None) -> Sequence[Any]:
        """Compact indices of `label`."""
        raise NotImplementedError

    def _prepare(
        self, label: Source | None, image: Source | None, indices: Sequence[Any] | None
    ) -> tuple[Sequence[Any], list[Candidates], Shape, Shape]:
        """The indices, scanned if None; their candidates; the patch size; and the spatial shape."""
        if indices is None:
            if label is None:
                raise ValueError(f"There is no {describe('label')} to scan and there are no indices; give one of them.")
            label, image = with_pending_applied(label), with_pending_applied(image)
        reference = image if label is None else label
        if reference is None:
            raise ValueError("A label or an image is needed to tell the spatial shape that the indices count in.")
        grid = grid_of(reference, "label")
        size = resolve_size(self.spatial_size, grid.shape)
        if indices is None:
            indices = self._scan(reference, image)
        return indices, candidates_of(indices, grid, reference, size, self._controls), size, grid.shape


class LabelCropperd(RandomCropperd):
    """The base of their dictionary forms."""

    label_key: str
    image_key: str | None

    def _randomize_with(self, label: Any, image: Any, indices: list[Any] | None) -> None:
        raise NotImplementedError

    def __call__(self, data: Sample, lazy: bool | None = None) -> list[dict[Hashable, Any]]:
        sample = dict(data)
        with Naming(sample, label=self.label_key, image=self.image_key):
            indices = self._pop_indices(sample)
            label, image = sample.get(self.label_key), sample.get(self.image_key)
            if indices is None and image is None and self.image_key is not None:
                self._warn_once(f"The sample has no {self.image_key!r}, so image_threshold is not applied.", sample)
            if needs_cropped_grid(label, image, indices):
                label, image = None, self._first_input(sample)
            self._randomize_with(label, image, indices)
        return self._split_draw(sample, lazy, label=self.label_key)


def needs_cropped_grid(label: Any, image: Any, indices: Sequence[Any] | None) -> bool:
    """Whether only the input that is cropped can tell the grid of `indices`."""
    if indices is None or not len(indices) or indices[0] is None:
        return False
    return (label is None and image is None) or is_coarse(indices[0])
