"""Seeded batches of the loaders for nnU-Net, for the snapshot of a release."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.nnunet_data import folders, trainer_of
from monai_fgbg.nnunet import get_dataloaders
from tests.nnunet.conftest import make

TRAINERS = [(1, "3d_fullres"), (1, "2d"), (1, "thick"), (2, "3d_fullres"), (1, "3d_fullres", "nnUNetTrainerNoDA")]


def projection(tensor):
    values = np.asarray(tensor, np.float64).ravel()
    return round(float(values @ np.random.RandomState(0).rand(values.size)), 4)


def nnunet_batches():
    """Six training and six validation batches of each of `TRAINERS`, on the datasets of tests/nnunet."""
    found = {}
    for arguments in TRAINERS:
        loaders = get_dataloaders(trainer_of(*arguments), seed=3, num_threads=2)
        batches = [next(loader) for loader in loaders for _ in range(6)]
        found[str(arguments)] = [projection(each) for batch in batches for each in (batch["data"], *batch["target"])]
        for loader in loaders:
            loader.close()
    return found


def nnunet_batches_on_new_data():
    with tempfile.TemporaryDirectory() as root, patch.dict(os.environ, folders(Path(root))):
        make()
        return nnunet_batches()
