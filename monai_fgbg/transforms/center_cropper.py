"""MONAI's protocol for croppers that draw centers: `randomize`, then the `centers` attribute, then the cut."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from monai.transforms import MapTransform, MultiSampleTrait

from .._core.checks import patch_size, whole_number
from .._core.copies import replicate
from .._core.limits import MAX_SAMPLES
from ..geometry.grid import Shape, resolve_size
from ..geometry.plan import Plan
from ..rules.rule import allowing
from ..sampling.controls import DEFAULT_DRAW, DrawOptions, Request
from ..sampling.placement import ANYWHERE, plan_at_given
from ..volumes.agreement import require_aligned
from ..volumes.pending import with_pending_applied
from ..volumes.sources import Source, spatial_shape
from .cropper import Cropper, Cropperd
from .options import Sample
from .random_state import Latest, Seeded, has_own_randomize


class CenterCropper(Seeded, Cropper, MultiSampleTrait):
    """The base of the array croppers that draw centers.

    `_sample` takes `DrawOptions` and the arguments of `randomize`.
    """

    _role = "label"
    _sample: Callable[..., Plan]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        Cropper.__init__(self, arguments)
        patch_size(arguments["spatial_size"])
        self.spatial_size = arguments["spatial_size"]
        self.num_samples = whole_number(arguments["num_samples"], "num_samples", limit=MAX_SAMPLES)
        self._latest = Latest((None, None))  # a plan, and its centers once a user has asked for or set them

    @property
    def centers(self) -> Any:
        """The centers of the latest draw. Change them, and call with ``randomize=False``, to cut elsewhere."""
        plan, centers = self._latest.get()
        if centers is None and plan is not None:
            centers = plan.noted("crop_center")
            centers = centers if type(centers[0]) is tuple else replicate(list(centers), 1)[0]
            self._latest.set((plan, centers))
        return centers

    @centers.setter
    def centers(self, centers: Any) -> None:
        self._latest.set((None, centers))

    def _request(self, shape: Shape, order: DrawOptions = DEFAULT_DRAW) -> Request:
        size = resolve_size(1 if order.single_voxels else self.spatial_size, shape, self._role)
        count, controls = self.num_samples, self._controls
        if order.aim is not None:
            count, anywhere = order.aim[1], float(order.aim[0] == ANYWHERE)
            controls = replace(controls, uniform=anywhere, exact_ratio=False, aimed=True)
        if order.single_voxels:
            controls = replace(controls, padded=True, keep_center=True, jitter=0.0)
        return Request(shape, size, count, getattr(self, "allow_smaller", True), controls)

    def _draw(self, *inputs: Any, order: DrawOptions = DEFAULT_DRAW) -> Plan:
        with allowing(self._allowed):
            plan = self._sample(order, *inputs)
        self._latest.set((plan, None))
        return plan

    def _plan_of_centers(self, data: Source) -> Plan:
        """The plan for `centers` and `spatial_size` as they are now."""
        drawn, centers = self._latest.get()[0], self.centers
        shape = spatial_shape(data, "input") if drawn is None else drawn.shape
        plan = plan_at_given(() if centers is None else centers, self._request(shape))
        if drawn is not None and len(drawn.notes) == len(plan.notes):
            plan = plan._replace(notes=tuple((*old, *new) for old, new in zip(drawn.notes, plan.notes)))
        return plan

    def _crop(self, img: Source, inputs: Sequence[Any] | None, reference: Any, lazy: bool | None) -> list[torch.Tensor]:
        """Patches of `img`: of a draw from `inputs`, or with None at the current `centers`."""
        if inputs is not None and not has_own_randomize(self):
            plan = self._draw(*inputs)
        else:
            if inputs is not None:
                self.randomize(*inputs)
            plan = self._plan_of_centers(img)
        with allowing(self._allowed):
            require_aligned(img, "input", plan.shape, reference, self._role)
            if img is reference and self._role == "label" and not self._defers(lazy):
                img = with_pending_applied(img, nearest=True)
            return self._cutter(plan, lazy)(img, self._padding)


class CenterCropperd(Seeded, Cropperd, MultiSampleTrait):
    """The base of the dictionary croppers that draw centers."""

    @property
    def requires_current_data(self) -> bool:
        return True

    def _draw(self, sample: Sample, order: DrawOptions, *inputs: Any) -> Plan:
        if not (has_own_randomize(self) or has_own_randomize(self.cropper)):
            return self.cropper._draw(*inputs, order=order)
        self.randomize(*inputs)
        first = first_input(self, sample)
        return self.cropper._plan_of_centers(inputs[0] if first is None else first)


def first_input(transform: MapTransform, sample: Sample) -> Any:
    """The value of the first key of `transform` that `sample` has, or None."""
    return next((sample[key] for key in transform.key_iterator(sample)), None)
