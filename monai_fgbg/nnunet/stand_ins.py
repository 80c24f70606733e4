"""The one table of what we replace in nnU-Net's preprocessing and export, and of the code that each row relies on.

All else is nnU-Net's own code, so an edit to it takes effect. An edit to the code that a row relies on turns that row
off.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from . import export, files, preprocessing, resampling
from .fingerprints import is_as_released, methods_of
from .overrides import replaced

_READER = "nnunetv2.imageio.simpleitk_reader_writer:"
_CROPPING = "nnunetv2.preprocessing.cropping.cropping:"
_RESAMPLING = "nnunetv2.preprocessing.resampling.default_resampling:"
_PREPROCESSOR = "nnunetv2.preprocessing.preprocessors.default_preprocessor:DefaultPreprocessor."
_EXPORT = "nnunetv2.inference.export_prediction:"
_CONVERT = _EXPORT + "convert_predicted_logits_to_segmentation_with_correct_shape"

PREPROCESSING, EXPORT = "preprocessing", "export"


class StandIn(NamedTuple):
    """One job of nnU-Net's that we take over. Objects are named as for `pkgutil.resolve_name`."""

    job: str
    stages: tuple[str, ...]
    replacements: Mapping[str, Callable[[Any], Any]]  # each makes ours from the object that it replaces
    relies_on: tuple[str, ...]


def _wrapping(ours: Callable[..., Any], *first: Any) -> Callable[[Any], Any]:
    """`ours` gets the `first` arguments, the original, and then those of the call."""
    return lambda original: lambda *given, **named: ours(*first, original, *given, **named)


STAND_INS = (
    StandIn(
        "reading",
        (PREPROCESSING,),
        {_READER + "sitk": files.simple_itk},
        (_READER + "SimpleITKIO.read_images",),
    ),
    StandIn(
        "nonzero mask",
        (PREPROCESSING,),
        {_CROPPING + "create_nonzero_mask": _wrapping(preprocessing.create_nonzero_mask)},
        (_CROPPING + "create_nonzero_mask",),
    ),
    StandIn(
        "preparation of a case",
        (PREPROCESSING,),
        {_PREPROCESSOR + "run_case_npy": _wrapping(preprocessing.run_case_npy)},
        (
            _PREPROCESSOR + "run_case",
            _PREPROCESSOR + "run_case_npy",
            "nnunetv2.inference.data_iterators:preprocess_fromfiles_save_to_queue",
            "nnunetv2.inference.predict_from_raw_data:nnUNetPredictor.predict_from_files_sequential",
        ),
    ),
    StandIn(
        "resampling of images",
        (PREPROCESSING, EXPORT),
        {_RESAMPLING + "resample_data_or_seg": _wrapping(resampling.resample, "images")},
        (_RESAMPLING + "resample_data_or_seg",),
    ),
    StandIn(
        "resampling of labels",
        (PREPROCESSING,),
        {_RESAMPLING + "resample_data_or_seg": _wrapping(resampling.resample, "labels")},
        (_RESAMPLING + "resample_data_or_seg", _RESAMPLING + "resize_segmentation"),
    ),
    StandIn(
        "export",
        (EXPORT,),
        {
            _CONVERT: _wrapping(export.convert),
            _EXPORT + "resample_and_save": _wrapping(export.resample_and_save),
            _EXPORT + "np": files.numpy_for_export,
        },
        (
            _CONVERT,
            _EXPORT + "export_prediction_from_logits",
            _EXPORT + "resample_and_save",
            "nnunetv2.utilities.label_handling.label_handling:LabelManager",
            _RESAMPLING + "resample_data_or_seg_to_shape",
            _RESAMPLING + "resample_data_or_seg",
            "nnunetv2.preprocessing.resampling.resample_torch:resample_torch_fornnunet",
        ),
    ),
)


def code_of(path: str) -> tuple[str, list[Any]]:
    """The name of the function or class at `path` in the table of fingerprints, and its functions."""
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        found = None
    return path.partition(":")[2], methods_of(found) if isinstance(found, type) else [found]


def _edits(stages: Collection[str]) -> list[tuple[StandIn, list[str]]]:
    """Each row of these `stages`, with the names of what it relies on and we do not know."""
    return [
        (row, [name for name, code in map(code_of, row.relies_on) if not is_as_released(name, code)])
        for row in STAND_INS
        if set(row.stages) & set(stages)
    ]


def slow_paths(stages: Collection[str]) -> list[str]:
    """A message for each job in these `stages` that is left to nnU-Net."""
    return [
        f"nnU-Net's own {row.job} runs, which is slower, because the code of {' and '.join(names)}, or of a function "
        "that it calls, is not that of a release which we know."
        for row, names in _edits(stages)
        if names
    ]


@contextmanager
def standing_in(stages: Collection[str]) -> Iterator[None]:
    """A context in which nnU-Net's modules have our stand-ins for these `stages`, apart from the `slow_paths`."""
    with ExitStack() as stack:
        for row in [row for row, names in _edits(stages) if not names]:
            for path, make in row.replacements.items():
                module, _, dotted = path.partition(":")
                within, _, name = dotted.rpartition(".")
                owner = pkgutil.resolve_name(f"{module}:{within}")
                stack.enter_context(replaced(owner, name, make(getattr(owner, name))))
        yield
