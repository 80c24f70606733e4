"""A `Compose` that folds the fixed steps at its start, and its log of how that went."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import monai.transforms as mt
from monai.data import get_track_meta

from .._core.checks import UnsupportedError, require
from .._core.compiled import is_numba_installed
from .._core.names import root_cause
from ..preparation import intensities, loading, spatial
from ..preparation.scan import Sample, Scan, as_tensor
from ..preparation.suspicions import warn_of_suspect_input, warn_of_transposed_pictures
from ..runtime.compose import InOrder, is_cacheable, step_name

_MOVES = (
    *(mt.Orientationd, mt.SpatialCropd, mt.CenterSpatialCropd, mt.CenterScaleCropd),
    *(mt.SpatialPadd, mt.BorderPadd, mt.DivisiblePadd, mt.ResizeWithPadOrCropd),
)
_POINTWISE = (
    *(mt.ScaleIntensityRanged, mt.ThresholdIntensityd, mt.ConvertToMultiChannelBasedOnBratsClassesd),
    *(mt.CastToTyped, mt.EnsureTyped, mt.ToTensord),
)
# Each function either returns the next sample, or raises before it has changed any voxel.
PREPARATION: dict[type, Callable[[Any, Sample], Sample]] = {
    mt.LoadImaged: loading.load,
    mt.EnsureChannelFirstd: loading.ensure_channel_first,
    **dict.fromkeys(_MOVES, spatial.move),
    mt.CropForegroundd: spatial.crop_foreground,
    mt.Spacingd: spatial.change_spacing,
    mt.Resized: spatial.resize,
    **dict.fromkeys(_POINTWISE, intensities.change_values),
    mt.ScaleIntensityd: intensities.scale,
    mt.ScaleIntensityRangePercentilesd: intensities.scale_by_percentiles,
    mt.NormalizeIntensityd: intensities.normalize,
}
_WRITING = "(writing the tensors)"


class StepLog:
    """The `seconds` that each step has taken in this process, and how many cases it ran on as it is, by reason."""

    __slots__ = ("lock", "seconds", "unfolded")  # with no __dict__, it stays out of the hashes that name cache entries

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.unfolded = Counter[tuple[str, str]]()
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return StepLog, ()

    def __deepcopy__(self, _: Any) -> StepLog:
        return self  # the copies of a chain for other threads write to one log

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self.lock:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def note(self, step: Any) -> str:
        """What the report says of a cached `step`, beyond that it is cached."""
        if type(step) not in PREPARATION:
            return ""
        if not is_numba_installed():
            return "the extra monai_fgbg[numba] would fold it"
        with self.lock:
            own = [(reason, count) for (name, reason), count in self.unfolded.items() if name == step_name(step)]
        slow = isinstance(step, mt.LoadImaged) and not loading.has_libdeflate()
        notes = [f"it ran as it is on {count:,} case(s), because {reason}" for reason, count in own]
        return "; ".join([*(notes or ["it is folded"]), *["the extra monai_fgbg[gzip] would inflate faster"] * slow])


class FoldingCompose(InOrder):
    """A `Compose` with MONAI's results, which folds those fixed steps at its start that are in `PREPARATION`.

    Its `transforms` are the user's own steps, so the keys of caches do not depend on what is folded.
    """

    def __init__(self, *arguments: Any, log: StepLog | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._log = log or StepLog()

    def _run(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        is_lazy = self.lazy if lazy is None else lazy

        def is_fixed_and_eager(step: Any) -> bool:
            if isinstance(step, mt.LazyTrait) and (step.lazy if is_lazy is None else is_lazy):
                return False
            return is_cacheable(step)

        steps = list(itertools.takewhile(is_fixed_and_eager, self.transforms[start:end])) if start >= 0 else []
        if not (steps and type(data) is dict) or self.log_stats:
            return super()._run(data, start, end, threading, lazy)
        for at, step in enumerate(steps, start):
            if type(data) is dict:
                warn_of_suspect_input(step, data)
            with self._log.timing(step_name(step)):
                folded = self._folded(step, data)
            if folded is None:
                data = self._with_tensors(data)
                with self._log.timing(step_name(step)):
                    folded = super()._run(data, at, at + 1, threading, lazy)
            data = folded
        for step in steps if type(data) is dict else ():
            if type(step) is mt.LoadImaged:
                warn_of_transposed_pictures(step, data := self._with_tensors(data))
        return super()._run(self._with_tensors(data), start + len(steps), end, threading, lazy)

    def _folded(self, step: Any, data: Any) -> Sample | None:
        """What `step` makes of `data`, or None if it must run as it is."""
        if type(step) not in PREPARATION or type(data) is not dict:
            return None
        try:
            require(get_track_meta(), "track_meta is off")
            require(len(set(step.keys)) == len(step.keys), "it has a key twice")
            require(not any(getattr(value, "pending_operations", ()) for value in data.values()), "its input is lazy")
            return PREPARATION[type(step)](step, data)
        except UnsupportedError as error:
            reason = str(error)
        except Warning:
            raise  # the user has asked for warnings to be errors
        except Exception as error:  # if the input or an argument is at fault, MONAI's own step will say so
            reason = f"of {root_cause(error)!r:.200}"
        with self._log.lock:
            self._log.unfolded[step_name(step), reason] += 1
        return None

    def _with_tensors(self, data: Any) -> Any:
        """`data` with a MetaTensor for each scan. It is our own dictionary then, so each scan is freed at once."""
        for key in [key for key in data if isinstance(data[key], Scan)] if type(data) is dict else ():
            with self._log.timing(_WRITING):
                data[key] = as_tensor(data[key])
        return data
