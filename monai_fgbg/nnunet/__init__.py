"""Loaders for nnU-Net's trainers. See :doc:`nnunet`.

Begin at `trainers.get_dataloaders`, and at `loader`, which makes one batch. `frontend` reads the transforms of a
trainer into steps that draw for a whole batch: `spatial`, `intensities` and `targets`, or `opaque` for those that run
as they are. The batches have nnU-Net's distribution, but not its seeded values.
"""

from .trainers import get_dataloaders

__all__ = ["get_dataloaders"]
