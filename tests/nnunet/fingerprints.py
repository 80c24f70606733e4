"""``python -m tests.nnunet.fingerprints`` prints what the installed nnU-Net adds to the table of released code."""

import importlib
import pkgutil

from batchgeneratorsv2 import transforms
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2, nnUNetDatasetNumpy

from monai_fgbg.nnunet import frontend
from monai_fgbg.nnunet.fingerprints import fingerprint, is_as_released, methods_of
from monai_fgbg.nnunet.stand_ins import STAND_INS, code_of
from monai_fgbg.nnunet.trainers import replaced_methods


def installed():
    yield from ((name, [method]) for name, method in replaced_methods().items())
    yield from (("load_case", [kind.load_case]) for kind in (nnUNetDatasetBlosc2, nnUNetDatasetNumpy))
    yield from map(code_of, dict.fromkeys(path for row in STAND_INS for path in row.relies_on))
    found = pkgutil.walk_packages(transforms.__path__, f"{transforms.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    for name in (*frontend.TABLE, *frontend._IN_PLANE, "ComposeTransforms", "BGContrast"):
        yield name, methods_of(next(getattr(module, name) for module in modules if hasattr(module, name)))


def unknown():
    return [(name, fingerprint(code)) for name, code in installed() if not is_as_released(name, code)]


if __name__ == "__main__":
    for entry in unknown():
        print(*entry)
