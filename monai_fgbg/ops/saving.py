"""`SaveImaged` and `SaveImage` to NIfTI."""

from __future__ import annotations

import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import monai.transforms as mt
import nibabel
from monai.data import MetaTensor
from monai.utils import MetaKeys

from .._core.arrays import plain
from .._core.checks import UnsupportedError
from ..arrays.lazy_array import LazyArray
from ..arrays.samples import Sample
from ..arrays.whole import as_tensor, narrow_tensor, with_header, with_narrow_values
from ..labels.saving import save_image
from .loading import WriteExample
from .op import Notes, SampleOp
from .registry import KEYS, ReadContext, folds


@dataclass(frozen=True, kw_only=True)
class Save(SampleOp):
    """The op of these steps. It serves at any size, since only our files appear whole or not at all."""

    def require_suitable(self, sample: Sample) -> None:
        """Any sample is."""

    def apply(self, sample: Sample, notes: Notes) -> Sample:
        saver, keys = getattr(self.step, "saver", self.step), self.present(sample)
        for key in keys:
            value, meta = with_narrow_values(sample, key), self._metadata(key, sample)
            try:
                if type(value) is not LazyArray:
                    save_image(saver, value, meta)
                elif not value.metadata.has_metadata:
                    save_image(saver, plain(narrow_tensor(value)), meta, dtype=value.dtype)
                else:
                    save_image(saver, image := narrow_tensor(value), meta, dtype=value.dtype)
                    header = cast(MetaTensor, image[:0])  # it notes the path
                    sample[key] = with_header(value.view, header, device=value.metadata.device)
            except UnsupportedError as error:
                notes.fall_back(str(error))
                if type(value) is LazyArray:
                    value = sample[key] = as_tensor(value)
                saver(value, meta)
        return dict(sample)

    def _metadata(self, key: Hashable, sample: Sample) -> Any:
        if key is None:
            return None
        at = self.keys.index(key)
        return sample.get(self.step.meta_keys[at] or f"{key}_{self.step.meta_key_postfix[at]}")


class _ReadBack(mt.MapTransform):
    """For the example: adds the header and the voxels of each saved file."""

    def __call__(self, data: Any) -> Any:
        files: Any = {key: nibabel.load(data[key].meta[MetaKeys.SAVED_TO]) for key in self.keys}
        return data | {f"{key} file": (file.header.binaryblock, file.get_fdata()) for key, file in files.items()}


def _example(_: int) -> mt.Compose:
    root = Path(tempfile.gettempdir()).anchor  # with this, each file is saved beside its source
    options: Any = {"data_root_dir": root, "separate_folder": False, "savepath_in_metadict": True, "print_log": False}
    loading = WriteExample(KEYS), mt.LoadImaged(KEYS, ensure_channel_first=True)
    return mt.Compose([*loading, mt.SaveImaged(KEYS, output_dir=root, resample=False, **options), _ReadBack(KEYS)])


@folds(mt.SaveImaged, mt.SaveImage, whole_examples={"save": _example})
def _read_save(step: Any, context: ReadContext) -> Save:
    return Save(keys=context.basics(step)["keys"], step=step)
