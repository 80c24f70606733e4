"""Loaders for nnU-Net's trainers. See :doc:`nnunet`."""

from .trainers import get_dataloaders

__all__ = ["get_dataloaders"]
