"""Whether the code of nnU-Net that we stand in for is as it was released. People edit it in place."""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

# For each method or class, its fingerprints in the supported releases. ``python -m tests.nnunet.fingerprints`` prints
# those that the installed ones add.
RELEASED = {
    "nnUNetDataLoader.get_indices": "8340c351",
    "nnUNetDataLoader.get_bbox": "5d22e3c7",
    "nnUNetDataLoader.generate_train_batch": "ea5e8194 10d4eff7",
    "nnUNetDataLoader._oversample_last_XX_percent": "79bd04f8",
    "nnUNetDataLoader._probabilistic_oversampling": "da1b5671",
    "nnUNetTrainer.get_dataloaders": "3c806cda",
    "load_case": "9575d810 a868bceb 88aad3be",
    "perform_actual_validation": "23d86a74 563dc608",
    "RandomTransform": "f7fc2b06",
    "OneOfTransform": "3e53cef6",
    "MedianFilterTransform": "9809d47f",
    "SharpeningTransform": "02da4458",
    "ApplyRandomBinaryOperatorTransform": "d75cd4f0",
    "RemoveRandomConnectedComponentFromOneHotEncodingTransform": "7a1bd615",
    "GaussianNoiseTransform": "6edd2f26",
    "GaussianBlurTransform": "8cbe4c0d",
    "MultiplicativeBrightnessTransform": "917de6c4",
    "ContrastTransform": "e5e31065",
    "SimulateLowResolutionTransform": "da74a24a",
    "GammaTransform": "c73a9fde",
    "MirrorTransform": "1634ec92",
    "MaskImageTransform": "75d7b842",
    "RemoveLabelTransform": "90c6503a",
    "MoveSegAsOneHotToDataTransform": "6014925d",
    "ConvertSegmentationToRegionsTransform": "763c28d6",
    "DownsampleSegForDSTransform": "4f7ac96a",
    "Convert3DTo2DTransform": "c07dc623",
    "SpatialTransform": "45fda2c5",
    "Convert2DTo3DTransform": "44df5166",
    "ComposeTransforms": "bbfb4d26",
}


def fingerprint(functions: Iterable[Any]) -> str:
    """A checksum of what `functions` do. Comments, layout and the version of Python have no part in it."""
    plain = (getattr(own, "__func__", own) for own in functions)
    return f"{zlib.crc32(' '.join(_syntax(getattr(own, '__code__', None)) for own in plain).encode()):08x}"


@cache
def _syntax(code: types.CodeType | None) -> str:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))  # type: ignore[arg-type]
    except (OSError, SyntaxError, TypeError):
        return ""
    fields = (own for node in ast.walk(tree) for own in (type(node).__name__, *(v for _, v in ast.iter_fields(node))))
    return " ".join(word for own in fields if isinstance(own, (str, int, float)) for word in str(own).split())


def methods_of(step: Any) -> list[Any]:
    """The methods that the class of `step` defines, as that object has them."""
    kinds = types.FunctionType, staticmethod
    return [getattr(step, name) for name, own in sorted(vars(type(step)).items()) if isinstance(own, kinds)]


def is_as_released(name: str, functions: Iterable[Any]) -> bool:
    """Whether `functions`, which are the method or the class of this `name`, are those of a supported release."""
    return fingerprint(functions) in RELEASED.get(name, "").split()
