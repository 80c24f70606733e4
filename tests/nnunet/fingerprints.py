"""``python -m tests.nnunet.fingerprints`` prints what the installed nnU-Net adds to the table of released code."""

import importlib
import pkgutil

from batchgeneratorsv2 import transforms
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2, nnUNetDatasetNumpy
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from monai_fgbg.nnunet import frontend
from monai_fgbg.nnunet.fingerprints import fingerprint, is_as_released, methods_of
from monai_fgbg.nnunet.trainers import replaced_methods


def installed():
    yield from ((name, [method]) for name, method in replaced_methods().items())
    yield from (("load_case", [own.load_case]) for own in (nnUNetDatasetBlosc2, nnUNetDatasetNumpy))
    yield "perform_actual_validation", [nnUNetTrainer.perform_actual_validation]
    found = pkgutil.walk_packages(transforms.__path__, f"{transforms.__name__}.")
    modules = [importlib.import_module(own.name) for own in found]
    for name in (*frontend.TABLE, *frontend._IN_PLANE, "ComposeTransforms"):
        kind = next(getattr(module, name) for module in modules if hasattr(module, name))
        yield name, methods_of(object.__new__(kind))


def unknown():
    return [(name, fingerprint(own)) for name, own in installed() if not is_as_released(name, own)]


if __name__ == "__main__":
    for entry in unknown():
        print(*entry)
