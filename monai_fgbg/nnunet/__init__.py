"""Loaders for nnU-Net's trainers, and stand-ins for its preprocessing and its export. See :doc:`nnunet`.

Begin at `trainers.get_dataloaders`, and at `worker`, which makes one batch for the iterator in `augmenter`. `frontend`
reads the transforms of a trainer into steps that draw for a whole batch: `spatial`, `intensities`, `cascade` and
`targets`, or `opaque` for those that run as they are. The batches have nnU-Net's distribution, but not its seeded
values. `fingerprints` and `scaling` say when nnU-Net's own loader is kept.

For the rest, begin at the table in `stand_ins`. Its rows are in `files`, `preprocessing`, `resampling` and `export`,
and `processes` puts them into nnU-Net's workers.
"""

from .trainers import get_dataloaders

__all__ = ["get_dataloaders"]
