"""The handle through which voxels are read only when they are needed."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import MetaKeys

from .._core.arrays import Array, copy_as_tensor, copy_into, numpy_dtype, numpy_if_on_host, torch_dtype
from .._core.buffers import MIN_POOLED_BYTES, new_patch
from .._core.codec import Decoder, Encoder, dtype_name, named_dtype
from .._core.copies import replicate, with_metadata_of
from .._core.interop import meta_state, meta_tensor_like, with_meta_state
from .._core.limits import require_loadable
from .._core.names import file_name
from .._core.sample_object import SampleObject, stored_state
from .._core.threads import can_use_torch_threads, map_in_threads
from ..geometry.plan import Window, all_channels, hull_of, slabs_around
from .axes import AxisOrder, find_axis_order
from .exactness import require_exact
from .formats.gzipped import has_seek_index
from .formats.mapped import MappedReader
from .formats.memory import MemoryReader
from .formats.reader import Reader, restore_reader
from .header import make_header, no_voxels
from .openers import check_options, open_source
from .pending import with_pending_applied
from .refusal import NotAnArray, guard_monai_transforms, is_guarding


class Volume(SampleObject, NotAnArray):
    """An immutable, channel-first handle on an image in a file or in memory.

    Making one reads no voxels. Indexers scan it block by block, and croppers read only their windows.

    Args:
        source: a path, the URL of a Zarr, a list of those to stack as channels, an open h5py or Zarr object, or an
            array or tensor. :doc:`volumes` lists the formats.
        channel_dim: the channel axis, or ``"no_channel"``. By default a file is taken as `LoadImage` and
            `EnsureChannelFirst` take it, and an array as channel-first.
        dtype: the dtype of what is read. ``"auto"`` is float32 for files, like `LoadImage`, and an array's own.
            None keeps the stored dtype.
        axes: one letter of ``"TCZYX"`` per stored axis, where the file does not name them.
        level: the level of an OME-Zarr or TIFF pyramid.
        time: the time point, where there is a time axis.
        dataset: which array to take from an HDF5 file or a Zarr group, or which image from a TIFF of several.

    Example:
        >>> np.save("scan.npy", np.eye(8))
        >>> volume = Volume("scan.npy")
        >>> volume.shape, volume.load().sum().item()
        ((1, 8, 8), 8.0)
    """

    __slots__ = ("_derived", "_device", "_dtype", "_header", "_order", "_reader", "_shape")
    _FORMAT_VERSION = 1

    _reader: Reader
    _order: AxisOrder
    _shape: tuple[int, ...]
    _dtype: torch.dtype
    _device: torch.device
    _derived: dict[str, Any]  # what other modules have worked out from it once; nothing in it may refer to the Volume
    _header: MetaTensor  # has no voxels; it carries the metadata and the trace

    def __init__(
        self,
        source: Any,
        *,
        channel_dim: int | str | None = None,
        dtype: Any = "auto",
        axes: str | None = None,
        level: int = 0,
        time: int | None = None,
        dataset: str | int | None = None,
    ) -> None:
        check_options(channel_dim, dtype, axes, level, time, dataset)
        guard_monai_transforms()
        source = with_pending_applied(source)
        opened = open_source(source, level, dataset)
        reader = opened.reader
        order = find_axis_order(
            opened,
            channel_dim,
            axes,
            time,
            file_name(opened.meta, source if isinstance(source, MetaTensor) else None) or "the array",
        )
        if isinstance(dtype, str) and dtype == "auto":
            dtype = None if isinstance(source, Array) else torch.float32
        device = reader.tensor.device if isinstance(reader, MemoryReader) else torch.device("cpu")
        header = make_header(source, opened, order, channel_dim)
        self._set(reader, order, torch_dtype(opened.dtype if dtype is None else dtype), device, header)

    def _set(
        self, reader: Reader, order: AxisOrder, dtype: torch.dtype, device: torch.device, header: torch.Tensor
    ) -> Volume:
        shape = order.shape(reader.shape)
        return self._assign(
            _reader=reader, _order=order, _shape=shape, _dtype=dtype, _device=device, _header=header, _derived={}
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Channels first, then the spatial axes."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes, with the channel axis."""
        return len(self._shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the patches."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        """The device of the patches."""
        return self._device

    @property
    def affine(self) -> torch.Tensor:
        """A copy of the voxel-to-world matrix."""
        return self._header.affine.clone()

    @property
    def meta(self) -> dict[Any, Any]:
        """A copy of the metadata."""
        return replicate(self._header.meta, 1)[0]

    def load(self) -> torch.Tensor:
        """Read all voxels: a MetaTensor, or a plain tensor while metadata tracking is off."""
        (voxels,) = self._read([tuple(slice(0, length) for length in self._shape[1:])])
        return with_metadata_of(self._header, voxels) if get_track_meta() else voxels

    def _with_header(self, header: torch.Tensor) -> Volume:
        return object.__new__(Volume)._set(self._reader, self._order, self._dtype, self._device, header)

    def _with_affine(self, affine: torch.Tensor) -> Volume:
        header = self._header
        meta = {**header.meta, MetaKeys.AFFINE: affine}
        return self._with_header(
            meta_tensor_like(meta_state(header), no_voxels(self.ndim), meta, header.applied_operations, [])
        )

    def _is_direct(self) -> bool:
        """Whether reading a window only takes a view, so that threads would gain nothing."""
        return isinstance(self._reader, (MemoryReader, MappedReader))

    def _in_memory(self) -> Array | None:
        """All stored voxels, channel-first and only for reading, if they are in memory."""
        if not isinstance(self._reader, MemoryReader) or self._order.time is not None:
            return None
        return self._order.channel_first(numpy_if_on_host(self._reader.tensor))

    def _grain(self) -> tuple[int, ...]:
        return self._order.spatial(self._reader.grain)

    def _stored(self, window: Window) -> Array:
        require_loadable((self._shape[0], *[axis.stop - axis.start for axis in window]), self)
        block = self._reader.read(self._order.stored_window(window, self._reader.shape))
        require_exact(block, self._dtype, self._header)
        return self._order.channel_first(block)

    def _with_exact_ids(self) -> Volume:
        """The same voxels as integers, if they are stored as such and the dtype could merge two of them."""
        if not self._dtype.is_floating_point or not math.prod(self._shape):
            return self
        stored = self._stored_dtype()
        return self if stored.is_floating_point or stored.itemsize < self._dtype.itemsize else self._with_dtype(stored)

    def _stored_dtype(self) -> torch.dtype:
        if "stored dtype" not in self._derived:
            voxel = self._reader.read(tuple(slice(0, min(length, 1)) for length in self._reader.shape))
            self._derived["stored dtype"] = torch_dtype(voxel.dtype)
        return self._derived["stored dtype"]

    def _with_dtype(self, dtype: torch.dtype) -> Volume:
        return object.__new__(Volume)._set(self._reader, self._order, dtype, self._device, self._header)

    def _cast(self, dtype: torch.dtype) -> Volume | None:
        """This Volume in another dtype. None if its present dtype rounds, which one cast of the stored voxels skips."""
        if dtype is self._dtype:
            return self
        is_exact = torch.promote_types(self._stored_dtype(), self._dtype) is self._dtype
        is_half = self._dtype in (torch.float16, torch.bfloat16) and self._stored_dtype() is not self._dtype
        return self._with_dtype(dtype) if is_exact and not is_half else None

    def _view(self, window: Window) -> Array:
        """The voxels of a spatial window, in any layout and only for reading."""
        block = self._stored(window)
        if isinstance(block, np.ndarray) and self._dtype is not torch.bfloat16:
            return block.astype(numpy_dtype(self._dtype), copy=False)
        return numpy_if_on_host(copy_as_tensor(block, self._dtype))

    def _reading(self, windows: Sequence[Window]) -> Callable[[Window], Array]:
        """`_stored` for any of `windows`. No slice of a gzip file is inflated twice for them."""
        if self._reader.seekable:
            return self._stored
        hulls = slabs_around(windows) if has_seek_index() else [hull_of(windows)]
        blocks = map_in_threads(self._stored, hulls)

        def stored_at(window: Window) -> Array:
            hull, block = next(pair for pair in zip(hulls, blocks) if window[-1].stop <= pair[0][-1].stop)
            return block[all_channels(slice(s.start - h.start, s.stop - h.start) for s, h in zip(window, hull))]

        return stored_at

    def _read(self, windows: Sequence[Window]) -> list[torch.Tensor]:
        """The voxels of each spatial window, in tensors of their own."""
        stored_at, on_host = self._reading(windows), self._device.type == "cpu"

        def read(window: Window) -> torch.Tensor:
            stored = stored_at(window)
            if on_host and stored.nbytes <= MIN_POOLED_BYTES:
                return copy_as_tensor(stored, self._dtype)
            return copy_into(new_patch(stored.shape, self._dtype, self._device), stored)

        # CUDA streams belong to a thread, and small patches are read faster than a thread wakes.
        small = math.prod([axis.stop - axis.start for axis in windows[0]], start=self._shape[0]) < 1 << 17
        if small or not on_host or (self._is_direct() and can_use_torch_threads()):
            return list(map(read, windows))
        return map_in_threads(read, windows)

    def _state(self) -> dict[str, Any]:
        return {
            "reader": self._reader.state(),
            "order": tuple(self._order),
            "dtype": dtype_name(self._dtype),
            "device": str(self._device),
            "header": self._stored_header(),
        }

    def _stored_header(self) -> Any:
        try:
            return json.dumps(Encoder().header(self._header))
        except TypeError:  # the metadata holds other objects, which only pickle can store
            return dict(meta_state(self._header))

    def _pickled_state(self) -> dict[str, Any]:
        """Where no user has made a Volume, this is one of our own, and opening it need not guard anything either."""
        return stored_state(self) | ({} if is_guarding() else {"guarded": False})

    def _restore(self, state: dict[str, Any]) -> None:
        if state.get("guarded", True):
            guard_monai_transforms()
        reader, order = restore_reader(state["reader"]), AxisOrder(*state["order"])
        blank, stored = no_voxels(len(order.shape(reader.shape))), state["header"]
        header = (
            Decoder().with_header(blank, json.loads(stored))
            if isinstance(stored, str)
            else with_meta_state(blank, stored)
        )
        self._set(reader, order, named_dtype(state["dtype"]), torch.device(state["device"]), header)

    def __repr__(self) -> str:
        source = file_name(self._header) or "memory"
        return f"Volume(shape={self._shape}, dtype={self._dtype}, source={source!r})"


def volume_of_array(array: Array) -> Volume:
    """A Volume for our own use, which no transform of MONAI's will get to see."""
    array = with_pending_applied(array)
    opened = open_source(array, 0, None)
    assert isinstance(opened.reader, MemoryReader)
    header = make_header(array, opened, AxisOrder(), None)
    return volume_from_reader(opened.reader, torch_dtype(opened.dtype), opened.reader.tensor.device, header)


def volume_from_reader(reader: Reader, dtype: torch.dtype, device: torch.device, header: torch.Tensor) -> Volume:
    """A Volume over a channel-first reader."""
    header = header if isinstance(header, MetaTensor) else MetaTensor(header)
    return object.__new__(Volume)._set(reader, AxisOrder(), dtype, device, header)
