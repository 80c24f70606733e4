"""Turning paths and arrays into `Volume` handles."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform, Transform

from ..volumes.openers import check_options
from ..volumes.refusal import guard_monai_transforms
from ..volumes.volume import Volume
from .options import PerKey, Sample, per_key


class ToVolume(Transform):
    """Make a `Volume`, which has the arguments. It stands in for `LoadImage` and `EnsureChannelFirst`.

    A Volume passes through unchanged.

    Example:
        >>> ToVolume(channel_dim=-1)(np.ones((8, 8, 3))).shape
        (3, 8, 8)
    """

    def __init__(
        self,
        channel_dim: int | str | None = None,
        *,
        dtype: Any = "auto",
        axes: str | None = None,
        level: int = 0,
        time: int | None = None,
        dataset: str | int | None = None,
    ) -> None:
        self._options: dict[str, Any] = {
            "channel_dim": channel_dim,
            "dtype": dtype,
            "axes": axes,
            "level": level,
            "time": time,
        }
        if dataset is not None:  # cache keys hash the options
            self._options["dataset"] = dataset
        check_options(**self._options)
        guard_monai_transforms()  # its Volumes may also come out of a cache

    def __call__(self, data: Any) -> Volume:
        return data if isinstance(data, Volume) else Volume(data, **self._options)


class ToVolumed(MapTransform):
    """`ToVolume` for dictionaries. Each option is one value, a sequence in the order of `keys`, or a mapping.

    Example:
        >>> case = {"image": np.ones((1, 8, 8)), "label": np.eye(8)[None]}
        >>> ToVolumed(["image", "label"], dtype={"label": np.uint8})(case)["label"].dtype
        torch.uint8
    """

    def __init__(
        self,
        keys: KeysCollection,
        channel_dim: PerKey[int | str | None] = None,
        *,
        dtype: Any = "auto",
        axes: PerKey[str | None] = None,
        level: PerKey[int] = 0,
        time: PerKey[int | None] = None,
        dataset: PerKey[str | int | None] = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        options = zip(
            per_key(channel_dim, self.keys, "channel_dim", None),
            per_key(dtype, self.keys, "dtype", "auto"),
            per_key(axes, self.keys, "axes", None),
            per_key(level, self.keys, "level", 0),
            per_key(time, self.keys, "time", None),
            per_key(dataset, self.keys, "dataset", None),
        )
        self._converters = [ToVolume(c, dtype=d, axes=a, level=n, time=t, dataset=s) for c, d, a, n, t, s in options]

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        return {**data, **{key: convert(data[key]) for key, convert in self.key_iterator(data, self._converters)}}


ToVolumeD = ToVolumeDict = ToVolumed
