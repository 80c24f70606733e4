"""Whether the code of nnU-Net that we stand in for is as it was released. People edit it in place."""

from __future__ import annotations

import ast
import inspect
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

# For each function or class, its fingerprints in the supported releases. ``python -m tests.nnunet.fingerprints`` prints
# those that the installed ones add.
RELEASED = {
    "nnUNetDataLoader.get_indices": "08b53636",
    "nnUNetDataLoader.get_bbox": "19449416",
    "nnUNetDataLoader.generate_train_batch": "be8b4b6c 7577c4ae",
    "nnUNetDataLoader._oversample_last_XX_percent": "0fcb42ea",
    "nnUNetDataLoader._probabilistic_oversampling": "ff16f0a0",
    "nnUNetTrainer.get_dataloaders": "0b288dfb",
    "load_case": "418f7d74 b35d7308 94f596cd",
    "SimpleITKIO.read_images": "96133dac",
    "create_nonzero_mask": "b9b62dee",
    "DefaultPreprocessor.run_case": "648a744d",
    "DefaultPreprocessor.run_case_npy": "b5081d2f",
    "preprocess_fromfiles_save_to_queue": "209f86ff 03d854cc",
    "nnUNetPredictor.predict_from_files_sequential": "17af2e50 7d7c6332",
    "resample_data_or_seg": "348735b2",
    "resize_segmentation": "804b0d49 027209cc 961044c3",
    "convert_predicted_logits_to_segmentation_with_correct_shape": "8b238c43",
    "export_prediction_from_logits": "b140f07d",
    "resample_and_save": "45e0a0ce 7e3f99c6",
    "LabelManager": "7edff570 97418d7c",
    "resample_data_or_seg_to_shape": "07e6f877",
    "resample_torch_fornnunet": "fb1b3397 47a1899c",
    "RandomTransform": "f2ce1397",
    "OneOfTransform": "e146477d",
    "MedianFilterTransform": "ce4a1ac5",
    "SharpeningTransform": "0dc735ed",
    "ApplyRandomBinaryOperatorTransform": "c3028e3d",
    "RemoveRandomConnectedComponentFromOneHotEncodingTransform": "4ca1a42e",
    "GaussianNoiseTransform": "34b05ee8",
    "GaussianBlurTransform": "92d844da",
    "MultiplicativeBrightnessTransform": "52bfa581",
    "ContrastTransform": "fc0b8629",
    "SimulateLowResolutionTransform": "7aa85f41",
    "GammaTransform": "d6c75eef",
    "MirrorTransform": "6010581f",
    "MaskImageTransform": "244987aa",
    "RemoveLabelTransform": "5368d369",
    "MoveSegAsOneHotToDataTransform": "143499a3",
    "ConvertSegmentationToRegionsTransform": "9657c053",
    "DownsampleSegForDSTransform": "171fd602",
    "Convert3DTo2DTransform": "27bf1d1b",
    "SpatialTransform": "4cc9dba4",
    "Convert2DTo3DTransform": "7a0867ba",
    "ComposeTransforms": "dd3da2e6",
    "BGContrast": "64bd6b76",
}

# The code of these packages is no part of a fingerprint.
_LIBRARIES = {"acvl_utils", "blosc2", "einops", "numpy", "pandas", "scipy", "skimage", "threadpoolctl", "torch"}
# Nor are these names, which run as they are or have a fingerprint of their own.
_LEFT_OUT = {
    "ANISO_THRESHOLD",
    "comp_blosc2_params",
    "compute_gaussian",
    "compute_new_shape",
    "convert_predicted_logits_to_segmentation_with_correct_shape",
    "crop_to_nonzero",
    "default_num_processes",
    "determine_do_sep_z_and_axis",
    "empty_cache",
    "export_prediction_from_logits",
    "get_allowed_n_proc_DA",
    "infer_dataset_class",
    "load_json",
    "load_pickle",
    "recursive_find_python_class",
    "recursive_fix_for_json_export",
    "resample_data_or_seg",
    "resize_segmentation",
    "save_json",
    "save_pickle",
}


def fingerprint(functions: Iterable[Any]) -> str:
    """A checksum of the syntax trees of `functions`, and of the global functions and constants that they use.

    Comments, docstrings, layout and the version of Python have no part in it.
    """
    seen: set[Any] = set()
    return f"{zlib.crc32(' '.join(word for each in functions for word in _words(each, seen)).encode()):08x}"


def _words(function: Any, seen: set[Any]) -> Iterator[str]:
    function = _undecorated(function)
    if function in seen:
        return
    seen.add(function)
    tree, names = _syntax(getattr(function, "__code__", None))
    yield tree
    for name in names:
        value = _undecorated(function.__globals__.get(name))
        if isinstance(value, types.FunctionType) and not _is_of_a_library(value):
            yield from _words(value, seen)
        elif isinstance(value, (int, float, str, tuple)):
            yield f"{name}={value!r}"


def _undecorated(function: Any) -> Any:
    """What a library's decorator wraps. The wrapper of a user is an edit, so that stays."""
    function = function.__func__ if isinstance(function, types.MethodType) else function
    while callable(function) and hasattr(function, "__wrapped__") and _is_of_a_library(function):
        function = function.__wrapped__
    return function


def _is_of_a_library(function: Any) -> bool:
    """By the module whose code it is, since ``functools.wraps`` gives a wrapper the ``__module__`` of another."""
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return module.partition(".")[0] in _LIBRARIES | sys.stdlib_module_names


@cache
def _syntax(code: types.CodeType | None) -> tuple[str, list[str]]:
    """The tree of `code` as text, and the names in it. Code whose source is not to be had gives neither."""
    try:
        source = inspect.getsource(code)  # type: ignore[arg-type]
        # A method is parsed inside a block, since its strings may have lines that are not indented.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, TypeError):
        return "", []
    return _text(tree), sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _LEFT_OUT)


def _text(node: Any) -> str:
    """Like ``ast.dump``, without the empty fields and the empty parts of f-strings that newer Pythons add."""
    if isinstance(node, list):
        return f"[{','.join(filter(None, map(_text, node)))}]"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return ""
    if isinstance(node, ast.JoinedStr):
        return "f" + _text([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_text(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


def methods_of(owner: Any) -> list[Any]:
    """The methods and properties of a class or of an object, with those that it inherits, as `owner` has them."""
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    members = {name: member for each in reversed(classes) for name, member in vars(each).items()}
    return [
        member.fget if isinstance(member, property) else getattr(owner, name)
        for name, member in sorted(members.items())
        if isinstance(member, (types.FunctionType, staticmethod, classmethod, property))
    ]


def is_as_released(name: str, functions: Iterable[Any]) -> bool:
    """Whether `functions`, which are the function or the class of this `name`, are those of a supported release."""
    return fingerprint(functions) in RELEASED.get(name, "").split()
