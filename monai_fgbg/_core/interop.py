"""Every use of a private or undocumented interface of torch or MONAI."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any

import monai.transforms
import numpy as np
import torch
from monai.data import MetaTensor, NibabelReader, correct_nifti_header_if_necessary, decollate_batch
from monai.metrics.hausdorff_distance import _compute_percentile_hausdorff_distance
from monai.transforms import Lambda, Lambdad, LoadImage, LoadImaged
from nibabel.volumeutils import apply_read_scaling
from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory

# A context in which a MetaTensor acts as a plain tensor. It is cheaper than a call of `as_tensor`.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def meta_state(tensor: torch.Tensor) -> dict[str, Any]:
    """All that a MetaTensor holds beside its values, not copied."""
    return tensor.__dict__


def with_meta_state(tensor: torch.Tensor, state: dict[str, Any]) -> MetaTensor:
    """A MetaTensor that owns `state`. The public constructor takes ten times as long."""
    wrapped = tensor.as_subclass(MetaTensor)
    wrapped.__dict__ = state
    return wrapped


def meta_tensor_like(state: dict[str, Any], tensor: torch.Tensor, meta: Any, trace: Any, pending: Any) -> MetaTensor:
    """Turn `tensor`, which nobody else may hold, into a MetaTensor with these fields and otherwise those of `state`."""
    tensor.__class__ = MetaTensor  # a second tensor object would cost as much as the view itself
    tensor.__dict__ = {**state, "_meta": meta, "_applied_operations": trace, "_pending_operations": pending}
    return tensor  # type: ignore[return-value]


def shape_of(tensor: torch.Tensor) -> torch.Size:
    """The shape of `tensor`, without the slow dispatch of a MetaTensor."""
    with as_plain_tensors():
        return tensor.shape


def spatial_rank(header: MetaTensor, rank: int) -> int:
    """How many of the `rank` axes after the first MONAI 1.6 takes for spatial ones."""
    return min(int(getattr(header, "spatial_ndim", rank)), rank)


def edit_count(tensor: torch.Tensor) -> int:
    """A number that grows whenever torch changes `tensor` in place."""
    with as_plain_tensors():
        return 0 if tensor.is_inference() else tensor._version


def pinned(batch: Any) -> Any:
    """`batch` with its tensors in pinned memory, as a DataLoader with `pin_memory` gives it."""
    return pin_memory(batch)


def leaves_in(tree: Any) -> list[Any]:
    """All that lies in the mappings, lists and tuples of `tree`, also in those of classes that torch does not know."""
    found = []
    for leaf in _pytree.tree_leaves(tree):
        is_container = isinstance(leaf, (Mapping, list, tuple))
        found += leaves_in([*(leaf.values() if isinstance(leaf, Mapping) else leaf)]) if is_container else [leaf]
    return found


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` in new containers of the same types, with `change` applied to all that torch does not know as one."""
    return _pytree.tree_map(change, tree)


def store_of_ranks() -> Any:
    """The key-value store through which the ranks found each other. Unlike a collective, it can be left unanswered."""
    return torch.distributed.distributed_c10d._get_default_store()


def empty_shared(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor born in shared memory; ``share_memory_()`` would copy it there."""
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(tuple(shape))


def intercept(owner: type, method: str, kind: type, handle: Callable[..., Any]) -> None:
    """Where a method of MONAI's is to work on a `kind`, call `handle` instead, with that method and its arguments."""
    declared = vars(owner)[method]
    original = getattr(declared, "__func__", declared)

    @wraps(original)
    def intercepted(self: Any, *arguments: Any, **options: Any) -> Any:
        if arguments and isinstance(arguments[0], kind):
            return handle(original, self, *arguments, **options)
        return original(self, *arguments, **options)

    setattr(owner, method, classmethod(intercepted) if isinstance(declared, classmethod) else intercepted)


class NiftiHeaderReader(NibabelReader):
    """MONAI's reader of NIfTI, made to give one voxel of the right dtype. It keeps nibabel's `images`."""

    def __init__(self, channel_dim: Any = None) -> None:
        super().__init__(channel_dim)
        self.images: list[Any] = []

    def _get_array_data(self, img: Any, *_: Any) -> np.ndarray:
        self.images.append(img)
        voxel = np.zeros((1,) * len(img.shape), img.dataobj.dtype)
        return apply_read_scaling(voxel, np.float64(img.dataobj.slope), np.float64(img.dataobj.inter))


def hausdorff_percentile(distances: torch.Tensor, percentile: float | None) -> torch.Tensor:
    """What the installed MONAI makes of `distances`. A percentile of 0 is the largest in 1.5, and the least in 1.6."""
    return _compute_percentile_hausdorff_distance(distances, percentile)


def count_saved_image(step: monai.transforms.SaveImage) -> None:
    """Move on the number by which `step` names an image that has no file name."""
    step._data_index += 1


def lambda_of(step: Lambdad) -> Lambda:
    """The array transform inside `step`."""
    return step._lambd


def loader_of(step: LoadImaged) -> LoadImage:
    """The array transform inside `step`."""
    return step._loader


def with_loader(step: LoadImaged, loader: LoadImage) -> LoadImaged:
    """A copy of `step` with another array transform inside."""
    changed = copy.copy(step)
    changed._loader = loader
    return changed


def nifti_metadata(image: Any, path: str) -> dict[Any, Any]:
    """What `LoadImage` would give for nibabel's `image`, without reading a voxel."""
    reader = NiftiHeaderReader()
    reader.filenames = [path]
    return reader.get_data(correct_nifti_header_if_necessary(image))[1]


class ObjectList(list):
    """Collated objects. `decollate_batch` refuses unknown types, but unwraps whatever looks like a 0-d array."""

    ndim = 0

    def item(self) -> list[Any]:
        return list(self)


class _ObjectListForMonai15(float):
    """An `ObjectList` for MONAI 1.5, whose `decollate_batch` lets only numbers and strings through."""

    def __new__(cls, objects: Sequence[Any]) -> _ObjectListForMonai15:
        return super().__new__(cls, len(objects))

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = list(objects)

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return type(self), (self._objects,)

    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, position: int) -> Any:
        return self._objects[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._objects)


def collate_as_list(cls: type) -> None:
    """Teach torch's and MONAI's collation to gather instances of `cls` in a list that decollates."""
    container: type = ObjectList
    try:
        decollate_batch(ObjectList([object()]))
    except NotImplementedError:
        container = _ObjectListForMonai15
    default_collate_fn_map[cls] = lambda batch, *, collate_fn_map=None: container(batch)


# Since MONAI 1.6, `Compose` gives such a step a list or a tuple whole, as it does `OneOf`.
TakesLists: Any = getattr(monai.transforms, "ReduceTrait", object)
