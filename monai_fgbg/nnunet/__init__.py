"""Loaders for nnU-Net's trainers. See :doc:`nnunet`.

Begin at `trainers.get_dataloaders`, and at `worker`, which makes one batch for the iterator in `augmenter`. `frontend`
reads the transforms of a trainer into steps that draw for a whole batch: `spatial`, `intensities`, `cascade` and
`targets`, or `opaque` for those that run as they are. The batches have nnU-Net's distribution, but not its seeded
values. `fingerprints` and `scaling` say when nnU-Net's own loader is kept. `export` is for predictions.
"""

from .trainers import get_dataloaders

__all__ = ["get_dataloaders"]
