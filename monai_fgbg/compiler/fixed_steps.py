"""A `Compose` that folds the fixed steps at its start, and its log of how that went."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import monai.transforms as mt
from monai.data import get_track_meta

from .._core.checks import UnsupportedError, require
from .._core.compiled import is_numba_installed
from .._core.names import root_cause
from .._core.startup import charge, clocks
from .._core.steps import keys_of, step_name
from ..postprocessing import scores, steps
from ..postprocessing.inversion import invert, require_fitting_traces
from ..postprocessing.scores import Scores
from ..preparation import intensities, loading, scan, spatial
from ..preparation.scan import Sample, Scan
from ..preparation.suspicions import warn_of_suspect_input, warn_of_transposed_pictures
from ..rules.rule import RefusedError, allowing
from ..runtime.compose import InOrder, is_cacheable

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
POSTPROCESSING = (mt.Activationsd, mt.AsDiscreted, mt.Invertd, mt.Activations, mt.AsDiscrete)
_ON_ARRAYS: dict[type, Callable[[Any, Any], Any]] = {mt.Activations: steps.activate, mt.AsDiscrete: steps.discretize}
_WITHOUT_METADATA = mt.Activations, mt.Activationsd, mt.AsDiscrete, mt.AsDiscreted
_WRITING = "(writing the tensors)"


def _ensure_type(step: mt.EnsureTyped, sample: Sample) -> Sample:
    """With its usual arguments, the step changes nothing about a key that is pending, and copies no other."""
    options = step.converter
    if options.data_type != "tensor" or not options.track_meta or options.device is not None or any(step.dtype):
        return intensities.change_values(step, sample)
    others = {key: sample[key] for key in step.key_iterator(sample) if not isinstance(sample[key], (Scan, Scores))}
    return sample | {key: options(value) for key, value in others.items()}


_ON_SAMPLES: dict[type, Callable[[Any, Sample], Sample]] = PREPARATION | {
    mt.EnsureTyped: _ensure_type,
    mt.Activationsd: steps.activate_each,
    mt.AsDiscreted: steps.discretize_each,
}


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
        began = clocks()
        yield
        with self.lock:
            charge(self.seconds, name, began)

    def count(self, step: Any, reason: str) -> None:
        """Note that `step`, or a part of it, has run as it is on one more case."""
        with self.lock:
            self.unfolded[step_name(step), reason] += 1

    def note(self, step: Any) -> str:
        """What the report says of how a fixed `step` runs. It is empty for one that is never folded."""
        if type(step) not in PREPARATION and type(step) not in POSTPROCESSING:
            return ""
        if type(step) in PREPARATION and not is_numba_installed():
            return "the extra monai_fgbg[numba] would fold it"
        with self.lock:
            own = [(reason, count) for (name, reason), count in self.unfolded.items() if name == step_name(step)]
        slow = isinstance(step, mt.LoadImaged) and not loading.has_libdeflate()
        notes = [f"it ran as it is on {count:,} case(s), because {reason}" for reason, count in own]
        return "; ".join([*(notes or ["it is folded"]), *["the extra monai_fgbg[gzip] would inflate faster"] * slow])


class FoldingCompose(InOrder):
    """A `Compose` with MONAI's results, which folds those fixed steps at its start that prepare or post-process a case.

    Its `transforms` are the user's own steps, so the keys of caches do not depend on what is folded.
    """

    def __init__(
        self, *arguments: Any, log: StepLog | None = None, allowed: frozenset[str] = frozenset(), **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._log, self._allowed = log or StepLog(), allowed

    def _run(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        try:
            with allowing(self._allowed):
                return self._run_stages(data, start, end, threading, lazy)
        except RuntimeError as error:  # `Compose` wraps one around whatever a step raises
            if isinstance(refusal := root_cause(error), RefusedError):
                raise refusal from None
            raise

    def _run_stages(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        is_lazy = self.lazy if lazy is None else lazy

        def is_fixed_and_eager(step: Any) -> bool:
            if isinstance(step, mt.LazyTrait) and (step.lazy if is_lazy is None else is_lazy):
                return False
            return is_cacheable(step)

        fixed = list(itertools.takewhile(is_fixed_and_eager, self.transforms[start:end])) if start >= 0 else []
        if not fixed or self.log_stats or self.unpack_items:
            return self._as_it_is(data, start, end, threading, lazy)
        if type(data) is list and self.map_items and all(type(step) in POSTPROCESSING for step in fixed):
            data = [self._through(fixed, start, item, threading, lazy) for item in data]
        else:
            data = self._through(fixed, start, data, threading, lazy)
        return self._as_it_is(data, start + len(fixed), end, threading, lazy)

    def _as_it_is(self, data: Any, start: int, end: int | None, threading: bool, lazy: bool | None) -> Any:
        return mt.Compose.__call__(loading.checked(self), data, start, end, threading, lazy)

    def _through(self, fixed: list[Any], start: int, data: Any, threading: bool, lazy: bool | None) -> Any:
        for at, step in enumerate(fixed, start):
            if type(data) is dict:
                warn_of_suspect_input(step, data)
                if type(step) is mt.Invertd:
                    require_fitting_traces(step, data)
            if (folded := self._folded(step, data)) is None:
                data = self._with_tensors(data)
                with self._log.timing(step_name(step)):
                    folded = self._as_it_is(data, at, at + 1, threading, lazy)
            data = folded
        data = self._with_tensors(data)
        for step in fixed if type(data) is dict else ():
            if type(step) is mt.LoadImaged:
                warn_of_transposed_pictures(step, data)
        return data

    def _folded(self, step: Any, data: Any) -> Any:
        """What `step` makes of `data`, or None if it must run as it is."""
        kind = type(step)
        fold = (_ON_SAMPLES if type(data) is dict else _ON_ARRAYS).get(kind)
        if kind is mt.Invertd and type(data) is dict:
            fold = partial(invert, note=partial(self._log.count, step))
        if fold is None:
            return None
        try:
            require(get_track_meta() or kind in _WITHOUT_METADATA, "track_meta is off")
            require(len(set(keys_of(step))) == len(keys_of(step)), "it has a key twice")
            values = data.values() if type(data) is dict else [data]
            require(not any(getattr(value, "pending_operations", ()) for value in values), "its input is lazy")
            if kind in POSTPROCESSING and type(data) is dict:
                data = self._with_tensors(data, (Scan,))
            with self._log.timing(step_name(step)):
                return fold(step, data)
        except UnsupportedError as error:
            self._log.count(step, str(error))
        except (RefusedError, Warning):  # the user may have asked for warnings to be errors
            raise
        except Exception as error:  # if the input or an argument is at fault, MONAI's own step will say so
            self._log.count(step, f"of {root_cause(error)!r:.200}")
        return None

    def _with_tensors(self, data: Any, kinds: tuple[type, ...] = (Scan, Scores)) -> Any:
        """`data` with a tensor for each pending value. It is our own dictionary then, so each is freed at once."""
        if type(data) is not dict:
            return self._with_tensors({None: data})[None] if isinstance(data, kinds) else data
        for key in [key for key in data if isinstance(data[key], kinds)]:
            with self._log.timing(_WRITING):
                data[key] = (scan if isinstance(data[key], Scan) else scores).as_tensor(data[key])
        return data


def allowed_in(chain: Any) -> frozenset[str]:
    """The names of the rules that `chain` allows, or an accelerated chain inside it. It may be a list of steps."""
    steps = chain.transforms if isinstance(chain, mt.Compose) else chain if isinstance(chain, (list, tuple)) else ()
    return frozenset(chain._allowed if isinstance(chain, FoldingCompose) else ()).union(*map(allowed_in, steps))
